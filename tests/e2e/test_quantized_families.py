"""Experts and recurrent layers with quantized weights, from checkpoints and online."""

import json
import shutil

import pytest
import torch
import weights
from models import Oracle, random_ids, save_model
from quantized import decode_compressed, own_tensors, save_tensors
from server import Server, refusal, rouse
from test_families import as_modules
from test_oracle import check_against
from test_quantized import ONLINE
from weights import FLAGS, cold_start, probe, read_tensors, write_folder
from wire import Client

# Three ranks cut the experts within their groups and blocks.
WIDE = {"hidden_size": 128, "num_attention_heads": 4, "head_dim": 32, "intermediate_size": 256}
EXPERTS = {**WIDE, "moe_intermediate_size": 256}
CHANGES = {
    "mixtral": {**WIDE, "num_hidden_layers": 1},
    "qwen3_moe": {**EXPERTS, "num_hidden_layers": 1},
    "nemotron_h": {**EXPERTS, "moe_shared_expert_intermediate_size": 128, "mamba_head_dim": 64},
    "qwen3_5_moe": {**EXPERTS, "shared_expert_intermediate_size": 128, "linear_value_head_dim": 64},
}
MATRICES = tuple(f"{name}.weight" for name in ["_proj", "_qkv", "proj_z", ".w1", ".w2", ".w3"])


class Matrices(torch.nn.Module):
    """A checkpoint's matrices as linear layers of the same names, which tools can quantize."""

    def __init__(self, source):
        super().__init__()
        self.source, self.rest = source, read_tensors(source)
        for key in [key for key in self.rest if key.endswith(MATRICES)]:
            *path, last, _ = key.split(".")
            parent, weight = self, self.rest.pop(key)
            for step in path:
                if not hasattr(parent, step):
                    parent.add_module(step, torch.nn.Module())
                parent = getattr(parent, step)
            parent.add_module(last, torch.nn.Linear(*reversed(weight.shape), bias=False))
            getattr(parent, last).weight.data = weight

    def linears(self):
        return {k: m for k, m in self.named_modules() if isinstance(m, torch.nn.Linear)}

    def forward(self, _):
        for linear in self.linears().values():
            linear(torch.ones(linear.in_features))

    def save_pretrained(self, folder):
        save_tensors(folder, self.rest | self.state_dict())
        shutil.copy(self.source / "config.json", folder)


def compress(source, folder, schemes):
    """Gives a checkpoint of the decoded weights."""
    from harness.rounding import save_rounded

    model = Matrices(source)
    save_rounded(model, folder, schemes, [0])
    tensors = read_tensors(folder)
    decoded = {
        f"{name}.weight": decode_compressed(own_tensors(tensors, name), module.quantization_scheme)
        for name, module in model.linears().items()
        if hasattr(module, "weight_scale")
    }
    return write_folder(folder / "decoded", read_tensors(source) | decoded, source)


def check_sliced_and_dealt(folder, decoded, *flags):
    with Server(folder, *FLAGS, *flags, "-tp=3") as server, Client(server) as client:
        check_against(Oracle(decoded), client, random_ids(40), 3)
        bits = probe(client)
    with Server(folder, *FLAGS, *flags, "-tp=4", "-ep") as server, Client(server) as client:
        client.command("Sleep", level=2)
        client.command("Wake")
        client.command("Reload")
        assert probe(client) == bits
    return bits


@pytest.mark.parametrize(
    ("variant", "preset"),
    [
        ("mixtral", "W4A16_ASYM"),
        ("mixtral", "FP8"),
        ("qwen3_moe", "FP8_BLOCK"),
        ("qwen3_5_moe", "W8A8"),
        ("nemotron_h", "NVFP4"),
    ],
)
def test_checkpoints(variant, preset, tmp_path):
    from harness.rounding import scheme

    source = save_model(tmp_path / "source", variant, **CHANGES[variant])
    own = scheme(preset)
    if preset == "FP8_BLOCK":  # the library takes only whole blocks
        own.targets = ["re:.*experts.*"]
    check_sliced_and_dealt(tmp_path / "model", compress(source, tmp_path / "model", [own]))


@pytest.mark.parametrize(
    ("variant", "scheme"),
    [
        ("qwen3_moe", "mxfp4"),
        ("nemotron_h", "int8_per_channel_weight_only"),
        ("qwen3_5_moe", "fp8"),
    ],
)
def test_online_from_either_layout(variant, scheme, tmp_path):
    source = save_model(tmp_path / "source", variant, **CHANGES[variant])
    tensors, flag = read_tensors(source), f"--quantization={scheme}"
    rounded = {k: ONLINE[scheme](v) if k.endswith(MATRICES) else v for k, v in tensors.items()}
    bits = check_sliced_and_dealt(source, write_folder(tmp_path / "rounded", rounded, source), flag)

    fused = as_modules(variant, **CHANGES[variant])
    assert cold_start(write_folder(tmp_path / "fused", fused, source), flag) == bits
    with Server(source, *FLAGS, flag, "--load-format=dummy") as server, Client(server) as client:
        weights.update(client, fused, piece_bytes=100_000)
        assert probe(client) == bits


def test_the_moe_scheme_takes_the_routed_experts_alone(small_model):
    config = json.dumps({"moe": "fp8_per_channel"})
    done = rouse("inspect", small_model("qwen3_next"), "-q=online", "--quantization-config", config)
    (line,) = [line for line in done.stdout.splitlines() if "FP8" in line]
    assert all(".mlp.experts.{0-6}." in name for name in line.partition(": ")[2].split(", "))


def test_experts_of_one_layer_in_two_formats_are_refused(tmp_path):
    from harness.rounding import scheme

    some = scheme("W8A16")
    some.targets = [r"re:.*experts\.[01]\."]
    compress(save_model(tmp_path / "source", "mixtral", **CHANGES["mixtral"]), tmp_path, [some])
    assert "must share one format, but model.layers.0.block_sparse_moe.experts.2" in refusal(
        tmp_path
    )
