"""Whole servers on CUDA with a quantized KV cache: on a GPU, and on the emulator."""

import functools

import pytest
import torch
from cuda_servers import behaviour, emulator_env, gpu_env, serve
from models import YARN, Oracle, config_of, random_ids, random_model
from trainer import post


@pytest.fixture(params=["gpu", "emulator"])
def env(request):
    return emulator_env() if request.param == "emulator" else gpu_env()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Qwen2 gets a key bias of 300 in its slowest channel, and a rope table with an amplitude."""

    @functools.cache
    def make(variant):
        sizes = {"head_dim": 64, "intermediate_size": 256, "num_hidden_layers": 2}
        made = random_model(config_of(variant, **sizes, rope_parameters=dict(YARN)))
        for name, tensor in made.named_parameters():
            if name.endswith("k_proj.bias"):
                tensor.data[31::64] = 300
        folder = tmp_path_factory.mktemp(variant)
        made.to(torch.float16).save_pretrained(folder)
        return folder

    return make


def complete(server, prompt, **more):
    """The ids of the prompt and its completion, and the logprobs of all but the first."""
    ask = {"prompt": prompt, "echo": True, "logprobs": 0, "seed": 1, "ignore_eos": True}
    ask |= {"return_tokens_as_token_ids": True, **more}
    scores = post(server, "/v1/completions", ask)["choices"][0]["logprobs"]
    return [int(token.split(":")[1]) for token in scores["tokens"]], scores["token_logprobs"][1:]


# Rounding a row loses 0.7% in INT8, 2.7% in E4M3 and 9% in NVFP4. These random models pass on about
# three times as much, and the bound is seven times, for a mean of only 16 tokens.
@pytest.mark.parametrize(
    ("variant", "cache", "ranks", "bound"),
    [("qwen2", "int8", 2, 0.05), ("qwen3", "fp8", 1, 0.19), ("qwen2", "nvfp4", 1, 0.63)],
)
def test_logprobs(model, env, variant, cache, ranks, bound):
    """A prefill in two chunks, then decoding, against transformers with no quantization."""
    with serve(model(variant), env, f"--kv-cache-dtype={cache}", "-tp", ranks) as server:
        ids, logprobs = complete(server, random_ids(60), max_tokens=16)
    rows = Oracle(model(variant)).logprobs(ids[:-1])
    errors = (rows[range(75), ids[1:]] - torch.tensor(logprobs)).abs()
    assert errors[:59].mean() < bound and errors[59:].mean() < bound


def test_deterministic_and_after_sleep(model, env):
    with serve(model("qwen2"), env, "--kv-cache-dtype=fp8", "--deterministic") as server:
        ids, logprobs = complete(server, random_ids(20), max_tokens=8)
        assert complete(server, ids, max_tokens=1, cache_salt="new")[1][:-1] == logprobs

        before = behaviour(server)
        post(server, "/sleep?level=1")
        post(server, "/wake_up")
        assert behaviour(server) == before
