"""Drafts that the ranks make on CUDA: on a GPU, and on the emulator."""

import pytest
import torch
from cuda_servers import emulator_env, gpu_env
from drafting import HOT, compare_first_drafts, counted, serving, speculation
from models import random_ids, save_model
from predictors import make_predictor
from test_gpu_latents import DEEPSEEK, EVERY_EXPERT, GLM
from test_gpu_recurrent import DELTA_NET
from test_gpu_streams import SIZES as FLASH_NEXT

SIZES = {"head_dim": 64, "intermediate_size": 128}
PREDICTING = {
    "qwen3_5": SIZES | DELTA_NET,
    "qwen4_exp": FLASH_NEXT,
    "deepseek_v3": DEEPSEEK | EVERY_EXPERT | {"first_k_dense_replace": 1},
    "glm5_next": GLM,
}
CUDA = ("--device=cuda", "--deterministic", "--max-num-batched-tokens=32")


@pytest.fixture(params=["gpu", "emulator"])
def env(request):
    return emulator_env() if request.param == "emulator" else gpu_env()


def complete(client):
    settings = {"max_tokens": 14, "ignore_eos": True, "seed": 2, "logprobs": 1, "temperature": HOT}
    return client.generate(random_ids(40), **settings, n=2).bits


@pytest.mark.parametrize("flags", ["-tp=2", "--quantization=fp8 --kv-cache-dtype=fp8"])
def test_a_model_accepts_all_of_its_own_drafts(env, tmp_path, flags):
    folder = save_model(tmp_path, "qwen2", torch.bfloat16, num_hidden_layers=2, **SIZES)
    with serving(folder, *CUDA, *flags.split(), env=env) as client:
        expected = complete(client)
    with serving(folder, *CUDA, *flags.split(), speculation(model=str(folder)), env=env) as client:
        for _ in "before", "after":
            bits, counts = counted(client, lambda: complete(client))
            assert bits == expected
            assert counts.accepted == counts.drafted > 10
            client.command("Sleep", level=2)
            client.command("Wake")
            client.command("Reload")


# With three ranks, one has no column of the join. Rounding changes a few drafts, and FP8 more.
@pytest.mark.parametrize(
    ("variant", "flags", "changed"),
    [
        ("qwen3_5", "-tp=3", 1),
        ("qwen3_5", "--quantization=fp8", 2),
        ("qwen4_exp", "--ngram-table=file", 1),
        ("deepseek_v3", "-tp=1", 1),
        ("glm5_next", "-tp=1", 1),
    ],
)
def test_a_prediction_layer_drafts_as_published(env, tmp_path, variant, flags, changed):
    reference = make_predictor(tmp_path, variant, torch.float16, **PREDICTING[variant])
    with serving(reference.bare, *CUDA, flags, env=env) as client:
        expected = complete(client)
    with serving(reference.folder, *CUDA, flags, speculation(method="mtp"), env=env) as client:
        client.command("Sleep", level=2)
        client.command("Wake")
        client.command("Reload", folder=str(reference.bare))
        assert complete(client) == expected
        pairs = compare_first_drafts(client, reference, 12, longest=20)
    assert sum(accepted != right for accepted, right in pairs) <= changed
    assert max(accepted for accepted, _ in pairs) >= 2
