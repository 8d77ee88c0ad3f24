"""Whole servers of qwen4_exp on CUDA: on a GPU, and on the emulator.

Every expert is chosen, so that no rounding changes that choice. One can still change a pool.
"""

import pytest
import torch
from cuda_servers import behaviour, emulator_env, gpu_env, serve
from models import Oracle, random_ids, save_model
from test_gpu_recurrent import DELTA_NET, complete
from trainer import post

SIZES = {
    **DELTA_NET,
    "head_dim": 64,
    "num_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
    "ple_layer_ids": [1],
}


@pytest.fixture(params=["gpu", "emulator"])
def env(request):
    return emulator_env() if request.param == "emulator" else gpu_env()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("qwen4_exp"), "qwen4_exp", torch.float16, **SIZES)


@pytest.mark.parametrize("flags", ["-tp=1", "-tp=3 --ngram-table=file"])
def test_logprobs(folder, env, flags):
    """A prefill in two steps, then decoding. From token 27 on, keys are dropped."""
    with serve(folder, env, *flags.split()) as server:
        ids, logprobs = complete(server, random_ids(59), max_tokens=8)
    rows = Oracle(folder).logprobs(ids[:-1])
    errors = (rows[range(66), ids[1:]] - torch.tensor(logprobs)).abs()
    assert errors[:27].max() < 0.03
    assert (errors[27:] > 0.03).sum() <= 2


def test_the_same_bits_wherever_the_table_lies_and_after_sleep(folder, env):
    seen = []
    for place in "host", "device", "file":
        with serve(folder, env, f"--ngram-table={place}") as server:
            seen.append(behaviour(server))
            post(server, "/sleep?level=1")
            post(server, "/wake_up")
            seen.append(behaviour(server))
    assert all(own == seen[0] for own in seen)


def test_deterministic_and_cached(folder, env):
    with serve(folder, env, "--deterministic") as server:
        prompt = random_ids(35)
        ids, logprobs = complete(server, prompt, max_tokens=6)
        assert complete(server, ids, max_tokens=1, cache_salt="new")[1][:-1] == logprobs
        assert complete(server, prompt, max_tokens=6, echo=False) == (ids[35:], logprobs[35:])
        assert server.status()["cached_tokens"] > 0
