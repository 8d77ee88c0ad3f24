"""`rouse inspect` on models with experts and recurrent state, at the sizes of real ones."""

import re

import pytest
import torch
import transformers
from models import edit_json
from server import Server, rouse

KINDS = {"M": "mamba", "E": "moe", "*": "attention", "-": "mlp"}


def sizes(hidden, heads, kv_heads, head, vocab, **more):
    return {
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head,
        "vocab_size": vocab,
        **more,
    }


def mamba(pattern, heads, state, width):
    return {
        "layers_block_type": [KINDS[letter] for letter in pattern],
        "mamba_num_heads": heads,
        "mamba_head_dim": 64,
        "ssm_state_size": state,
        "n_groups": 8,
        "intermediate_size": width,
    }


NANO = sizes(
    *(2688, 32, 2, 128, 131072),
    **mamba("MEMEM*E" * 5 + "MEMEMEM*EMEMEMEME", 64, 128, 1856),
    n_routed_experts=128,
    num_experts_per_tok=6,
    moe_intermediate_size=1856,
    moe_shared_expert_intermediate_size=3712,
)
QWEN3 = sizes(
    *(2048, 32, 4, 128, 151936),
    num_hidden_layers=48,
    num_experts=128,
    num_experts_per_tok=8,
    moe_intermediate_size=768,
)
QWEN3_5 = sizes(
    *(2048, 16, 2, 256, 248320),
    num_hidden_layers=40,
    linear_num_key_heads=16,
    linear_num_value_heads=32,
    num_experts=256,
    num_experts_per_tok=8,
    moe_intermediate_size=512,
    shared_expert_intermediate_size=512,
)
H_56B = sizes(
    8192, 64, 8, 128, 131072, **mamba("M-M-M-M*-" + "M-M-M-M-M*-" * 9 + "M-" * 5, 256, 256, 32768)
)
MIXTRAL = sizes(4096, 32, 8, 128, 32000, num_hidden_layers=32, intermediate_size=14336)
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4"}

# The family, its sizes, its quantization, the bits of a layer's weight, and the ranks to plan for.
REAL = {
    "Mixtral-8x7B": ("mixtral", MIXTRAL, None, 16, [1, 2, 4, 8]),
    "Qwen3-30B-A3B": ("qwen3_moe", QWEN3, None, 16, [1, 8]),
    "Qwen3-30B-A3B-FP8": ("qwen3_moe", QWEN3, FP8, 8.25, [2]),
    "Nemotron-3-Nano": ("nemotron_h", NANO, None, 16, [1, 2, 4, 8]),
    "Nemotron-3-Nano-NVFP4": ("nemotron_h", NANO, NVFP4, 4.5, [1, 4]),
    "Nemotron-H-56B": ("nemotron_h", H_56B, None, 16, [1, 2, 4, 8]),
    "Qwen3.5-35B-A3B": ("qwen3_5_moe_text", QWEN3_5, None, 16, [1, 4]),
}


def inspect(*words):
    done = rouse("inspect", *words)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("name", REAL)
def test_the_weights_are_transformers_parameters(name, tmp_path):
    family, settings, declared, bits, rank_counts = REAL[name]
    config = transformers.AutoConfig.for_model(family, **settings, dtype="bfloat16")
    config.save_pretrained(tmp_path)
    if declared:
        edit_json(tmp_path / "config.json", quantization_config=declared)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    expected = 0
    for key, tensor in model.named_parameters():
        row = tensor.shape[-1]
        # NVFP4's scale for a whole tensor is stored with each of its rows.
        row_bits = row * bits + 32 * (declared == NVFP4) if "proj" in key else row * 16
        expected += tensor.numel() / row * row_bits / 8 / 2**30

    for ranks in rank_counts:
        text = inspect(tmp_path, "--device-memory=141G", f"-tp={ranks}", "--skip-tokenizer-init")
        shares = [float(size) for size in re.findall(r"([\d.]+) GiB of weights", text)]
        # Every rank has the routers and the norms, and some have the same KV heads.
        assert len(shares) == ranks
        assert sum(shares) == pytest.approx(expected, abs=0.1 * ranks)
        assert ("records of" in text) == (family in ("nemotron_h", "qwen3_5_moe_text"))


@pytest.mark.parametrize(
    "flags",
    [
        "-tp=4 --kv-cache-memory-bytes=2M --kv-cache-dtype=int8",
        "--kv-cache-memory-bytes=3M --num-state-records=15 --no-enable-prefix-caching",
    ],
)
def test_a_hybrid_s_figures_are_those_of_a_start(small_model, flags):
    words = small_model("nemotron_h"), "--device=cpu", "--threads=1", *flags.split()
    text = inspect(*words)
    with Server(*words) as server:
        log = server.log
    assert "1 with attention, 2 recurrent; 1 with an MLP, 2 with experts" in text
    assert "3 of 12 for each token, 80 wide, and a shared one" in text
    assert ("would fit, in int8" in text) == ("int8" in flags)
    assert re.search(r"(\d+) tokens would fit", text)[1] == re.search(r"holds (\d+) tokens", log)[1]
    records = r"(\d+) records of .* for (\d+) sequences"
    assert re.search(records, text).groups() == re.search(records, log).groups()
