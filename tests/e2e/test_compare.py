"""`rouse compare` against torch's own figures, and --fake-quant against compressed-tensors'
rounding."""

import json
import os
import signal
import subprocess
import time
from subprocess import PIPE

import pytest
import torch
from calibrating import (
    FLAGS,
    SAMPLES,
    compare,
    gap,
    oracle_scores,
    run,
    served_scores,
    tapped,
    write_ids,
)
from models import VOCAB, Oracle, random_ids, save_model
from server import PATIENCE, ROUSE, refusal
from weights import cold_start, perturbed, read_tensors, write_folder


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_ids(tmp_path_factory.mktemp("data") / "ids.jsonl")


def all_logprobs(folder):
    oracle = Oracle(folder)
    return torch.cat([oracle.logprobs(ids)[:-1] for ids in SAMPLES]).double()


def test_the_figures(tiny, data, tmp_path):
    other = write_folder(tmp_path / "other", perturbed(read_tensors(tiny), 1), tiny)
    p, q = all_logprobs(tiny), all_logprobs(other)
    targets = torch.tensor([id for ids in SAMPLES for id in ids[1:]])
    losses = [torch.nn.functional.nll_loss(x, targets, reduction="none") for x in (p, q)]
    kl = torch.nn.functional.kl_div(q, p, log_target=True, reduction="none").sum(-1)
    rise = losses[1] - losses[0]
    expected = {
        "samples": len(SAMPLES),
        "tokens": len(targets),
        "reference_perplexity": losses[0].mean().exp(),
        "perplexity": losses[1].mean().exp(),
        "perplexity_change": rise.mean().exp() - 1,
        "perplexity_change_error": rise.mean().exp() * rise.std() / len(rise) ** 0.5,
        "kl_mean": kl.mean(),
        "kl_p99": kl.quantile(0.99, interpolation="higher"),
        "kl_max": kl.max(),
        "kl_top_tokens": VOCAB,
        "kl_is_exact": True,
        "kl_coverage": 1,
        "top_token_agreement": (p.argmax(-1) == q.argmax(-1)).double().mean(),
    }
    report = compare(other, data, "--against", tiny, "-tp=2")
    assert report == pytest.approx({k: float(v) for k, v in expected.items()}, rel=1e-3)

    # With shorter lists, the tokens that either lacks are one outcome.
    listed = (p >= p.topk(40).values[:, -1:]) & (q >= q.topk(40).values[:, -1:])
    rests = [(x.exp() * ~listed).sum(-1) for x in (p, q)]
    bound = (p.exp() * (p - q) * listed).sum(-1) + rests[0] * (rests[0] / rests[1]).log()
    report = compare(other, data, "--against", tiny, "--max-logprobs=40")
    assert report["kl_mean"] == pytest.approx(bound.mean().item(), rel=1e-3)
    assert bound.mean() < kl.mean()
    assert report["kl_coverage"] == pytest.approx(1 - rests[0].mean().item(), rel=1e-3)
    assert report["kl_is_exact"] is False
    table = run("compare", other, data, "--against", tiny, "--max-logprobs=40").stdout
    assert f"mean {bound.mean():.3g}," in table and "a lower bound" in table


def test_each_flag_reaches_one_side_alone(small_model, data):
    model = small_model("qwen3_next")
    same = compare(model, data, "--against", model)
    assert (same["kl_max"], same["perplexity_change"], same["top_token_agreement"]) == (0, 0, 1)
    flags = ["--kv-cache-dtype=int8", "--kv-cache-dtype=nvfp4", "-q=fp8", "--fake-quant=nvfp4"]
    reports = [compare(model, data, flag) for flag in flags]
    assert {report["reference_perplexity"] for report in reports} == {same["perplexity"]}
    int8, nvfp4, fp8, all_nvfp4 = (report["kl_mean"] for report in reports)
    assert 0 < int8 < nvfp4 < all_nvfp4 and int8 < fp8 < all_nvfp4


