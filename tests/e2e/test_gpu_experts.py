"""Whole servers on CUDA with experts, against transformers: on a GPU, and on the emulator.

A rounding can change a router's choice, and then all that follows. So transformers is made to take
the experts that the server reports, and must agree with nearly all of them.
"""

import base64
import functools
import io
from unittest import mock

import numpy
import pytest
import torch
from cuda_servers import behaviour, emulator_env, gpu_env, serve
from models import Oracle, random_ids, save_model
from trainer import post

DELTA_NET = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 16,
}
MAMBA = {
    "layers_block_type": ["mamba", "moe", "attention", "mlp", "moe"],
    "num_hidden_layers": 5,
    "ssm_state_size": 64,
}
SIZES = {
    "mixtral": {"num_hidden_layers": 2},
    "qwen3_moe": {},
    "nemotron_h": MAMBA,
    "nemotron_h-latent": MAMBA,
    "qwen3_next": DELTA_NET,
    "qwen3_5_moe": DELTA_NET,
}
# The largest error and the mean one. A wrong expert or a lost sum costs more than 1.
TOLERANCES = {torch.bfloat16: (0.25, 0.04), torch.float16: (0.05, 0.008)}


@pytest.fixture(params=["gpu", "emulator"])
def env(request):
    return emulator_env() if request.param == "emulator" else gpu_env()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @functools.cache
    def make(variant, dtype=torch.bfloat16):
        sizes = {"head_dim": 64, "intermediate_size": 128, "num_attention_heads": 4}
        folder = tmp_path_factory.mktemp(variant)
        return save_model(folder, variant, dtype, **sizes, **SIZES[variant])

    return make


def complete(server, prompt, **more):
    """The ids of the prompt and its completion, the logprobs of all but the first, and routes."""
    ask = {"prompt": prompt, "echo": True, "logprobs": 0, "seed": 1, "ignore_eos": True}
    ask |= {"return_tokens_as_token_ids": True, "return_routed_experts": True, **more}
    (choice,) = post(server, "/v1/completions", ask)["choices"]
    ids = [int(token.split(":")[1]) for token in choice["logprobs"]["tokens"]]
    routes = numpy.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))
    return ids, choice["logprobs"]["token_logprobs"][1:], routes.tolist()


def follow(folder, ids, routes):
    """transformers' logprobs along those routes, and the share of its own choices that are so."""
    oracle, topk, agreements = Oracle(folder), torch.topk, []
    experts = {n: m for n, m in oracle.model.named_modules() if n.endswith(".experts")}
    layers = iter(int(name.split(".")[2]) for name in experts)

    def choose(keys, k, *rest, **more):
        own = topk(keys, k, *rest, **more)
        if keys.shape[-1] != next(iter(experts.values())).num_experts:  # it chooses groups
            return own
        given = torch.tensor(routes)[:, next(layers)]
        agreements.append((given[:, :, None] == own[1][:, None]).any(-1))
        return keys.gather(-1, given), given

    with mock.patch("torch.topk", choose):
        rows = oracle.logprobs(ids[:-1])
    assert len(agreements) == len(experts)
    return rows[range(len(rows)), ids[1:]], torch.cat(agreements).float().mean()


@pytest.mark.parametrize(
    ("variant", "dtype", "flags"),
    [
        ("mixtral", torch.float16, "-tp=1"),
        ("qwen3_moe", torch.float16, "-tp=2 --enable-expert-parallel"),
        ("nemotron_h", torch.bfloat16, "-tp=2"),
        ("nemotron_h-latent", torch.bfloat16, "-tp=2 --enable-expert-parallel"),
        ("qwen3_next", torch.bfloat16, "-tp=1"),
        ("qwen3_5_moe", torch.bfloat16, "-tp=4"),  # one rank has no slice of a routed expert
    ],
)
def test_logprobs_and_routes(model, env, variant, dtype, flags):
    """A prefill in two steps, and then decoding, with graphs."""
    with serve(model(variant, dtype), env, *flags.split()) as server:
        ids, logprobs, routes = complete(server, random_ids(53), max_tokens=5)
    expected, agreement = follow(model(variant, dtype), ids, routes)
    errors, (largest, mean) = (expected - torch.tensor(logprobs)).abs(), TOLERANCES[dtype]
    assert errors.max() < largest and errors.mean() < mean and agreement > 0.97


@pytest.mark.parametrize(
    ("variant", "flags"),
    [
        ("mixtral", "-tp=1 --quantization=fp8"),
        ("nemotron_h-latent", "-tp=1"),
        ("qwen3_5_moe", "-tp=3 --enable-expert-parallel"),
    ],
)
def test_deterministic(model, env, variant, flags):
    """The same bits and routes in decoding, in other chunks, from the cache and after a sleep."""
    with serve(model(variant), env, "--deterministic", *flags.split()) as server:
        prompt = random_ids(45)
        ids, logprobs, routes = complete(server, prompt, max_tokens=6)
        _, as_prompt, its_routes = complete(server, ids, max_tokens=1, cache_salt="new")
        assert (as_prompt[:-1], its_routes[:-1]) == (logprobs, routes)
        cached = complete(server, prompt, max_tokens=6, echo=False)
        assert cached == (ids[45:], logprobs[45:], routes)
        assert server.status()["cached_tokens"] == 32

        before = behaviour(server)
        post(server, "/sleep?level=2")
        post(server, "/wake_up")
        post(server, "/collective_rpc", {"method": "reload_weights"})
        assert behaviour(server) == before
