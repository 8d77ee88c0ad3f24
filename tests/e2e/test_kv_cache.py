"""The quantized KV cache: its errors, its size, its bits, and a checkpoint's scales for it."""

import json
import statistics
import sys

import pytest
import torch
import weights
from calibrating import calibrate, write_ids
from gguf_files import write_model
from models import Oracle, edit_json, random_ids, save_model
from server import ROOT, Server, refusal
from weights import FLAGS, cold_start, probe, read_tensors, write_folder
from wire import Client, pb

sys.path.append(str(ROOT / "tests/bench"))

TEXT = random_ids(400)
TYPES = ["fp8", "fp8_e5m2", "int8", "nvfp4"]
ATTENTION = [f"model.layers.{layer}.self_attn" for layer in range(3)]


def served_logprobs(folder, *flags):
    with Server(folder, *FLAGS, *flags) as server, Client(server) as client:
        call = client.generate(TEXT, max_tokens=1, prompt_logprobs=0)
        return [score.logprob for score in call.prompt_logprobs], server.log


def mean_error(logprobs, folder):
    exact = Oracle(folder).logprobs(TEXT[:-1])[range(len(TEXT) - 1), TEXT[1:]].tolist()
    return statistics.mean(abs(a - b) for a, b in zip(logprobs, exact, strict=True))


def plant_biases(tensors, name):
    """As in Qwen2.5: hundreds of times the signal, on pairs that turn slowly."""
    tensors[f"{name}.k_proj.bias"].view(-1, 2, 32)[:, :, -2:] = torch.tensor([300.0, -200.0])


def plant_norm_outliers(tensors, name):
    """As in Qwen3: a key's channel is a hundred times the rest, and its query's is small."""
    for pair in (5, 28):
        tensors[f"{name}.k_norm.weight"].view(2, 32)[:, pair] *= 100
        tensors[f"{name}.q_norm.weight"].view(2, 32)[:, pair] /= 100


@pytest.mark.parametrize(
    ("variant", "plant", "naive", "logged"),
    [
        ("qwen2", plant_biases, ["plain_fp8", "plain_int8"], "without their bias"),
        ("qwen3", plant_norm_outliers, ["plain_int8"], "outliers evened out"),
    ],
)
def test_planted_outliers_ruin_only_the_naive_schemes(variant, plant, naive, logged, tmp_path):
    from harness import simulated_cache

    rope = {"rope_type": "default", "rope_theta": 1e6}
    changes = {"head_dim": 64, "rope_parameters": rope, "use_sliding_window": False}
    source = save_model(tmp_path / "source", variant, **changes)
    # Products that keep the size of their input. The usual ones magnify any rounding.
    tensors = {k: v / 1.5 if v.dim() == 2 else v for k, v in read_tensors(source).items()}
    plain = write_folder(tmp_path / "plain", tensors, source)
    for name in ATTENTION:
        plant(tensors, name)
    planted = write_folder(tmp_path / "planted", tensors, source)
    for kind in ["fp8", "int8"]:
        usual = mean_error(served_logprobs(plain, f"--kv-cache-dtype={kind}")[0], plain)
        logprobs, log = served_logprobs(planted, f"--kv-cache-dtype={kind}", "-tp=2")
        assert 1e-4 < mean_error(logprobs, planted) < min(0.05, 1.2 * usual)
        assert f"the KV cache is in {kind}" in log and logged in log
    # Calibrated scales are as large as the outliers, though those never enter the cache.
    data = write_ids(tmp_path / "ids.jsonl", [TEXT[:100]])
    calibrated = calibrate(planted, data, tmp_path / "calibrated", "--kv-cache-dtype=fp8")
    assert mean_error(served_logprobs(calibrated)[0], planted) < 0.05
    for name in naive:
        rounding = getattr(simulated_cache, name)
        logprobs = simulated_cache.simulated_logprobs(Oracle(planted).model, rounding, [TEXT])
        assert mean_error(logprobs, planted) > 0.15


def test_nvfp4_is_no_worse_than_modelopts_recipe(tmp_path):
    from harness.simulated_cache import modelopt_nvfp4, simulated_logprobs

    folder = save_model(tmp_path, "qwen3", head_dim=64)
    theirs = simulated_logprobs(Oracle(folder).model, modelopt_nvfp4, [TEXT])
    ours, _ = served_logprobs(folder, "--kv-cache-dtype=nvfp4")
    assert mean_error(ours, folder) <= mean_error(theirs, folder)


@pytest.mark.parametrize("kind", TYPES)
def test_the_same_bits_under_any_flags_and_from_the_prefix_cache(small_model, kind):
    folder, flag = small_model("qwen2"), f"--kv-cache-dtype={kind}"
    alone = cold_start(folder, flag, "--threads=1")
    assert alone != cold_start(folder)
    flags = [flag, "-tp=4", "--max-num-batched-tokens=17", "--block-size=32"]
    with Server(folder, *FLAGS, *flags) as server, Client(server) as client:
        assert probe(client) == alone
        again = client.generate(weights.PROMPT, **weights.SETTINGS)
        assert (again.usage.cached_tokens, again.bits) == (64, alone)


