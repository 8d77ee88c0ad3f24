"""Seeded faults under traffic. Every stream must have the bits of a server that nobody disturbed.

ROUSE_CHAOS_FAULTS and ROUSE_CHAOS_SEED give the long form; docs/faults.md has the command. The seed
fixes the faults and the requests, and the machine's timing does the rest.
"""

import collections
import contextlib
import itertools
import os
import random
import shutil
import signal
import threading
import time
from types import SimpleNamespace

import psutil
import weights
from models import random_ids
from nodes import Nodes
from server import Server, wait_until
from speaking import add_tokenizer
from test_processes import check_all_gone, descendants
from web import Web
from wire import Client, pb

PHASES = ["starting", "loading", "reloading", "prefilling", "decoding", "sleeping", "updating"]
FAULTS = int(os.environ.get("ROUSE_CHAOS_FAULTS", len(PHASES)))
SEED = int(os.environ.get("ROUSE_CHAOS_SEED", 0))

# The cache is small enough for preemptions. A busy machine may add restarts, which must do no harm.
SIZES = ["--num-gpu-blocks-override=96", "--max-num-seqs=8", "--max-num-batched-tokens=48"]
FLAGS = [*SIZES, "--threads=1", "--rank-timeout=3", "--start-timeout=10", "--max-restarts=100000"]
DRAFTS = '--speculative-config={"method": "ngram", "disable_by_batch_size": 8}'

USUAL = {"ignore_eos": True, "logprobs": 2, "seed": 3, "return_routed_experts": True}
PREFILL = (random_ids(900, 1), {**USUAL, "max_tokens": 2, "prompt_logprobs": 1})
DECODE = (random_ids(5, 2), {**USUAL, "max_tokens": 250, "repetition_penalty": 1.2})
REQUESTS = [
    PREFILL,
    DECODE,
    (random_ids(70), {**USUAL, "max_tokens": 40, "n": 3, "frequency_penalty": 0.5}),
    (random_ids(130), {**USUAL, "max_tokens": 30, "temperature": 0}),  # shares a prefix
    ([7, 8] * 9, {**USUAL, "max_tokens": 200, "allowed_token_ids": [7, 8]}),  # takes drafts
    (random_ids(200, 3), {**USUAL, "max_tokens": 1, "n": 2, "prompt_logprobs": 0}),
    (random_ids(20, 4), {"max_tokens": 90, "seed": 4, "top_p": 0.9, "min_tokens": 30}),
]


def outcome_of(call):
    routes = collections.defaultdict(bytes)
    for reply in call.replies:
        routes["prompt"] += reply.prompt_routed_experts
        for delta in reply.samples:
            routes[delta.index] += delta.routed_experts
    return call.bits, routes, [(sample.text, sample.last.finish_reason) for sample in call.samples]


def over_http(web, prompt, settings):
    choices = collections.defaultdict(lambda: collections.defaultdict(list))
    body = {"prompt": prompt, "return_token_ids": True, **settings, "prompt_logprobs": None}
    for event in web.events("/v1/completions", body):
        assert "error" not in event, event
        for choice in event["choices"]:
            so_far = choices[choice["index"]]
            so_far["text"] += choice["text"]
            so_far["ids"] += choice["token_ids"]
            so_far["logprobs"] += (choice["logprobs"] or {}).get("token_logprobs", [])
            so_far["ends"] += filter(None, [choice["finish_reason"], choice.get("routed_experts")])
    return choices


def make_versions(model, folder):
    """Two sets of weights, by name, and what one undisturbed rank answers with each."""
    first = shutil.copytree(model, folder / "a")
    add_tokenizer(first, None)
    tensors = weights.read_tensors(first)
    second = weights.write_folder(folder / "b", weights.perturbed(tensors, 1), first)
    add_tokenizer(second, None)
    versions = {}
    for place in first, second:
        with Server(place, "--threads=1") as server, Client(server) as client:
            web = Web(server)
            versions[place.name] = SimpleNamespace(
                folder=str(place),
                tensors=weights.read_tensors(place),
                rpc=[outcome_of(client.generate(prompt, **rest)) for prompt, rest in REQUESTS],
                http=[over_http(web, *request) for request in REQUESTS],
            )
    assert all(a != b for a, b in zip(versions["a"].rpc, versions["b"].rpc, strict=True))
    return versions


