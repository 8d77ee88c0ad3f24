"""Whole servers on CUDA with recurrent layers, against transformers: on a GPU, and on the emulator.

The models have no experts, whose choice a rounding can change.
"""

import functools

import pytest
import torch
from cuda_servers import behaviour, emulator_env, gpu_env, serve
from models import Oracle, random_ids, save_model
from trainer import post

DELTA_NET = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 32,
}
SIZES = {
    "nemotron_h": {
        "layers_block_type": ["mamba", "attention", "mamba"],
        "num_hidden_layers": 3,
        "ssm_state_size": 64,
        "n_groups": 2,
    },
    "qwen3_next": {**DELTA_NET, "mlp_only_layers": [0, 1]},
    "qwen3_5": DELTA_NET,
}


@pytest.fixture(params=["gpu", "emulator"])
def env(request):
    return emulator_env() if request.param == "emulator" else gpu_env()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @functools.cache
    def make(variant, dtype=torch.bfloat16):
        sizes = {"head_dim": 64, "intermediate_size": 128, **SIZES[variant]}
        return save_model(tmp_path_factory.mktemp(variant), variant, dtype, **sizes)

    return make


def complete(server, prompt, **more):
    """The ids of the prompt and its completion, and the logprobs of all but the first."""
    ask = {"prompt": prompt, "echo": True, "logprobs": 0, "seed": 1, "ignore_eos": True}
    ask |= {"return_tokens_as_token_ids": True, **more}
    scores = post(server, "/v1/completions", ask)["choices"][0]["logprobs"]
    return [int(token.split(":")[1]) for token in scores["tokens"]], scores["token_logprobs"][1:]


# With three ranks, one has no group.
@pytest.mark.parametrize(
    ("variant", "dtype", "ranks"),
    [
        ("nemotron_h", torch.bfloat16, 3),
        ("qwen3_next", torch.float16, 2),
        ("qwen3_5", torch.bfloat16, 1),
    ],
)
def test_logprobs(model, env, variant, dtype, ranks):
    """A prefill in two steps, then decoding past the end of a chunk."""
    with serve(model(variant, dtype), env, "-tp", ranks) as server:
        ids, logprobs = complete(server, random_ids(59), max_tokens=12)
    rows = Oracle(model(variant, dtype)).logprobs(ids[:-1])
    errors = (rows[range(70), ids[1:]] - torch.tensor(logprobs)).abs()
    assert errors.max() < 0.15 and errors.mean() < 0.03


@pytest.mark.parametrize("variant", ["nemotron_h", "qwen3_5"])
def test_deterministic_cached_and_after_sleep(model, env, variant):
    with serve(model(variant), env, "--deterministic") as server:
        prompt = random_ids(27)
        ids, logprobs = complete(server, prompt, max_tokens=8)
        assert complete(server, ids, max_tokens=1, cache_salt="new")[1][:-1] == logprobs
        assert complete(server, prompt, max_tokens=8, echo=False) == (ids[27:], logprobs[27:])
        assert server.status()["cached_tokens"] > 0

        before = behaviour(server)
        post(server, "/sleep?level=1")
        post(server, "/wake_up")
        assert behaviour(server) == before
