"""Pause, sleep and wake. Fresh memory is NaN, so whatever a wake forgets shows in the bits."""

import itertools
import os
import resource
import signal

import psutil
import pytest
import weights
from models import random_ids, save_model
from server import Server, wait_until
from web import Web
from weights import FLAGS, PROMPT, SETTINGS, probe
from wire import Client, pb

LONG = {**SETTINGS, "max_tokens": 600}


def start_streams(client, count):
    calls = [client.submit(random_ids(20, seed=i), **LONG) for i in range(count)]
    return [client.await_reply(call) for call in calls]


def assert_waits(client, call):
    """Commands and questions go in order, so after these the call has had its chance."""
    steps = client.status().steps
    client.command("Digest")
    status = client.status()
    assert (status.steps, call.code, call.replies) == (steps, None, [])
    assert status.waiting > 0


def test_after_deep_sleep_generation_is_refused_until_a_reload(
    controlled, controlled_server, versions
):
    count = len(versions[0].tensors)
    assert controlled.command("Sleep", level=2).lifecycle.missing_tensors == count
    waiting = controlled.submit(PROMPT, **SETTINGS)
    assert controlled.command("Wake").lifecycle.missing_tensors == count
    for call in (waiting, controlled.submit(PROMPT, **SETTINGS)):
        message = controlled.finish(call, pb.FAILED_PRECONDITION).message
        assert f"{count} tensors (model.embed_tokens.weight, " in message
        assert "rouse reload" in message
    web = Web(controlled_server)
    for stream in (False, True):
        error = web.error(503, "/v1/completions", {"prompt": PROMPT, "stream": stream})
        assert error["message"] == message
    assert web.read("/health") == b""
    assert web.metric("missing_tensors") == count

    reply = controlled.command("Reload")
    assert (reply.tensors_written, reply.tensors_kept) == (count, 0)
    assert probe(controlled) == versions[0].bits


def test_all_that_no_checkpoint_holds_comes_back(controlled, versions):
    before = controlled.command("Digest")
    for level in [1, 2] * 10:
        controlled.command("Sleep", level=level)
        controlled.command("Wake", tags=["weights"])
        if level == 2:
            controlled.command("Reload")
        controlled.command("Wake", tags=["kv_cache"])
        call = controlled.generate(PROMPT, **SETTINGS)
        assert (call.bits, call.usage.cached_tokens) == (versions[0].bits, 0)
        after = controlled.command("Digest")
        assert (after.digest, after.tensors) == (before.digest, before.tensors)
        assert [r.addresses for r in after.ranks] == [r.addresses for r in before.ranks]
    assert controlled.generate(PROMPT, **SETTINGS).usage.cached_tokens == 64


@pytest.mark.parametrize("level", [0, 1])
def test_a_request_waits_out_a_sleep_however_often_that_is_repeated(controlled, versions, level):
    controlled.command("Sleep", level=level)
    call = controlled.submit(PROMPT, **SETTINGS)
    assert controlled.command("Sleep", level=level).aborted == 0
    assert_waits(controlled, call)
    controlled.command("Wake")
    assert controlled.finish(call).bits == versions[0].bits


@pytest.mark.parametrize("tags", [("weights", "kv_cache"), ("kv_cache", "weights")], ids="-".join)
def test_nothing_runs_after_a_partial_wake(controlled, controlled_server, versions, tags):
    asleep = controlled.command("Sleep").lifecycle
    assert (asleep.weights, asleep.kv_cache) == (pb.OFFLOADED, pb.DISCARDED)
    assert Web(controlled_server).metric("engine_sleep_state", sleep_state="weights_offloaded") == 1
    controlled.command("Wake", tags=[tags[0], "scheduling"])
    controlled.command("Resume")
    state = controlled.status().lifecycle
    assert [getattr(state, tag) == pb.AWAKE for tag in tags] == [True, False]
    call = controlled.submit(PROMPT, **SETTINGS)
    assert_waits(controlled, call)
    controlled.command("Wake", tags=[tags[1]])
    assert controlled.finish(call).bits == versions[0].bits


def test_sleep_gives_each_live_stream_its_end(controlled):
    calls = start_streams(controlled, 5)
    reply = controlled.command("Sleep")
    assert reply.aborted == 5
    assert controlled.status().used_blocks == 0
    controlled.command("Wake")
    for i, call in enumerate(calls):
        assert (call.code, call.sample.last.finish_reason) == (pb.OK, pb.ABORT)
        assert call.usage.completion_tokens == len(call.sample.ids)
        same = {**LONG, "max_tokens": len(call.sample.ids)}
        assert call.bits == controlled.generate(random_ids(20, seed=i), **same).bits