def check_call(client, call, which, versions):
    (version,) = {reply.weight_version for reply in client.finish(call).replies}
    assert outcome_of(call) == versions[version].rpc[which]
    return version


class Traffic(threading.Thread):
    """Calls `ask` with one request's number after another, until its block ends."""

    def __init__(self, ask, seed):
        super().__init__(daemon=True)
        self.ask, self.random = ask, random.Random(seed)
        self.answers, self.failure, self.wanted = 0, None, True

    def run(self):
        try:
            while self.wanted:
                self.ask(self.random.randrange(len(REQUESTS)))
                self.answers += 1
        except BaseException as failure:
            self.failure = failure

    def await_answer(self):
        before = self.answers
        wait_until(lambda: self.answers > before or self.failure)
        if self.failure:
            raise self.failure

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, failure, *_):
        self.wanted = False
        if not failure:
            self.join()
            if self.failure:
                raise self.failure


class Chaos:
    """A method for each phase brings the server there, strikes, and checks the outcome."""

    def __init__(self, server, client, versions, nodes):
        self.server, self.client, self.versions, self.nodes = server, client, versions, nodes
        self.random = random.Random(SEED)
        self.version = "a"
        self.way = self.victim = self.restarts = self.seen = None

    def lifecycle(self):
        return self.client.status().lifecycle

    def pids(self):
        return [rank.pid for rank in self.client.status().ranks]

    def aim(self):
        """Takes long, beside a phase of a tiny model, so it comes before that."""
        status = self.client.status()
        self.restarts = status.lifecycle.restarts
        self.victim = self.random.choice(status.ranks).pid
        self.seen = set(descendants(self.server))

    def send(self, how):
        with contextlib.suppress(ProcessLookupError):
            os.kill(self.victim, how)

    def strike(self, way=None):
        """Returns once the coordinator has noticed."""
        way = way or self.way
        self.send(signal.SIGKILL if way == "kill" else signal.SIGSTOP)
        if way == "cut":  # the rank only holds the phase for as long as cutting takes
            self.nodes.cut()
            self.send(signal.SIGCONT)
        wait_until(lambda: self.lifecycle().restarts > self.restarts)
        self.restarts += 1
        if way == "cut":
            time.sleep(self.random.uniform(0, 2))
            self.nodes.mend()

    def strike_amid(self, calls):
        """The commands are queued, so the ranks are at one of them all the time."""
        self.client.await_reply(self.random.choice(calls[: len(calls) // 4]))
        self.strike()

    def reload(self, version):
        folder = self.versions[version].folder
        self.version = version
        return self.client.start_command("Reload", folder=folder, weight_version=version)

    def finish_all(self, calls):
        for call in calls:
            self.client.finish(call)

    def starting(self):
        """A rank of the next launch, before it has said hello."""

        def newcomer():
            for pid in set(descendants(self.server)) - self.seen:
                with contextlib.suppress(psutil.Error):
                    if psutil.Process(pid).name() == "rouse-worker":
                        return pid

        self.strike("kill")
        self.victim = wait_until(newcomer)
        self.strike()

    def loading(self):
        """And after its hello, while it reads the start's folder or that of the last reload."""
        old = set(self.pids())
        self.strike("kill")
        while not (new := set(self.pids()) - old):
            time.sleep(0.001)
        self.victim = min(new)
        self.strike()

    def reloading(self):
        calls = [self.reload(self.random.choice("ab")) for _ in range(40)]
        self.strike_amid(calls)
        self.finish_all(calls)

    def amid_request(self, request):
        call = self.client.await_reply(self.client.submit(request[0], **request[1]))
        self.strike()
        check_call(self.client, call, REQUESTS.index(request), self.versions)

    def prefilling(self):
        self.amid_request(PREFILL)  # whose first reply has the scores of its first chunk

    def decoding(self):
        self.amid_request(DECODE)

    def sleeping(self):
        """While it falls asleep and wakes, or else in the middle of its sleep."""
        start, calls = self.client.start_command, []

        def sleep(level):
            return start("Sleep", level=level, mode=pb.PAUSE_KEEP)

        def wake(level):
            if level == 1:
                return [start("Wake")]
            return [start("Wake", tags=["weights"]), self.reload(self.version), start("Wake")]

        if self.random.random() < 0.5:
            for level in self.random.choices([1, 2], k=30):
                calls += [sleep(level), *wake(level)]
            self.strike_amid(calls)
        else:
            level = self.random.choice([1, 2])
            asleep = self.client.finish(sleep(level)).replies[0].lifecycle
            self.strike()
            back = self.client.command("Digest").lifecycle
            asleep.restarts = back.restarts
            assert back == asleep
            calls = wake(level)
        self.finish_all(calls)

    def updating(self):
        """As a trainer does it: it pauses, sends, and sends again if that was broken off."""
        client, version = self.client, self.random.choice("ab")
        tensors = self.versions[version].tensors
        client.command("Pause", mode=pb.PAUSE_WAIT)
        before = self.lifecycle().weight_version
        update = weights.Update(client, tensors)
        pieces = [update.start_piece(name) for name in tensors]
        self.strike_amid(pieces)
        assert "restarted" in client.finish(update.lease, pb.ABORTED).message
        client.refusal(pb.ABORTED, "FinishUpdate", update_id=update.id)
        lost = client.command("Digest")
        assert not any(tensor.digest for tensor in lost.tensors)
        assert lost.lifecycle.weight_version == before

        weights.update(client, tensors)
        sent = client.command("Digest").digest
        client.finish(self.reload(version))  # which the next fault cannot lose
        assert client.command("Digest").digest == sent
        client.command("Resume")

    def survive(self, phase, way):
        self.way = way
        self.aim()
        getattr(self, phase)()
        which = self.random.randrange(len(REQUESTS))
        call = self.client.submit(REQUESTS[which][0], **REQUESTS[which][1])
        assert check_call(self.client, call, which, self.versions) == self.version
        check_all_gone([self.victim, *self.seen])
        assert len(psutil.Process(self.server.process.pid).children()) == 1  # and no zombie


def schedule(ways):
    """Rounds through all the phases, in which each meets every way in turn."""
    shuffler, phases = random.Random(SEED), PHASES.copy()
    shuffler.shuffle(phases)
    for turn in itertools.count():
        faults = [(phase, ways[(turn + i) % len(ways)]) for i, phase in enumerate(phases)]
        yield from shuffler.sample(faults, len(faults))


def run_chaos(server, versions, ways, nodes=None):
    web = Web(server)

    def ask_rpc(which):
        calls = [(n, user.submit(REQUESTS[n][0], **REQUESTS[n][1])) for n in (which, which - 1)]
        for number, call in calls:
            check_call(user, call, number, versions)

    def ask_http(which):
        assert over_http(web, *REQUESTS[which]) in [each.http[which] for each in versions.values()]

    with Client(server) as client, Client(server) as user:
        client.command("NameWeights", weight_version="a")
        for which in range(0, len(REQUESTS), 2):
            ask_rpc(which)
        chaos = Chaos(server, client, versions, nodes)
        with Traffic(ask_rpc, SEED) as rpc, Traffic(ask_http, SEED + 1) as http:
            for phase, way in itertools.islice(schedule(ways), FAULTS):
                print(f"{way} while {phase}")
                chaos.survive(phase, way)
                rpc.await_answer()
                http.await_answer()
        status = client.status()
    assert (status.running, status.waiting, status.used_blocks) == (0, 0, 0)
    assert status.lifecycle.restarts >= FAULTS and not status.used_state_records
    print(f"{status.lifecycle.restarts} restarts; {2 * rpc.answers} + {http.answers} streams")


def test_on_one_host(small_model, tmp_path):
    """With recurrent state and drafts too."""
    versions = make_versions(small_model("nemotron_h"), tmp_path)
    with Server(versions["a"].folder, "-tp=2", *FLAGS, DRAFTS) as server:
        run_chaos(server, versions, ["kill", "freeze", "kill"])
        assert Web(server).metric("spec_decode_num_accepted_tokens_total") > 0
        family = descendants(server)
    check_all_gone(family)


def test_on_two_nodes(small_model, tmp_path):
    with Nodes() as nodes:
        versions = make_versions(small_model("qwen3_moe"), tmp_path)
        with nodes.serve(versions["a"].folder, *FLAGS) as server, nodes.inside():
            run_chaos(server, versions, ["kill", "cut", "freeze"], nodes)
        wait_until(lambda: not nodes.processes("node-a") + nodes.processes("node-b"), 10)
