"""Models with recurrent state give the same bits whatever becomes of their records."""

import json

import pytest
import weights
from models import random_ids
from server import Server, refusal
from web import Web
from wire import Client, pb

PROMPT = random_ids(150)
SETTINGS = {"max_tokens": 24, "ignore_eos": True, "seed": 11, "logprobs": 2}
PIECES = [1, 2, 17, 96, 143, 144, 145, 149]  # lengths of PROMPT's starts
SMALL = ("--kv-cache-memory-bytes=16M", "--max-num-seqs=8", "--threads=1")


@pytest.fixture(scope="module", params=["nemotron_h", "qwen3_next", "qwen4_exp", "glm5_next"])
def folder(request, small_model):
    return small_model(request.param)


@pytest.fixture(scope="module")
def alone(folder):
    """The bits of each prompt, read in one span, with no cache and no neighbours."""
    with Server(folder, *SMALL, "--no-enable-prefix-caching") as server, Client(server) as client:
        bits = {n: client.generate(PROMPT[:n], **SETTINGS).bits for n in [*PIECES, len(PROMPT)]}
        bits["scored"] = client.generate(PROMPT, **SETTINGS, prompt_logprobs=1).bits
        bits["samples"] = [
            client.generate(PROMPT, **SETTINGS | {"seed": 11 + i}).sample for i in range(3)
        ]
        answer = bits[len(PROMPT)][0][0]
        bits["next turn"] = client.generate(PROMPT + answer, **SETTINGS).bits
        assert client.status().state_snapshots == 0
        return bits


@pytest.fixture(scope="module")
def server(folder):
    context = '--hf-overrides={"max_position_embeddings": 16384}'
    with Server(
        folder, *SMALL, context, "--state-snapshot-interval=32", "--num-state-records=40"
    ) as server:
        yield server


@pytest.fixture
def client(server):
    with Client(server) as client:
        client.command("ResetPrefixCache")
        yield client
        client.command("Abort")
        client.command("Wake")


def submit_crowd(client, count, seed=1):
    """They end at different times."""
    return [
        client.submit(random_ids(5 + 23 * i, seed + i), max_tokens=2 + 7 * i, ignore_eos=True)
        for i in range(count)
    ]


def test_the_same_prompt_then_a_shorter_and_a_longer_one(client, alone):
    for length, cached in [(145, 0), (145, 144), (144, 0), (144, 128), (143, 128), (150, 144)]:
        call = client.generate(PROMPT[:length], **SETTINGS)
        assert (call.usage.cached_tokens, call.bits) == (cached, alone[length])
    assert client.generate(PROMPT, **SETTINGS, prompt_logprobs=1).bits == alone["scored"]
    assert client.generate(PROMPT, **SETTINGS, cache_salt=b"a").usage.cached_tokens == 0


def test_snapshots_where_requests_diverge_and_in_the_output(client, alone):
    for seed in 1, 2:
        branch = client.generate(PROMPT[:70] + random_ids(40, seed), max_tokens=1)
        assert branch.usage.cached_tokens == 0
    call = client.generate(PROMPT, **SETTINGS)
    assert (call.usage.cached_tokens, call.bits) == (64, alone[150])
    call = client.generate(PROMPT + call.sample.ids, **SETTINGS)
    assert (call.usage.cached_tokens, call.bits) == (160, alone["next turn"])


