"""The benchmarks' own arithmetic and plumbing, at tiny sizes. Nothing here depends on a speed."""

import dataclasses
import json
import os
import subprocess
import sys
import time

import pytest
from pytest import approx
from server import BUILD, PATIENCE, ROOT

sys.path.append(str(ROOT / "tests/bench"))
from harness import load  # noqa: E402
from harness.checkpoint import write_dummy  # noqa: E402
from harness.gpu.rows import PARTS  # noqa: E402
from harness.server import Server  # noqa: E402
from harness.shapes import SHAPES  # noqa: E402


def bench(folder, *flags, device="cpu", status=0, env=None):
    """The figures of tests/bench/gpu, by name."""
    command = [sys.executable, ROOT / "tests/bench/gpu", "--small", f"--device={device}", *flags]
    done = subprocess.run(
        [*command, f"--json={folder}/figures"],
        capture_output=True,
        text=True,
        timeout=PATIENCE,
        env={**os.environ, **(env or {})},
    )
    assert done.returncode == status, done.stdout + done.stderr
    figures = json.loads((folder / "figures").read_text())["figures"]
    assert all(figure["name"] in done.stdout for figure in figures)
    return {figure["name"]: figure for figure in figures}


def test_shapes_have_the_real_checkpoints_parameters():
    counts = [SHAPES[key].parameters for key in ("135m", "1b", "8b")]
    assert counts == [134_515_008, 1_235_814_400, 8_030_261_248]
    norms, embedding = 65 * 4096, 128256 * 4096
    assert SHAPES["8b"].step_bytes == 2 * (counts[2] - norms - embedding)
    caches = [dataclasses.replace(SHAPES["8b"], cache=name) for name in ("auto", "fp8", "nvfp4")]
    assert [shape.key_bytes for shape in caches] == [16 * 256, 16 * 130, 16 * 74]


def test_rates():
    replies = [load.Reply(10, [11, 12, 13, 14, 15]), load.Reply(10.5, [12, 13, 14, 15, 18])]
    result = load.Result(load.Workload(2, 100, 5), replies)
    assert (result.output_rate, result.prefill_rate, result.decode_rate) == (10 / 8, 100, 2)
    assert result.first_token_seconds == 1.25


def test_every_row_is_measured_and_compared(tmp_path):
    figures = bench(tmp_path, "--card=NVIDIA H200")
    assert list(figures) == [row.name for part in PARTS for row in part.rows]
    value = {name: figure["value"] for name, figure in figures.items()}

    one, decoding = figures["8B, batch 1"], figures["decode attention, 64 x 2048"]
    assert one["target"]["limit"] == approx(252) and one["met"] == (one["value"] >= 252)
    assert decoding["target"] == {"limit": approx(186.7 / 1.4), "at_most": True}
    assert figures["8B, 128/128, saturated"]["target"]["limit"] == 17000
    assert figures["prefill attention, 1 x 8192"]["target"]["limit"] == approx(1003.42)
    coded = figures["decode attention, 64 x 2048, FP8 cache"]
    assert coded["target"]["limit"] == approx(98 / 1.4) and "PyTorch" not in coded["ratios"]

    plain = value["transformers: 8B, batch 1"]
    assert one["ratios"]["transformers"] == approx(one["value"] / plain)
    peer = value["PyTorch: decode attention, 64 x 2048"]
    assert decoding["ratios"]["PyTorch"] == approx(peer / decoding["value"])
    # 3 sequences of 41 keys and values, in 1 head of 64 that 2 query heads read.
    reading = 3 * 41 * 2 * 64 * 2 / value["read bandwidth"] / 1e3
    multiplying = 3 * 41 * 2 * 64 * 2 * 2 / value["product, 8192 cubed"] / 1e6
    bound = "read ceiling" if reading > multiplying else "product ceiling"
    assert decoding["ratios"][bound] == approx(max(reading, multiplying) / decoding["value"])

    cost = figures["8B, batch 1, --deterministic"]
    assert cost["value"] == approx(100 - 100 * cost["details"]["with it, tok/s"] / one["value"])
    assert sum(figures["8B step: decode 1"]["details"].values()) == approx(100)
    assert 0 < value["8B, batch 16: idle"] < 100


def test_the_cuda_side_on_the_emulator(tmp_path):
    if not (BUILD / "tests/bench/bench_ops_emulated").exists():
        pytest.skip("the emulator is built only with the CUDA Toolkit, on x86-64")
    rows = "--match=^(8B step: decode 1|1B, batch 1: idle|decode .* FP8 cache|decode sparse .*96)$"
    rows += "|^(gated streams, 1 row|decode (index|selected attention), 1 x 32768)$"
    figures = bench(tmp_path, rows, device="emulator")
    assert figures["decode index, 1 x 32768"]["value"] > 0
    assert figures["decode attention, 64 x 2048, FP8 cache"]["value"] > 0
    assert figures["decode sparse latent attention, 64 x 4096"]["value"] > 0
    assert figures["8B step: decode 1"]["value"] > 0
    assert 0 <= figures["1B, batch 1: idle"]["value"] < 100


def test_a_failure_or_a_hang_loses_no_other_part(tmp_path):
    rows = "--match=^(8B, batch 1|8B step: decode 1)$"
    failed, step = bench(tmp_path, rows, "--dtype=int3", status=1).values()
    assert failed["value"] is None and "--dtype" in failed["note"] and step["value"] > 0

    rows = "--match=^(8B, batch 1|8B, 2048/128)$"
    hung, unrun = bench(tmp_path, rows, "--launcher=none", "--patience=0.3", status=1).values()
    assert (hung["note"], unrun["note"]) == ("not done in 0.3 s", "not run, after 8B, batch 1")


def test_another_server_is_driven_by_its_url(tmp_path):
    model = write_dummy(tmp_path / "model", SHAPES["tiny"])
    launched = time.perf_counter()
    key = {"VLLM_API_KEY": "key"}
    with Server(model, "--load-format=dummy", "--device=cpu", env=key) as server:
        url = f"--url={server.endpoint.url}/v1"
        figures = bench(tmp_path, url, "--api-key=key")
        assert list(figures) == ["8B, batch 1", "8B, 128/128, saturated", "8B, 2048/128"]
        metrics, seconds = server.metrics(), time.perf_counter() - launched
        # The rows have 4, 5 and 5 requests of 8 tokens, after one of 3 tokens on each stream.
        assert metrics["generation_tokens_total"] == (4 + 5 + 5) * 8 + (1 + 3 + 3) * 3
        assert metrics["prefix_cache_hits_total"] == 0
        busy, idle = metrics["device_busy_seconds_total"], metrics["device_idle_seconds_total"]
        assert min(busy, idle, metrics["step_turnaround_seconds_total"]) > 0
        assert busy + idle < seconds

        (refused,) = bench(tmp_path, url, "--model=bench", "--match=2048", status=1).values()
        assert "HTTP 401" in refused["note"]
