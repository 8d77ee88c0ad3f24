"""Latent attention: its variants, its cache and its folded matrices; and the rest of glm5_next."""

import json
import re

import pytest
import torch
import transformers
import weights
from models import Oracle, edit_json, model_class, random_ids, save_model
from server import Server, refusal
from test_inspect_families import FP8, inspect
from test_oracle import check_against
from test_quantized import ONLINE
from test_quantized_families import check_sliced_and_dealt
from weights import FLAGS, cold_start, perturbed, probe, read_tensors, write_folder
from wire import Client, pb


@pytest.fixture(scope="module")
def folder(small_model):
    return small_model("deepseek_v3")


def test_without_low_rank_queries_or_adjacent_pairs(tmp_path):
    plain = {"rope_type": "default", "rope_theta": 5e4}
    changes = {"q_lora_rank": None, "rope_interleave": False, "rope_parameters": plain}
    heads = {"num_attention_heads": 20, "num_key_value_heads": 20, "v_head_dim": 16}
    save_model(tmp_path, "deepseek_v3", **changes, **heads, qk_nope_head_dim=48)
    with Server(tmp_path, *FLAGS, "--threads=1") as server, Client(server) as client:
        check_against(Oracle(tmp_path), client, random_ids(100), 10)


def test_the_same_bits_over_several_splits_of_keys(folder):
    prompt, bits = random_ids(600), []
    for flags in "--threads=1 --max-num-batched-tokens=512", "--threads=2 --block-size=64":
        with Server(folder, *FLAGS, *flags.split()) as server, Client(server) as client:
            first, again = (client.generate(prompt, **weights.SETTINGS) for _ in range(2))
            assert again.usage.cached_tokens >= 576
            bits += [first.bits, again.bits]
            check_against(Oracle(folder), client, prompt, 4)
    assert all(own == bits[0] for own in bits)


def test_the_cache_holds_only_latents(folder):
    with Server(folder, *FLAGS, "--num-gpu-blocks-override=64") as server, Client(server) as client:
        assert client.status().ranks[0].cache_bytes == 64 * 16 * 3 * (48 + 16) * 4


@pytest.mark.parametrize(("dtype", "tolerance"), [("bfloat16", 0.1), ("float16", 0.02)])
def test_sixteen_bits(dtype, tolerance, tmp_path):
    save_model(tmp_path, "deepseek_v3", getattr(torch, dtype), first_k_dense_replace=3)
    with Server(tmp_path, *FLAGS) as server, Client(server) as client:
        check_against(Oracle(tmp_path), client, random_ids(60), 4, tolerance)


def test_folded_matrices_follow_an_update_and_outlast_a_sleep(folder, tmp_path):
    tensors = read_tensors(folder)
    changed = perturbed({k: v for k, v in tensors.items() if "1.self_attn.kv_b_proj" in k}, 1)
    expected = cold_start(write_folder(tmp_path, tensors | changed, folder))
    with Server(folder, *FLAGS, "-tp=2") as server, Client(server) as client:
        before = probe(client)
        weights.update(client, changed)
        assert probe(client) == expected != before
        client.command("Sleep", level=1)
        client.command("Wake")
        assert probe(client) == expected
        client.command("Reload", folder=str(folder))
        assert probe(client) == before


def in_blocks(weight):
    """DeepSeek's FP8: the codes, the scales of blocks that may be ragged, and what they mean."""
    rows, cols = weight.shape
    padded = torch.nn.functional.pad(weight, (0, -cols % 128, 0, -rows % 128))
    scales = padded.unflatten(1, (-1, 128)).unflatten(0, (-1, 128)).abs().amax((1, 3)) / 448
    spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:rows, :cols]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return codes, scales, codes.float() * spread


KEPT = r"visual|indexer|\.[fg]_[ab]_proj|\.b_proj"  # in floats


def save_as_released(folder, source):
    """FP8 in blocks, with a prediction layer. Gives a checkpoint of the decoded weights."""
    tensors, decoded = read_tensors(source), read_tensors(source)
    for name in [name for name in tensors if "_proj" in name and not re.search(KEPT, name)]:
        tensors[name], tensors[name + "_scale_inv"], decoded[name] = in_blocks(tensors[name])
    last = transformers.AutoConfig.from_pretrained(source).get_text_config().num_hidden_layers - 1
    extra = f".layers.{last + 1}."
    tensors |= {k.replace(f".layers.{last}.", extra): v for k, v in tensors.items()}
    for name in "enorm", "eh_proj", "embed_tokens", "shared_head.head":
        tensors[f"model{extra}{name}.weight"] = torch.ones(2, 2)
    write_folder(folder, tensors, source)
    blocks = {"activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": [128, 128]}
    edit_json(folder / "config.json", quantization_config={"quant_method": "fp8", **blocks})
    return write_folder(folder / "decoded", decoded, source)


# Ranks cut kv_b_proj within its blocks, and kv_a_proj_with_mqa ends within one.
WIDE = {"hidden_size": 256, "kv_lora_rank": 256, "q_lora_rank": 128, "num_hidden_layers": 2}


