"""Checking drafts on CUDA: on a GPU, and on the emulator."""

import json

import pytest
import torch
from cuda_servers import emulator_env, gpu_env, serve
from models import random_ids, save_model
from test_gpu_recurrent import SIZES
from trainer import post

NGRAM = {"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_min": 1}
ASK = {
    "prompt": random_ids(10),
    "max_tokens": 44,
    "allowed_token_ids": [7, 8, 9],
    "logit_bias": {"7": 3},
    "frequency_penalty": 0.03,
    "seed": 3,
    "logprobs": 2,
    "return_tokens_as_token_ids": True,
}


@pytest.mark.parametrize("variant", ["qwen3_5", "nemotron_h"])
@pytest.mark.parametrize("make_env", [gpu_env, emulator_env], ids=["gpu", "emulator"])
def test_deterministic_bits_are_those_of_plain_decoding(tmp_path, make_env, variant):
    env, sizes = make_env(), {"head_dim": 64, "intermediate_size": 128, **SIZES[variant]}
    save_model(tmp_path, variant, torch.bfloat16, **sizes)
    with serve(tmp_path, env, "--deterministic") as server:
        expected = post(server, "/v1/completions", ASK)["choices"]
    with serve(tmp_path, env, "--deterministic", "-sc", json.dumps(NGRAM)) as server:
        assert post(server, "/v1/completions", ASK)["choices"] == expected
        assert server.status()["steps"] < 40
