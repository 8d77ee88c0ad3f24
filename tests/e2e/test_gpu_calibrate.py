"""Calibration and --fake-quant on CUDA, against the CPU: on a GPU, and on the emulator."""

import json
import shutil

import pytest
import torch
from cuda_servers import behaviour, emulator_env, gpu_env, serve
from models import random_ids, save_model
from safetensors.torch import load_file, save_file
from server import rouse
from trainer import post


@pytest.fixture(params=["gpu", "emulator"])
def env(request, monkeypatch):
    variables = emulator_env() if request.param == "emulator" else gpu_env()
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    return variables


def test_calibrating_and_rounding(env, tmp_path):
    sizes = {"head_dim": 64, "intermediate_size": 256, "num_hidden_layers": 2}
    source = save_model(tmp_path / "source", "qwen2", torch.float16, **sizes)
    data = tmp_path / "data.jsonl"
    data.write_text(f'{{"input_ids": {random_ids(59)}}}\n{{"input_ids": [7]}}\n')

    def run(*words):
        sizes = ["--max-num-batched-tokens=48", "--kv-cache-memory-bytes=8M"]
        done = rouse(*words, "--data", data, *sizes)
        assert done.returncode == 0, done.stderr
        return done.stdout

    for device in ("cpu", "cuda"):
        out = tmp_path / device
        run("calibrate", source, "--out", out, "--device", device, "--kv-scales=head", "-tp=2")
    expected, actual = (load_file(tmp_path / d / "model.safetensors") for d in ("cpu", "cuda"))
    scales = [name for name in expected if name.endswith("_scale")]
    assert len(scales) == 2 * 16 and actual.keys() == expected.keys()
    assert all(torch.allclose(actual[name], expected[name], rtol=0.01) for name in scales)

    # The inputs of FP8 matrices, with static scales; then all of a 16-bit model, without.
    for model, scheme in ((out, "activations=nvfp4,kv=fp8"), (source, "fp8,kv=nvfp4")):
        flags = ["compare", model, "--against", source, "--fake-quant", scheme, "--json"]
        on_cpu, on_cuda = (json.loads(run(*flags, "--device", d)) for d in ("cpu", "cuda"))
        assert on_cuda["kl_mean"] == pytest.approx(on_cpu["kl_mean"], rel=0.25)

    # CUDA's FP8 products read the input scales, which a reload of weights alone must leave.
    bare = shutil.copytree(out, tmp_path / "bare")
    save_file({name: actual[name] for name in actual.keys() - scales}, bare / "model.safetensors")
    with serve(out, env) as server:
        before = behaviour(server)
        post(server, "/sleep?level=2")
        post(server, "/wake_up")
        server.cli("reload", bare)
        assert behaviour(server) == before

    # Decoding replays graphs, whose taps must outlive a sleep.
    with serve(source, env, "--fake-quant=nvfp4,kv=fp8", "-tp=2") as server:
        before = behaviour(server)
        server.cli("sleep")
        server.cli("wake")
        assert behaviour(server) == before
