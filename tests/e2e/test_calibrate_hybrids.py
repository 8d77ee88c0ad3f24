"""Calibrating Nemotron-H for a 4-bit cache, on several ranks and with no further flag."""

import pytest
import torch
from calibrating import calibrate, gap, served_scores, write_ids
from weights import read_tensors


@pytest.mark.parametrize("variant", ["nemotron_h", "nemotron_h-latent"])
def test_scales_are_finite_and_the_output_sound(small_model, tmp_path, variant):
    source, data = small_model(variant), write_ids(tmp_path / "ids.jsonl")
    out = calibrate(source, data, tmp_path / "out", "--kv-cache-dtype=nvfp4", "-tp=4")
    scales = {name: t.float() for name, t in read_tensors(out).items() if name.endswith("_scale")}
    assert sum(name.endswith((".k_scale", ".v_scale")) for name in scales) == 2
    assert all(torch.isfinite(scale).all() and (scale > 0).all() for scale in scales.values())

    exact, served = served_scores(source), served_scores(out, "-tp=3")
    uncalibrated = served_scores(source, "-q=fp8", "--kv-cache-dtype=nvfp4")
    assert torch.isfinite(served).all()
    assert 0 < gap(served, exact) < 2 * gap(uncalibrated, exact)