@pytest.mark.parametrize("variant", ["llama", "qwen2", "qwen3"])
def test_a_gguf_file_gets_the_cache_of_its_folder(variant, tmp_path):
    """Llama's file has the channels of its keys in another order."""
    changes = {"head_dim": 64, "intermediate_size": 192, "use_sliding_window": False}
    source = save_model(tmp_path / "source", variant, **changes)
    path = write_model(tmp_path / "m.gguf", source, "Q8_0", decoded=tmp_path / "decoded")
    for kind in ["int8", "fp8", "nvfp4"]:
        flags = f"--kv-cache-dtype={kind}", "--dtype=float32"
        ours = served_logprobs(path, *flags)[0]
        theirs = served_logprobs(tmp_path / "decoded", *flags)[0]
        errors = [mean_error(logprobs, tmp_path / "decoded") for logprobs in (ours, theirs)]
        assert errors[0] == pytest.approx(errors[1], rel=0.15) and errors[0] > 1e-3


def test_tokens_that_fit_in_qwen_2_5_7bs_cache(tmp_path):
    """Its heads and its layers; the other sizes have no bearing on the cache."""
    sizes = {"num_attention_heads": 28, "num_key_value_heads": 4, "head_dim": 128}
    sizes |= {"num_hidden_layers": 28, "hidden_size": 32, "intermediate_size": 32, "vocab_size": 64}
    config = {"model_type": "qwen2", "dtype": "bfloat16", **sizes}
    (tmp_path / "config.json").write_text(json.dumps(config))

    def blocks(kind):
        flags = ["--load-format=dummy", "--max-model-len=64", f"--kv-cache-dtype={kind}"]
        with Server(tmp_path, *flags, f"--kv-cache-memory-bytes={56 << 20}") as server:
            return int(server.status()["total_blocks"])

    full = blocks("auto")
    assert full * 16 == 1024
    assert all(blocks(kind) >= (3 if kind == "nvfp4" else 1.75) * full for kind in TYPES)


def with_scales(tiny, folder, keys, values, spelling=("k_scale", "v_scale"), **declared):
    scales = zip(spelling, [keys, values], strict=False)
    extra = {f"{name}.{part}": torch.tensor(scale) for part, scale in scales for name in ATTENTION}
    write_folder(folder, read_tensors(tiny) | extra, tiny)
    scheme = {"kv_cache_scheme": {"num_bits": 8, "type": "float"}}
    declared = declared or {"quant_method": "compressed-tensors", **scheme}
    edit_json(folder / "config.json", quantization_config=declared)
    return folder


def test_scales_under_each_spelling(tiny, tmp_path):
    expected = cold_start(with_scales(tiny, tmp_path, 0.011, 0.011))
    assert cold_start(tiny, "--kv-cache-dtype=fp8") != expected
    assert cold_start(tmp_path, "--kv-cache-dtype=bfloat16") == cold_start(tiny) != expected
    modelopt = {"quant_method": "modelopt", "kv_cache_quant_algo": "FP8"}
    for spelling in [
        ("k_proj.k_scale", "v_proj.v_scale"),
        ("qkv_proj.k_scale", "qkv_proj.v_scale"),
        ("k_proj.output_scale", "v_proj.output_scale"),
        ("kv_scale",),
    ]:
        assert (
            cold_start(with_scales(tiny, tmp_path, [0.011], [0.011], spelling, **modelopt))
            == expected
        )


@pytest.mark.parametrize("kind", ["fp8", "nvfp4"])
def test_scales_go_with_their_heads_and_outlive_sleep(tiny, kind, tmp_path):
    flag, heads = f"--kv-cache-dtype={kind}", [[[0.011]], [[0.03]]]
    swapped = cold_start(with_scales(tiny, tmp_path, heads[::-1], heads), flag)
    expected = cold_start(with_scales(tiny, tmp_path, heads, heads), flag)
    assert expected != swapped
    with Server(tmp_path, *FLAGS, flag, "-tp=3") as server, Client(server) as client:
        assert "starts from the checkpoint's" in server.log
        for refill in [
            lambda: client.command("Reload"),
            lambda: client.command("Reload", folder=str(tiny)),  # weights alone
            lambda: weights.update(client, read_tensors(tiny)),
        ]:
            client.command("Sleep", level=2)
            client.command("Wake")
            refill()
            assert probe(client) == expected
        keys = {f"{name}.k_proj.k_scale": torch.tensor(heads[::-1]) for name in ATTENTION}
        weights.update(client, keys, piece_bytes=4)
        assert probe(client) == swapped

        bad = weights.Update(client, {f"{ATTENTION[0]}.v_scale": torch.tensor([0.5, 0])})
        call = client.finish(bad.start_piece(f"{ATTENTION[0]}.v_scale"), pb.INVALID_ARGUMENT)
        assert "v_scale: it has the scale 0" in call.message


def test_a_server_that_started_without_scales_takes_them(tiny, tmp_path):
    expected = cold_start(with_scales(tiny, tmp_path, 0.011, 0.03))
    with Server(tmp_path, *FLAGS, "--load-format=dummy") as server, Client(server) as client:
        weights.update(client, read_tensors(tmp_path))
        assert probe(client) == expected


@pytest.mark.parametrize(
    ("scale", "words"),
    [
        (0.0, "it has the scale 0,"),
        (float("nan"), "it has the scale nan"),
        ([0.1, float("inf")], "it has the scale inf"),
        ([0.1, -0.1], "it has the scale -0.1"),
        ([0.1] * 3, "has shape [3]"),
    ],
)
def test_a_bad_scale_is_refused_at_load(tiny, scale, words, tmp_path):
    log = refusal(with_scales(tiny, tmp_path, 0.01, scale))
    assert "self_attn.v_scale" in log and words in log


@pytest.mark.parametrize("variant", ["nemotron_h", "qwen3_5"])
def test_hybrids(small_model, variant):
    logprobs, _ = served_logprobs(small_model(variant), "--kv-cache-dtype=int8", "-tp=2")
    assert 1e-5 < mean_error(logprobs, small_model(variant)) < 0.05