def test_mode_wait_lets_those_finish_that_have_begun(controlled, versions):
    (running,) = start_streams(controlled, 1)
    sleep = controlled.start_command("Sleep", mode=pb.PAUSE_WAIT)
    controlled.status()
    late = controlled.submit(PROMPT, **SETTINGS)
    assert controlled.finish(sleep).replies[0].aborted == 0
    assert (running.code, len(running.sample.ids)) == (pb.OK, LONG["max_tokens"])
    assert_waits(controlled, late)
    controlled.command("Wake")
    assert controlled.finish(late).bits == versions[0].bits


def test_a_wait_can_be_cancelled_or_cut_short(controlled):
    calls = start_streams(controlled, 8)
    pause = controlled.start_command("Pause", mode=pb.PAUSE_WAIT)
    controlled.cancel(pause)
    controlled.finish(pause, pb.CANCELLED)
    assert not controlled.status().lifecycle.paused

    pause = controlled.start_command("Pause", mode=pb.PAUSE_WAIT)
    assert controlled.command("Abort").aborted == 8
    assert controlled.finish(pause).replies[0].lifecycle.paused
    assert {call.sample.last.finish_reason for call in calls} == {pb.ABORT}


@pytest.mark.parametrize(
    ("stop", "fields", "keeps_blocks"),
    [
        ("Pause", {"clear_cache": False}, True),
        ("Pause", {}, False),
        ("Sleep", {"level": 1}, False),
        ("Sleep", {"level": 2}, False),
    ],
)
def test_kept_requests_go_on_with_the_same_bits(controlled, stop, fields, keeps_blocks):
    settings = {**LONG, "max_tokens": 200, "n": 2, "repetition_penalty": 1.2, "prompt_logprobs": 1}
    expected = controlled.generate(PROMPT, **settings).bits
    call = controlled.await_reply(controlled.submit(PROMPT, **settings))
    controlled.command(stop, mode=pb.PAUSE_KEEP, **fields)
    assert call.code is None
    assert (controlled.status().used_blocks > 0) == keeps_blocks
    if fields.get("level") == 2:
        controlled.command("Wake", tags=["weights"])
        controlled.command("Reload")
    controlled.command("Wake")
    assert controlled.finish(call).bits == expected


COMMANDS = [
    ("Pause", {}),
    ("Pause", {"mode": pb.PAUSE_WAIT}),
    ("Resume", {}),
    *[("Sleep", {"level": level}) for level in range(4)],
    ("Sleep", {"keep_weights": True}),
    *[("Wake", {"tags": tags}) for tags in ([], ["weights"], ["kv_cache"], ["wieghts"])],
    *[(name, {}) for name in ("Abort", "ResetPrefixCache", "Digest", "Reload", "DiscardWeights")],
    *[(name, {}) for name in ("WriteTensors", "ReceiveTensors", "FinishUpdate")],
    *[(name, {}) for name in ("JoinTrainer", "LeaveTrainer", "NameWeights")],
    ("BeginUpdate", {"detached": True}),
]
STATES = [
    [],
    [("Pause", {})],
    [("Sleep", {"level": 1})],
    [("Sleep", {"level": 2})],
    [("Sleep", {"level": 1}), ("Wake", {"tags": ["weights"]})],
    [("Sleep", {"level": 2}), ("Wake", {"tags": ["kv_cache"]})],
    [("Sleep", {"level": 2}), ("Wake", {})],
    [("BeginUpdate", {"detached": True})],
]


def test_every_command_can_be_repeated_in_every_state(controlled):
    def outcome(method, fields):
        call = controlled.start_command(method, **fields)
        while call.code is None:
            controlled.receive()
        assert call.code in (pb.OK, pb.INVALID_ARGUMENT, pb.FAILED_PRECONDITION, pb.ABORTED)
        assert call.code == pb.OK or call.message
        state = controlled.status().lifecycle
        return call.code, state.paused, state.weights, state.kv_cache, state.missing_tensors

    for state, command in itertools.product(STATES, COMMANDS):
        for method, fields in [("Wake", {}), ("Reload", {}), *state]:
            controlled.command(method, **fields)
        assert outcome(*command) == outcome(*command), (state, command)


def test_a_wake_without_memory_leaves_every_rank_asleep(tiny, versions):
    for ranks, level in [(1, 1), (2, 2)]:
        flags = *FLAGS, "--kv-cache-memory-bytes=64M", "--max-num-seqs=256", f"-tp={ranks}"
        with Server(tiny, *flags) as server, Client(server) as client:
            asleep = client.command("Sleep", level=level)
            processes = [psutil.Process(pid) for pid in server.rank_pids()]
            mapped = [process.memory_info().data for process in processes]
            waiting = client.submit(PROMPT, **SETTINGS)
            # With more room, more of the mappings succeed before one fails.
            for room in (256 << 10, 2 << 20, 32 << 20):
                limit = mapped[-1] + room, resource.RLIM_INFINITY
                processes[-1].rlimit(resource.RLIMIT_DATA, limit)
                message = client.refusal(pb.RESOURCE_EXHAUSTED, "Wake")
                assert f"rank {ranks - 1} on {os.uname().nodename}: mapping " in message
                assert client.status().lifecycle == asleep.lifecycle
                for process, before in zip(processes, mapped, strict=True):
                    assert process.memory_info().data < before + (1 << 20)
            processes[-1].rlimit(resource.RLIMIT_DATA, (resource.RLIM_INFINITY,) * 2)
            client.command("Wake", tags=["weights"])
            client.command("Reload")
            client.command("Wake")
            assert client.finish(waiting).bits == versions[0].bits


