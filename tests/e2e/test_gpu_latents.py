"""Whole servers on CUDA with latent attention, against transformers: on a GPU, and on the emulator.

The models have no experts or choose them all, since a rounding can change a choice.
"""

import functools

import pytest
import torch
from cuda_servers import behaviour, emulator_env, gpu_env, serve
from models import Oracle, random_ids, save_model
from test_gpu_recurrent import complete
from trainer import post
from weights import perturbed, read_tensors, write_folder

HEADS = {
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "kv_lora_rank": 512,
    "q_lora_rank": 256,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
}
EVERY_EXPERT = {
    "n_routed_experts": 2,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "n_shared_experts": 1,
    "moe_intermediate_size": 64,
}
DEEPSEEK = {**HEADS, "qk_rope_head_dim": 64, "first_k_dense_replace": 2}
GLM = {
    **HEADS,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "full_attention"],
    "indexer_types": ["full", "full", "shared"],
    "mlp_layer_types": ["dense", "dense", "sparse"],
    "linear_num_heads": 2,
    "linear_head_dim": 64,
    "index_head_dim": 32,
    **EVERY_EXPERT,
}
MODELS = {
    "glm5_next": ("glm5_next", torch.float16, GLM),
    "deepseek_v3": ("deepseek_v3", torch.bfloat16, DEEPSEEK),
    "full-rank queries": ("deepseek_v3", torch.float16, {**DEEPSEEK, "q_lora_rank": None}),
}


@pytest.fixture(params=["gpu", "emulator"])
def env(request):
    return emulator_env() if request.param == "emulator" else gpu_env()


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    @functools.cache
    def make(name):
        variant, dtype, sizes = MODELS[name]
        return save_model(tmp_path_factory.mktemp(variant), variant, dtype, **sizes)

    return make


def errors_of(folder, ids, logprobs):
    rows = Oracle(folder).logprobs(ids[:-1])
    return (rows[range(len(logprobs)), ids[1:]] - torch.tensor(logprobs)).abs()


@pytest.mark.parametrize(("name", "ranks"), [("deepseek_v3", 3), ("full-rank queries", 1)])
def test_logprobs(model, env, name, ranks):
    """A prefill in two steps, then decoding in a graph."""
    with serve(model(name), env, "-tp", ranks) as server:
        errors = errors_of(model(name), *complete(server, random_ids(59), max_tokens=8))
    assert errors.max() < 0.2 and errors.mean() < 0.04


@pytest.mark.parametrize("ranks", [1, 3])
def test_glm_s_logprobs(model, env, ranks):
    """From token 27 on, keys are dropped, and a rounding can change which."""
    with serve(model("glm5_next"), env, "-tp", ranks) as server:
        errors = errors_of(model("glm5_next"), *complete(server, random_ids(59), max_tokens=8))
    assert errors[:27].max() < 0.05
    assert (errors[27:] > 0.05).sum() <= 3


@pytest.mark.parametrize(
    ("name", "flags"),
    [("glm5_next", ()), ("deepseek_v3", ()), ("deepseek_v3", ("--quantization=fp8_per_block",))],
)
def test_deterministic_and_folded_anew(model, env, name, flags, tmp_path):
    folder = model(name)
    write_folder(tmp_path, perturbed(read_tensors(folder), 1), folder)
    with serve(folder, env, "--deterministic", *flags) as server:
        ids, logprobs = complete(server, random_ids(30), max_tokens=5)
        assert complete(server, ids, max_tokens=1, cache_salt="new")[1][:-1] == logprobs
        before = behaviour(server)
        post(server, "/sleep?level=1")
        post(server, "/wake_up")
        assert behaviour(server) == before
        reload = {"method": "reload_weights", "kwargs": {"weights_path": str(tmp_path)}}
        post(server, "/collective_rpc", reload)
        after = behaviour(server)
    with serve(tmp_path, env, "--deterministic", *flags) as server:
        assert behaviour(server) == after != before
