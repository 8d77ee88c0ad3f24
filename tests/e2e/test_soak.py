"""Requests of every kind, and restarts, leave memory and descriptors flat.

ROUSE_SOAK_REQUESTS and ROUSE_SOAK_RESTARTS give the long forms; docs/faults.md has the commands.
"""

import os
import random
import shutil
import socket
import struct
from pathlib import Path

import psutil
import pytest
from chat_templates import HERMES
from models import VOCAB
from server import Server, wait_until
from speaking import add_tokenizer
from test_restarts import restart
from web import Web, error_of, events_of, raw_request, response_from, strict
from weights import FLAGS, PROMPT, SETTINGS
from wire import Client, pb

REQUESTS = int(os.environ.get("ROUSE_SOAK_REQUESTS", 3000))
RESTARTS = int(os.environ.get("ROUSE_SOAK_RESTARTS", 40))
AT_ONCE = 50
SLACK = 2 << 20  # for the allocator, however long the run
COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
ENDLESS = {"ignore_eos": True, "max_tokens": 900}


@pytest.fixture(scope="module")
def model(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny, tmp_path_factory.mktemp("soak") / "model")
    add_tokenizer(folder, HERMES)
    return folder


def private_bytes(pid):
    """Resident, without the pages of files and those that ranks share."""
    return int(Path(f"/proc/{pid}/status").read_text().partition("RssAnon:")[2].split()[0]) << 10


def handles(pid):
    process = psutil.Process(pid)
    return process.num_fds(), process.num_threads()