def test_a_restarted_rank_changes_no_figure(tiny, tmp_path):
    data = write_ids(tmp_path / "ids.jsonl", [random_ids(150, seed) for seed in range(200)])
    flags = ["--kv-cache-dtype=fp8", "--num-samples=200", "--max-logprobs=5", "--threads=1"]
    words = [ROUSE, "compare", tiny, "--data", data, "--json", *FLAGS, *flags]
    with subprocess.Popen(words, stdout=PIPE, stderr=PIPE, text=True) as process:
        assert any("200 samples" in line for line in process.stderr)
        with open(f"/proc/{process.pid}/task/{process.pid}/children") as children:
            rank = int(children.read())
        time.sleep(0.05)  # so that some have been scored
        os.kill(rank, signal.SIGKILL)
        try:
            report, log = process.communicate(timeout=PATIENCE)
        finally:
            process.kill()
    assert "restarting the ranks" in log and json.loads(report) == compare(tiny, data, *flags)


def test_what_cannot_be_compared(tiny, data, tmp_path):
    def refused(model, data, *flags):
        done = run("compare", model, data, *flags)
        assert done.returncode == 1 and done.stdout == ""
        return done.stderr

    wider = save_model(tmp_path / "wider", "llama", vocab_size=400)
    assert "MODEL has 400 token ids, but --against has" in refused(wider, data, "--against", tiny)
    lone = write_ids(tmp_path / "lone.jsonl", [[5], [6]])
    assert "no sample has a second token" in refused(tiny, lone, "-q=fp8")
    long = write_ids(tmp_path / "long.jsonl", [[5, 6], random_ids(400)])
    assert "line 2: the prompt (400 tokens)" in refused(tiny, long, "-q=fp8")
    tensors = read_tensors(tiny)
    tensors["model.norm.weight"][0] = float("nan")
    broken = write_folder(tmp_path / "broken", tensors, tiny)
    cause = "the quantized model: line 1: the logits are not finite"
    assert cause in refused(broken, data, "--against", tiny)


def rounded(x, format):
    """Each row along the last axis, with a scale of its own."""
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.lifecycle import fake_quantize
    from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp, generate_gparam

    args = preset_name_to_scheme({"fp8": "FP8_DYNAMIC", "nvfp4": "NVFP4"}[format], [])
    args, rows = args.input_activations, x.reshape(1, -1, x.shape[-1])
    whole = None
    if format == "nvfp4":  # the library has one global scale, so the rows are made equally large
        sizes = rows.abs().amax(-1, keepdim=True)
        rows, whole = rows / sizes, generate_gparam(torch.tensor(-1.0), torch.tensor(1.0))
    scale, zero = compute_dynamic_scales_and_zp(rows, args, None, whole)
    rows = fake_quantize(rows, scale, zero, args, global_scale=whole)
    return (rows if whole is None else rows * sizes).reshape(x.shape)


@pytest.mark.parametrize(
    ("variant", "inputs", "cache"), [("qwen2", "fp8", "nvfp4"), ("qwen3_5", "nvfp4", "fp8")]
)
def test_fake_quantization(tmp_path, variant, inputs, cache):
    folder = save_model(tmp_path, variant, intermediate_size=192)
    oracle = Oracle(folder)
    with tapped(oracle.model, lambda _, x: rounded(x, inputs), lambda *x: rounded(x[2], cache)):
        expected = oracle_scores(oracle)
    flag = f"--fake-quant=activations={inputs},kv={cache}"
    assert gap(served_scores(folder, flag), expected) < gap(oracle_scores(oracle), expected) / 100
    assert cold_start(folder, flag) == cold_start(folder, flag, "-tp=4")


def test_a_layer_that_is_ignored_keeps_its_inputs(small_model):
    """Rank 3 has no share of the recurrent layers, and must still know which to round."""
    folder = small_model("qwen3_5")
    ignore = ("--fake-quant=fp8", "--quantization-config.ignore+")
    assert cold_start(folder, *ignore, "*.linear_attn.*") == cold_start(
        folder, *ignore, "*.linear_attn.*", "-tp=4"
    )
    flags = (*ignore, "re:(?!model.layers.3.mlp.up_proj)")  # all but one
    exact, rounded = served_scores(folder), served_scores(folder, *flags)
    assert 0 < gap(rounded, exact) < gap(served_scores(folder, ignore[0]), exact) / 5


def test_ranks_may_not_cut_a_block(small_model):
    log = refusal(small_model("llama-biased"), "--fake-quant=activations=nvfp4", "-tp=2")
    assert "o_proj at 30, within a block of NVFP4" in log