@pytest.mark.parametrize("ranks", [1, 2])
def test_memory_is_free_when_the_reply_says_so(tmp_path, ranks):
    folder = save_model(tmp_path, "llama", vocab_size=60000)  # 46 MB
    flags = *FLAGS, "--num-gpu-blocks-override=2000", f"-tp={ranks}"
    with Server(folder, *flags) as server, Client(server) as client:
        client.generate(PROMPT, **SETTINGS)
        for level in (1, 2):
            status = client.status().ranks
            before = [psutil.Process(rank.pid).memory_info().rss for rank in status]
            reply = client.command("Sleep", level=level)
            after = [psutil.Process(rank.pid).memory_info().rss for rank in status]
            for rank, said, was, now in zip(status, reply.ranks, before, after, strict=True):
                due = rank.cache_bytes + (rank.weight_bytes if level == 2 else 0)
                assert was - now >= 0.95 * due
                assert said.freed_bytes == pytest.approx(was - now, abs=2 << 20)
                assert said.remaining_bytes == pytest.approx(now, abs=2 << 20)
            assert reply.freed_bytes == sum(rank.freed_bytes for rank in reply.ranks)
            assert client.command("Sleep", level=level).freed_bytes < 1 << 20
            client.command("Wake")


def test_two_hundred_cycles_leave_memory_flat(controlled, controlled_server, versions):
    pids = [controlled_server.process.pid, *controlled_server.rank_pids()]
    processes = [psutil.Process(pid) for pid in pids]

    def cycle(i):
        version = versions[i % 2]
        controlled.command("Sleep", level=1 + i % 3 // 2)
        controlled.command("Wake", tags=["weights"])
        if i % 5:
            controlled.command("Reload", folder=version.folder)
        else:
            weights.update(controlled, version.tensors)
        controlled.command("Wake")
        assert probe(controlled) == version.bits

    def sizes_after(cycles):
        for i in cycles:
            cycle(i)
        return [(p.memory_info().rss, p.num_fds(), len(p.memory_maps(False))) for p in processes]

    for early, late in zip(sizes_after(range(20)), sizes_after(range(20, 200)), strict=True):
        assert late[0] < early[0] + (2 << 20)
        assert late[1] <= early[1]
        assert late[2] <= early[2] + 4


def test_unknown_and_undecodable_commands_fail_alone(controlled):
    (stream,) = start_streams(controlled, 1)
    for method, body, data, code in [
        ("Hibernate", b"", [], pb.UNIMPLEMENTED),
        ("Sleep", b"\xff\xff\xff", [], pb.INVALID_ARGUMENT),
        ("Sleep", b"\x10\x09", [], pb.INVALID_ARGUMENT),  # a mode of 9
        ("Pause", b"\x08\x00", [], pb.INVALID_ARGUMENT),
        ("Sleep", b"", [b"data"], pb.INVALID_ARGUMENT),
        ("NameWeights", b"\x0a\x01\xff", [], pb.INVALID_ARGUMENT),
        ("WriteTensors", b"", [bytes(65 << 20)], pb.RESOURCE_EXHAUSTED),
    ]:
        controlled.finish(controlled.start(method, body, service="Control", data=data), code)
    assert len(controlled.finish(stream).sample.ids) == LONG["max_tokens"]


def test_a_sleeping_server_stops_at_once(tiny):
    with Server(tiny, *FLAGS, "--shutdown-timeout=1000") as server, Client(server) as client:
        client.command("Sleep")
        call = client.submit(PROMPT, **SETTINGS)
        wait_until(lambda: client.status().waiting)
        server.process.terminate()
        client.finish(call, pb.UNAVAILABLE)
        assert server.wait() == 0


def test_without_restarts_a_rank_that_dies_fails_its_command_and_the_server(tiny):
    with Server(tiny, *FLAGS, "--max-restarts=0") as server, Client(server) as client:
        (rank,) = server.rank_pids()
        os.kill(rank, signal.SIGSTOP)
        calls = [client.start_command(name) for name in ("Sleep", "Wake")]
        assert Web(server).read("/health") == b""
        os.kill(rank, signal.SIGKILL)
        for call in calls:
            assert "rank 0" in client.finish(call, pb.UNAVAILABLE).message
        assert server.wait() == 1
