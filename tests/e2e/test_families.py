"""The families with experts or recurrent layers, against transformers and in all their layouts."""

import json

import pytest
import torch
import transformers
import weights
from models import MIXED, Oracle, config_of, edit_json, random_ids, random_model, save_model
from server import Server, refusal
from test_oracle import check_against
from weights import FLAGS, cold_start, probe, read_tensors, write_folder
from wire import Client, pb

WITH_EXPERTS = [name for name in MIXED if name != "qwen3_5"]


def as_modules(variant, **changes):
    """The tensors as a trainer has them: experts fused, and under transformers' own names."""
    return random_model(config_of(variant, **changes)).state_dict()


@pytest.mark.parametrize("variant", MIXED)
def test_logprobs_and_the_same_bits_on_one_to_four_ranks(small_model, variant):
    folder, oracle, bits = small_model(variant), Oracle(small_model(variant)), []
    for flags in ["-tp=1", "-tp=2 -ep", "-tp=3 --max-num-batched-tokens=37", "-tp=4", "-tp=4 -ep"]:
        with Server(folder, *FLAGS, *flags.split()) as server, Client(server) as client:
            check_against(oracle, client, random_ids(150), 20)
            bits.append(probe(client))
    assert all(own == bits[0] for own in bits)


@pytest.mark.parametrize("variant", WITH_EXPERTS)
def test_either_layout_loads_and_updates_the_other(small_model, variant, tmp_path):
    apart, fused = read_tensors(small_model(variant)), as_modules(variant)
    assert any(".experts.2." in name for name in apart)
    assert any(name.endswith(".experts.down_proj") for name in fused)
    write_folder(tmp_path, fused, small_model(variant))
    expected = cold_start(small_model(variant))
    for folder, update in [(tmp_path, apart), (small_model(variant), fused)]:
        with Server(folder, *FLAGS, "-tp=2", "-ep") as server, Client(server) as client:
            assert probe(client) == expected
            client.command("Sleep", level=2)
            client.command("Wake")
            weights.update(client, update, piece_bytes=50_000)
            assert probe(client) == expected


@pytest.mark.parametrize("variant", ["qwen3_5", "qwen3_5_moe"])
def test_the_text_of_a_multimodal_checkpoint(small_model, variant, tmp_path):
    text = config_of(variant)
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = transformers.AutoConfig.for_model(
        variant,
        text_config=text.to_dict(),
        vision_config={**vision, "out_hidden_size": 96, "num_position_embeddings": 4},
        tie_word_embeddings=text.tie_word_embeddings,
    )
    whole, alone = transformers.AutoModelForImageTextToText.from_config(config), random_model(text)
    whole.model.language_model.load_state_dict(alone.model.state_dict())
    whole.lm_head.load_state_dict(alone.lm_head.state_dict())
    whole.save_pretrained(tmp_path)
    tensors = {**read_tensors(tmp_path), "mtp.fc.weight": torch.ones(2, 2)}
    assert any(name.startswith("model.visual.") for name in tensors)
    assert "model.language_model.norm.weight" in tensors
    assert cold_start(write_folder(tmp_path / "both", tensors, tmp_path)) == cold_start(
        small_model(variant)
    )


def test_nemotrons_older_config(small_model, tmp_path):
    source = small_model("nemotron_h")
    write_folder(tmp_path, read_tensors(source), source)
    config = json.loads((source / "config.json").read_text())
    del config["layers_block_type"]
    config["attention_head_dim"] = config.pop("head_dim")
    config |= {"hybrid_override_pattern": "ME*-ME", "time_step_limit": [0.0, float("inf")]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert cold_start(tmp_path) == cold_start(source)


@pytest.mark.parametrize(
    ("variant", "changes", "words"),
    [
        ("nemotron_h", {"moe_latent_size": 24}, "moe_latent_size must be a multiple of 16"),
        ("nemotron_h", {"time_step_limit": [0.01, 100]}, "time_step_limit"),
        ("nemotron_h", {"n_group": 5}, "n_group must cut the experts"),
        ("nemotron_h", {"n_groups": 4}, "6 heads do not make 4 equal groups"),
        ("nemotron_h", {"layers_block_type": ["mamba", "conv"]}, "unknown kind for layer 1"),
        ("qwen3_5", {"output_gate_type": "sigmoid"}, 'output_gate_type "sigmoid"'),
        ("qwen3_5", {"layer_types": ["linear_attention"] * 4}, "needs a layer of attention"),
        ("mixtral", {"num_experts_per_tok": 4}, "num_experts_per_tok"),
        ("mixtral", {"num_local_experts": 4}, "gate.weight has shape [3, 96]"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused_by_name(small_model, variant, changes, words):
    assert words in refusal(small_model(variant), "--hf-overrides", json.dumps(changes))


def test_experts_that_are_missing_or_misshapen_are_named(small_model, tmp_path):
    source, fused = small_model("qwen3_next"), as_modules("qwen3_next")
    tensors = read_tensors(source)
    del tensors["model.layers.3.mlp.experts.6.up_proj.weight"]
    assert "lacks 1 tensor (model.layers.3.mlp.experts.6.up_proj.weight)" in refusal(
        write_folder(tmp_path, tensors, source), "-tp=2", "-ep"
    )
    name = "model.layers.0.mlp.experts.gate_up_proj"
    fused[name] = fused[name].transpose(1, 2).contiguous()
    assert f"{name} has shape [7, 96, 160], but config.json makes it [7, 160, 96]" in refusal(
        write_folder(tmp_path, fused, source)
    )


def test_a_reload_with_another_router_is_refused(small_model, tmp_path):
    source = small_model("qwen3_moe")
    write_folder(tmp_path, read_tensors(source), source)
    edit_json(tmp_path / "config.json", norm_topk_prob=True)
    with Server(source, *FLAGS) as server, Client(server) as client:
        assert "norm_topk_prob" in client.refusal(
            pb.INVALID_ARGUMENT, "Reload", folder=str(tmp_path)
        )


@pytest.mark.parametrize("variant", ["mixtral", "nemotron_h", "qwen3_5_moe"])
def test_dummy_weights_in_sixteen_bits(variant, tmp_path):
    save_model(tmp_path, variant, torch.bfloat16)
    flags = ["--load-format=dummy", "--kv-cache-dtype=int8"]
    assert cold_start(tmp_path, *flags) == cold_start(tmp_path, *flags, "-tp=3")
