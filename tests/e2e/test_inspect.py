"""`rouse inspect` says what a start would do."""

import json
import re
import shutil

import pytest
from models import edit_json
from server import Server, rouse

LLAMA_8B = {
    "num_hidden_layers": 32,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 128256,
    "dtype": "bfloat16",
    "attention_bias": False,
    "mlp_bias": False,
}
LINEAR_WEIGHTS = 32 * 4096 * (2 * 40 * 128 + 3 * 14336)
TABLE_BYTES = 2 * 2 * 128256 * 4096


def inspect(*words, status=0):
    done = rouse("inspect", *words)
    assert done.returncode == status, done.stderr
    return done.stdout if status == 0 else done.stderr


def test_its_figures_are_those_of_a_start(tiny):
    flags = "-tp=2", "--device=cpu", "--kv-cache-memory-bytes=3M", "-q", "fp8"
    flags += "--quantization-config.ignore+", "*.1.self_attn.*_proj"
    text = inspect(tiny, *flags)
    with Server(tiny, *flags) as server:
        log = server.log
    assert text.startswith("family    llama: 3 layers of width 96")
    assert "FP8 per tensor: model.layers.{0,2}.self_attn.q_proj" in text
    assert "float32, as its width does not fit: model.layers.{0-2}.mlp.down_proj" in text
    sizes = re.findall(r"([\d.]+ .iB) of weights", text)
    assert len(sizes) == 2 and sizes == re.findall(r"([\d.]+ .iB) of float32 weights", log)
    assert re.search(r"(\d+) tokens would fit", text)[1] == re.search(r"holds (\d+) tokens", log)[1]


def test_targets_give_each_layer_its_first_match(tiny):
    targets = {"*.0.*.q_proj": "mxfp4", "re:.*[qk]_proj": "fp8", "lm_head": "fp8_per_channel"}
    text = inspect(tiny, "-q=online", "--quantization-config", json.dumps({"targets": targets}))
    assert "MXFP4: model.layers.0.self_attn.q_proj\n" in text
    assert (
        "tensor: model.layers.{0-2}.self_attn.k_proj, model.layers.{1-2}.self_attn.q_proj\n" in text
    )
    assert "FP8 per channel: lm_head\n" in text


def test_a_fused_layer_s_name_stands_for_its_parts(tiny):
    ignore = ["model.layers.0.self_attn.qkv_proj", "re:.*1.mlp.gate_up_proj", "*.2.*v_proj"]
    text = inspect(tiny, "-q=fp8", "--quantization-config", json.dumps({"ignore": ignore}))
    assert re.search("ignored: (.*)", text)[1].replace("model.layers.", "") == (
        "0.self_attn.q_proj, 0.self_attn.k_proj, {0,2}.self_attn.v_proj, "
        "1.mlp.gate_proj, 1.mlp.up_proj"
    )


def test_experts_have_a_scheme_of_their_own_and_routers_none(small_model):
    config = {"moe": "int8_per_channel_static", "ignore": ["*.2.mlp.experts"]}
    text = inspect(small_model("qwen3_moe"), "-q=fp8", "--quantization-config", json.dumps(config))
    formats = dict(re.findall(r" {3}(\w.*?): (model.*)", text.replace("model.layers.", "model.")))
    assert "model.0.mlp.experts.{0-6}.up_proj" in formats["INT8 per channel"]
    assert "model.2.mlp.experts.{0-6}.down_proj" in formats["float32, ignored"]
    assert "model.{0,2}.mlp.gate," in formats["float32"]
    assert "experts" not in formats["FP8 per tensor"]


W4 = {"targets": ["Linear"], "weights": {"num_bits": 4, "type": "int", "group_size": 128}}


@pytest.mark.parametrize(
    "declared, name, bits",
    [
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "FP8 in blocks 128 wide", 8.25),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "NVFP4", 4.5),
        ({"quant_method": "awq", "bits": 4, "group_size": 64}, "INT4 in groups of 64", 4.375),
        (
            {
                "quant_method": "compressed-tensors",
                "config_groups": {"a": W4},
                "ignore": ["lm_head"],
            },
            "INT4 in groups of 128",
            4.125,
        ),
    ],
)
def test_a_config_alone_is_planned_for_an_imagined_gpu(tiny, tmp_path, declared, name, bits):
    shutil.copy(tiny / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", **LLAMA_8B, quantization_config=declared)
    text = inspect(tmp_path, "--device-memory=80G")
    assert f"{name}: model.layers.{{0-31}}" in text and "from config.json alone" in text
    weights = float(re.search(r"([\d.]+) GiB of weights", text)[1])
    assert weights == pytest.approx((LINEAR_WEIGHTS * bits / 8 + TABLE_BYTES) / 2**30, abs=0.06)
    cache = int(re.search(r"(\d+) tokens would fit", text)[1]) * 128 / 2**20
    assert 68 < weights + cache < 72
    assert "too large" in inspect(tmp_path, "--device-memory=4G", status=1)


def test_it_names_what_would_stop_a_start(tiny, tmp_path):
    assert "nvfp4_per_token" in inspect(tiny, "-q", "nvfp4_per_token", status=1)
    for config, cause in [
        ({"linear": {"activation": "int4"}}, "the activation int4 is not supported"),
        ({"ignore": "lm_head"}, "ignore must be a list"),
    ]:
        assert cause in inspect(tiny, "--quantization-config", json.dumps(config), status=1)
    assert "query heads" in inspect(tiny, "-tp=64", status=1)
    assert "has shape" in inspect(tiny, '--hf-overrides={"intermediate_size": 64}', status=1)
    folder = shutil.copytree(tiny, tmp_path / "model")
    shard = sorted(folder.glob("*.safetensors"))[-1]
    shard.unlink()
    assert shard.name in inspect(folder, status=1)