class Users:
    """Each kind of request is a generator: it sends, yields to the others, and checks its reply."""

    def __init__(self, server, client):
        self.server, self.client, self.web = server, client, Web(server)
        self.random = random.Random(0)
        self.kinds = [getattr(self, n) for n in dir(self) if n.startswith(("rpc_", "http_"))]

    def run(self, count, kinds=None):
        for _ in range(count // AT_ONCE):
            requests = [kind() for kind in self.random.choices(kinds or self.kinds, k=AT_ONCE)]
            for request in requests * 2:
                next(request, None)

    def ids(self):
        return self.random.choices(range(3, VOCAB), k=self.random.randint(1, 20))

    def text(self):
        return "".join(self.random.choices("abc é中\n", k=self.random.randint(1, 8)))

    def settings(self):
        usual = {"max_tokens": self.random.randint(1, 3), "n": self.random.choice([1, 1, 1, 3])}
        extras = [
            {"logprobs": 3},
            {"prompt_logprobs": 1},
            {"temperature": 0},
            {"top_k": 5, "repetition_penalty": 1.3},
            {"allowed_token_ids": [7, 8, 9]},
            {"cache_salt": self.text()},
            {"stop": [self.text()]},
            {"bad_words": [self.text()]},
        ]
        return usual | self.random.choice(extras)

    def settings_in_bytes(self):
        settings = self.settings()
        for name in settings.keys() & {"stop", "bad_words"}:
            settings[name] = [word.encode() for word in settings[name]]
        if "cache_salt" in settings:
            settings["cache_salt"] = settings["cache_salt"].encode()
        return settings

    def generate(self, prompt):
        settings = self.settings_in_bytes()
        call = self.client.submit(prompt, **settings)
        yield
        assert len(self.client.finish(call).samples) == settings["n"]

    def rpc_ids(self):
        return self.generate(self.ids())

    def rpc_text(self):
        return self.generate(self.text())

    def rpc_chat(self):
        messages = [{"role": "user", "content": self.text().encode()}]
        sampling = {"max_tokens": 1}
        request = pb.ChatRequest(messages=messages, sampling=sampling, truncate_prompt_tokens=8)
        call = self.client.start("Chat", request)
        yield
        assert len(self.client.finish(call).sample.ids) == 1

    def rpc_tokenize(self):
        call = self.client.start("Tokenize", pb.TokenizeRequest(text=self.text().encode()))
        yield
        assert self.client.finish(call).replies[0].token_ids

    def rpc_cancelled(self):
        call, at_once = self.client.submit(self.ids(), **ENDLESS), self.random.random() < 0.5
        if at_once:
            self.client.cancel(call)
        yield
        self.client.cancel(self.client.await_reply(call))
        self.client.finish(call, pb.CANCELLED)

    def rpc_past_its_deadline(self):
        call = self.client.submit(self.ids(), timeout_ms=self.random.randint(1, 9), **ENDLESS)
        yield
        self.client.finish(call, pb.DEADLINE_EXCEEDED)

    def rpc_dropped(self):
        with Client(self.server) as leaver:
            call = leaver.submit(self.ids(), **ENDLESS)
            yield
            assert leaver.await_reply(call).replies

    def rpc_bad(self):
        start, code = self.random.choice(
            [
                (lambda: self.client.start("Generate", b"\xff" * 9), pb.INVALID_ARGUMENT),
                (lambda: self.client.start("Divine", b""), pb.UNIMPLEMENTED),
                (lambda: self.client.submit([VOCAB]), pb.INVALID_ARGUMENT),
                (lambda: self.client.submit(self.text(), top_p=2), pb.INVALID_ARGUMENT),
                (lambda: self.client.submit("long" * 300, stop=[b"x"]), pb.INVALID_ARGUMENT),
                (lambda: self.client.start_command("Sleep", level=7), pb.INVALID_ARGUMENT),
            ]
        )
        call = start()
        yield
        self.client.finish(call, code)

    def exchange(self, request, check):
        with self.web.connect() as connection:
            connection.sendall(request)
            yield
            with response_from(connection) as response:
                check(response)

    def post(self, path, body):
        def check(response):
            data = response.read()
            assert response.status == 200, data
            parts = events_of(data) if body.get("stream") else [strict(data)]
            assert sum(bool(c["finish_reason"]) for p in parts for c in p["choices"]) == body["n"]

        return self.exchange(raw_request(path, body), check)

    def http_plain(self):
        return self.post(COMPLETIONS, {"prompt": self.text(), **self.settings()})

    def http_stream(self):
        settings = self.settings() | {"prompt_logprobs": None, "stream": True}
        return self.post(COMPLETIONS, {"prompt": self.ids(), **settings})

    def http_chat(self):
        messages = [{"role": "user", "content": self.text()}]
        body = {"messages": messages, "max_tokens": 2, "n": 1, "truncate_prompt_tokens": 8}
        return self.post(CHAT, body | {"stream": self.random.random() < 0.5})

    def http_page(self):
        path = self.random.choice(["/metrics", "/health", "/v1/models", "/is_sleeping"])

        def check(response):
            assert response.status == 200 and response.read() is not None

        return self.exchange(f"GET {path} HTTP/1.1\r\nHost: localhost\r\n\r\n".encode(), check)

    def http_dropped(self):
        """In its body, while it waits, or in its stream; with a goodbye, or with a reset."""
        when = self.random.choice(["body", "wait", "stream"])
        body = {"prompt": self.ids(), "stream": when == "stream", **ENDLESS}
        with self.web.connect() as connection:
            if self.random.random() < 0.5:
                connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            connection.sendall(raw_request(COMPLETIONS, body)[: -5 if when == "body" else None])
            yield
            assert when != "stream" or connection.recv(12) == b"HTTP/1.1 200"

    def http_bad(self):
        request, status = self.random.choice(
            [
                (raw_request(COMPLETIONS, {"prompt": "a"})[:-1] + b"]", 400),
                (raw_request(COMPLETIONS, {"prompt": "a", "stop": ["b"], "temprature": 1}), 400),
                (raw_request(COMPLETIONS, {"prompt": [[5], [VOCAB]]}), 400),
                (raw_request(COMPLETIONS, {"prompt": "a", "model": "another"}), 404),
                (raw_request(CHAT, {"messages": [{"role": "user", "content": 5}]}), 400),
                (raw_request("/nowhere", {}), 404),
            ]
        )
        return self.exchange(request, lambda response: error_of(response, status))


def is_idle(client):
    status = client.status()
    return (status.running, status.waiting, status.used_blocks) == (0, 0, 0)


def check_flat(pid, readings):
    """The first fifth has warmed the process up. A leak would raise even the lowest of the rest."""
    name, kib = psutil.Process(pid).name(), [reading >> 10 for reading in readings]
    print(f"{name}: {handles(pid)} descriptors and threads; KiB after each fifth: {kib}")
    assert min(readings[-2:]) <= readings[0] + SLACK


def test_requests_leave_nothing_behind(model):
    flags = ["-tp=2", "--threads=1", "--kv-cache-memory-bytes=16M", "--max-num-seqs=64"]
    with Server(model, *flags) as server, Client(server) as client:
        users = Users(server, client)
        users.run(2 * AT_ONCE, [users.rpc_chat])  # which starts all of the template's renderers
        coordinator = psutil.Process(server.process.pid)
        pids = [coordinator.pid, *(child.pid for child in coordinator.children(recursive=True))]
        descriptors = coordinator.num_fds()
        readings, counts = [], []
        for _ in range(5):
            users.run(REQUESTS // 5)
            wait_until(lambda: is_idle(client) and coordinator.num_fds() <= descriptors)
            readings.append([private_bytes(pid) for pid in pids])
            counts.append([handles(pid) for pid in pids])
        for pid, its_own in zip(pids, zip(*readings, strict=True), strict=True):
            check_flat(pid, its_own)
        assert counts[-1] == counts[0]
        assert client.status().lifecycle.restarts == 0


def test_restarts_leave_nothing_behind(model):
    with Server(model, *FLAGS, f"--max-restarts={RESTARTS}") as server, Client(server) as client:
        pid, expected = server.process.pid, client.generate(PROMPT, **SETTINGS).bits
        before, readings = handles(pid), []
        for _ in range(5):
            for _ in range(RESTARTS // 5):
                call, reload = client.submit(PROMPT, **SETTINGS), client.start_command("Reload")
                restart(client)
                client.finish(reload)
                assert client.finish(call).bits == expected
            readings.append(private_bytes(pid))
        check_flat(pid, readings)
        assert handles(pid) == before and is_idle(client)
        assert len(psutil.Process(pid).children()) == 1  # and no zombie
