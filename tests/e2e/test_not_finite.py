"""Logits that are not finite fail their request, are counted, and leave nothing in the cache."""

import math

import pytest
import weights
from models import random_ids
from server import Server
from web import Web
from wire import Client, pb

BAD = 300  # the token whose embedding is NaN
START = random_ids(40, vocab=BAD)
SETTINGS = {"max_tokens": 20, "allowed_token_ids": range(3, BAD), "seed": 0, "logprobs": 1}


@pytest.fixture(scope="module", params=["llama", "nemotron_h", "qwen3_next"])
def server(request, small_model, tmp_path_factory):
    model = small_model(request.param)
    tensors = weights.read_tensors(model)
    (table,) = [tensor for name, tensor in tensors.items() if "embed" in name]
    table[BAD] = math.nan
    folder = weights.write_folder(tmp_path_factory.mktemp("nan"), tensors, model)
    # The pools are so small that each request is given what the one before it has left.
    with Server(folder, "--num-gpu-blocks-override=12", "--num-state-records=4") as server:
        yield server


@pytest.mark.parametrize(
    "settings",
    [SETTINGS, {**SETTINGS, "n": 3}, {"max_tokens": 0, "prompt_logprobs": 0}],
    ids=["sampled", "three samples", "scored"],
)
def test_it_is_counted_once_and_forgotten(server, settings):
    web = Web(server)
    with Client(server) as client:
        client.command("ResetPrefixCache")
        expected = client.generate(START, **SETTINGS).bits
        assert client.generate(START, **SETTINGS).usage.cached_tokens == 32
        before = web.metric("corrupted_requests_total")

        call = client.finish(client.submit([*START, BAD, *START], **settings), pb.INTERNAL)
        assert "not finite" in call.message and not call.samples
        assert web.metric("corrupted_requests_total") == before + 1

        # A request that only scores computes its own copies of these blocks.
        again = client.generate(START, **SETTINGS)
        assert again.bits == expected
        assert again.usage.cached_tokens == 0 or "prompt_logprobs" in settings


def test_blocks_and_records_that_held_nan_serve_any_length(server):
    prompts = [random_ids(length, seed=length, vocab=BAD) for length in (1, 7, 17, 30)]
    with Client(server) as client:
        expected = [client.generate(prompt, **SETTINGS).bits for prompt in prompts]
        for prompt, bits in zip(prompts, expected, strict=True):
            spoilers = [client.submit([BAD] * 192, max_tokens=1)]
            spoilers += [client.submit([BAD] * 16, max_tokens=1) for _ in range(4)]
            for call in spoilers:
                client.finish(call, pb.INTERNAL)
            assert client.generate(prompt, **SETTINGS).bits == bits


def test_over_http(server):
    web = Web(server)
    before = web.metric("corrupted_requests_total")
    body = {"prompt": [5, BAD, 6]}
    assert "not finite" in web.error(500, "/v1/completions", body)["message"]
    (event,) = web.events("/v1/completions", body)
    assert event["error"]["code"] == 500
    assert web.metric("corrupted_requests_total") == before + 2