def test_a_sequence_holds_one_record_however_long(server, client):
    call = client.await_reply(client.submit(PROMPT[:12], ignore_eos=True))
    client.command("Pause", mode=pb.PAUSE_KEEP, clear_cache=False)
    status, web = client.status(), Web(server)
    rows = 12 + len(call.sample.ids) - 1
    assert (status.used_state_records, status.running) == (1, 1)
    assert status.used_blocks == -(-rows // 16)
    assert web.metric("state_records") == status.total_state_records == 40
    assert web.metric("state_records_usage_perc") == pytest.approx(1 / 40)
    assert web.metric("state_snapshots") == status.state_snapshots
    client.command("Abort")
    assert client.status().used_state_records == 0


@pytest.mark.parametrize(
    "flags",
    [
        "--max-num-batched-tokens=1",
        "--max-num-batched-tokens=17 --state-snapshot-interval=16 --num-state-records=9",
        "--num-state-records=2 --no-async-scheduling --block-size=64",
        "-tp=2 --max-num-batched-tokens=50 --no-enable-prefix-caching",
    ],
)
def test_in_a_crowd_that_comes_and_goes(folder, alone, flags):
    with Server(folder, *SMALL, *flags.split()) as server, Client(server) as client:
        for call in submit_crowd(client, 8):  # no record is left clean
            client.finish(call)
        crowd = submit_crowd(client, 3, seed=20)
        leavers = [client.submit(PROMPT[:n], max_tokens=800, ignore_eos=True) for n in (3, 130)]
        calls = {n: client.submit(PROMPT[:n], **SETTINGS) for n in PIECES}
        calls["scored"] = client.submit(PROMPT, **SETTINGS, prompt_logprobs=1)
        together = client.submit(PROMPT, **SETTINGS, n=3)
        for call in leavers:
            client.cancel(client.await_reply(call))

        for name, call in calls.items():
            assert client.finish(call).bits == alone[name], name
        for sample, apart in zip(client.finish(together).samples, alone["samples"], strict=True):
            assert (sample.ids, sample.logprobs) == (apart.ids, apart.logprobs)
        for call in crowd:
            client.finish(call)


@pytest.mark.parametrize("caching", ["--enable-prefix-caching", "--no-enable-prefix-caching"])
def test_preempted(folder, alone, caching):
    # Two prompts fit, but not with their outputs, so the later request has to give way.
    flags = "--num-gpu-blocks-override=22", "--state-snapshot-interval=16", caching
    with Server(folder, *SMALL, *flags) as server, Client(server) as client:
        client.command("Pause")
        first = client.submit(random_ids(160, seed=9), max_tokens=40, ignore_eos=True)
        call = client.submit(PROMPT, **SETTINGS)
        client.command("Resume")
        client.finish(first)
        assert client.finish(call).bits == alone[150]
        assert client.status().preemptions > 0


@pytest.mark.parametrize("level", [1, 2])
def test_asleep_in_the_middle(client, alone, level):
    call = client.await_reply(client.submit(PROMPT, **SETTINGS | {"max_tokens": None}))
    client.command("Sleep", level=level, mode=pb.PAUSE_KEEP)
    status = client.status()
    assert (status.waiting, status.used_state_records, status.state_snapshots) == (1, 0, 0)
    if level == 2:
        client.command("Wake", tags=["weights"])
        client.command("Reload")
    before = len(call.replies)
    client.command("Wake")
    while len(call.replies) < before + 10:
        client.receive()
    client.command("Abort")
    length = len(client.finish(call).sample.ids)
    client.command("ResetPrefixCache")
    assert client.generate(PROMPT, **SETTINGS | {"max_tokens": length}).bits == call.bits
    assert client.generate(PROMPT, **SETTINGS).bits == alone[150]


def test_new_weights_find_no_old_snapshot(folder, client, alone, tmp_path):
    other = weights.write_folder(
        tmp_path, weights.perturbed(weights.read_tensors(folder), 1), folder
    )
    with Server(other, *SMALL) as cold, Client(cold) as its_client:
        expected = its_client.generate(PROMPT, **SETTINGS).bits
    assert client.generate(PROMPT, **SETTINGS).bits == alone[150] != expected
    for source, bits in (other, expected), (folder, alone[150]):
        client.command("Reload", folder=str(source))
        for cached in 0, 144:
            call = client.generate(PROMPT, **SETTINGS)
            assert (call.usage.cached_tokens, call.bits) == (cached, bits)


def test_with_a_quantized_cache(folder, alone):
    if json.loads((folder / "config.json").read_text())["model_type"].startswith("glm5_next"):
        assert "latent attention has no quantized" in refusal(folder, "--kv-cache-dtype=int8")
        return
    with Server(folder, *SMALL, "--kv-cache-dtype=int8") as server, Client(server) as client:
        first, again = (client.generate(PROMPT, **SETTINGS) for _ in range(2))
    assert again.usage.cached_tokens == 144
    assert again.bits == first.bits != alone[150]


def test_when_memory_is_short(small_model):
    folder = small_model("qwen3_5")
    assert "for recurrent state" in refusal(folder, "--kv-cache-memory-bytes=20K")
    flags = "--kv-cache-memory-bytes=400K", "--max-num-seqs=64"
    with Server(folder, *flags) as server, Client(server) as client:
        status = client.status()
        assert f"--max-num-seqs is lowered from 64 to {status.total_state_records}" in server.log
        assert status.ranks[0].cache_bytes <= 400 * 1024
        for call in [client.submit([5, i], max_tokens=3) for i in range(64)]:
            client.finish(call)