def test_the_released_format(tmp_path):
    source = save_model(tmp_path / "source", "deepseek_v3", **WIDE, v_head_dim=64)
    check_sliced_and_dealt(tmp_path / "model", save_as_released(tmp_path / "model", source))
    lacking = '--hf-overrides={"num_nextn_predict_layers": 0}'
    assert "model.layers.2." in refusal(tmp_path / "model", lacking)


def test_quantized_online(tmp_path):
    sizes = {"v_head_dim": 64, "intermediate_size": 256, "first_k_dense_replace": 2}
    source = save_model(tmp_path / "source", "deepseek_v3", **WIDE, **sizes)
    tensors = {
        k: ONLINE["mxfp4"](v) if "_proj" in k else v for k, v in read_tensors(source).items()
    }
    rounded = write_folder(tmp_path / "rounded", tensors, source)
    check_sliced_and_dealt(source, rounded, "--quantization=mxfp4")


@pytest.mark.parametrize(("family", "heads"), [("deepseek_v3", 128), ("glm5_next", 64)])
def test_inspect_plans_the_real_model(family, heads, tmp_path):
    """transformers' defaults are the real sizes."""
    config = transformers.AutoConfig.for_model(family, dtype="bfloat16")
    config.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", quantization_config=FP8)
    with torch.device("meta"):
        model = model_class(config).from_config(config)
    expected = 0
    for name, tensor in model.named_parameters():
        copies = 8 if re.search(r"_a_proj|mlp\.gate\.|indexer|_hc\.", name) else 1
        bits = 8.25 if "proj" in name and not re.search(KEPT, name) else 16
        expected += tensor.numel() * copies * bits / 8 / 2**30 * ("visual" not in name)
    text = inspect(tmp_path, "--device-memory=141G", "-tp=8", "--skip-tokenizer-init")
    assert f"{heads} heads and a latent of 512" in text
    shares = [float(size) for size in re.findall(r"([\d.]+) GiB of weights", text)]
    assert sum(shares) == pytest.approx(expected, abs=0.8)


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--kv-cache-dtype=fp8", "latent attention has no quantized KV cache"),
        ('--hf-overrides={"attention_bias": true}', "attention_bias is not supported"),
        ('--hf-overrides={"kv_lora_rank": 40}', "kv_lora_rank is 40, but must be a multiple of 16"),
        ('--hf-overrides={"scoring_func": "softmax"}', 'scoring_func "softmax"'),
        ('--hf-overrides={"topk_method": "greedy"}', 'topk_method "greedy"'),
        ('--hf-overrides={"moe_layer_freq": 2}', "moe_layer_freq must be 1"),
    ],
)
def test_refusals(folder, flag, words):
    assert words in refusal(folder, flag)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"indexer_types": ["full", "shared"] * 2}, "layer 1 shares an index, but no layer before"),
        ({"mlp_layer_types": ["dense"]}, "mlp_layer_types[1] must be dense or sparse"),
        ({"qk_rope_head_dim": 16}, "qk_rope_head_dim"),
        ({"linear_head_dim": 24}, "linear_head_dim is 24"),
    ],
)
def test_glm_s_refusals(small_model, changes, words):
    assert words in refusal(small_model("glm5_next"), "--hf-overrides", json.dumps(changes))


def test_glm_as_released(small_model, tmp_path):
    """Its names, a prediction layer, and its older fields at the top of the config."""
    source = small_model("glm5_next")
    tensors, layer = read_tensors(source), "model.language_model.layers.0."
    for name in "self_attn.k_conv1d.weight", "self_attn.f_a_proj.weight", "hc_attn_fn":
        assert layer + name in tensors
    assert any(name.startswith("model.visual.") for name in tensors)
    tensors["model.language_model.layers.4.shared_head.norm.weight"] = torch.ones(2)
    write_folder(tmp_path, tensors, source)
    text = json.loads((source / "config.json").read_text())["text_config"]
    flat = {k: v for k, v in text.items() if not k.startswith(("linear_", "indexer_types"))}
    flat |= {"model_type": "glm5_next", "index_topk_pattern": "FFSF"}
    flat["linear_attn_config"] = {"num_heads": 3, "head_dim": 32, "gate_lower_bound": None}
    flat["layer_types"] = [kind.replace("deepseek_sparse", "full") for kind in flat["layer_types"]]
    (tmp_path / "config.json").write_text(json.dumps(flat))
    assert cold_start(tmp_path) == cold_start(source)
    assert cold_start(source, '--hf-overrides={"index_topk": 512}') != cold_start(source)


def test_glm_in_fp8_and_with_an_unbounded_decay(tmp_path):
    sizes = {"hidden_size": 128, "v_head_dim": 64, "linear_lower_bound": None}
    source = save_model(tmp_path / "source", "glm5_next", **sizes)
    check_sliced_and_dealt(tmp_path / "model", save_as_released(tmp_path / "model", source))


def test_a_reload_that_pairs_channels_otherwise_is_refused(folder, tmp_path):
    write_folder(tmp_path, read_tensors(folder), folder)
    edit_json(tmp_path / "config.json", rope_interleave=False)
    with Server(folder, *FLAGS) as server, Client(server) as client:
        message = client.refusal(pb.INVALID_ARGUMENT, "Reload", folder=str(tmp_path))
        assert "rope_interleave" in message
