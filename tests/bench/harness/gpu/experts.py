"""The rows of mixtures of experts: one layer, through bench_experts, and whole models."""

import json
import subprocess
from dataclasses import dataclass

from ..load import Workload
from ..report import Figure
from ..server import program
from ..sparse_shapes import Nemotron, Qwen3Moe
from .bench import Bench, Part, Work
from .serving import Serving

FORMAT_BITS = {"16-bit": 16, "fp8-block": 8, "mxfp4": 4.25}


@dataclass(frozen=True)
class ExpertsLayer:
    """With evenly loaded experts and no shared one, as the published times have it."""

    name: str
    model: str
    rows: int
    published: float | None = None  # the best peer's microseconds on an H100, and so the target
    format: str = "16-bit"

    def seconds(self, bench: Bench, shape: Qwen3Moe, rows: int) -> dict[str, float]:
        name = "bench_experts_emulated" if bench.device == "emulator" else "bench_experts"
        sizes = [shape.hidden, shape.experts, shape.per_token, shape.mlp]
        gating = "ungated" if isinstance(shape, Nemotron) else "gated"
        words = [bench.back_end, bench.kernel_seconds, *sizes, gating, self.format, rows]
        command = [program(f"tests/bench/{name}"), *map(str, words)]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode != 0:
            said = " | ".join(done.stderr.splitlines()[-3:])
            raise RuntimeError(f"{' '.join(command)} exited with {done.returncode}: {said}")
        return dict(json.loads(done.stdout))

    def measure(self, bench: Bench) -> Figure:
        shape, rows = bench.shape(self.model), bench.size(self.rows, 20)
        assert isinstance(shape, Qwen3Moe)
        times = self.seconds(bench, shape, rows)
        if times["even"] <= 0:
            raise RuntimeError("an empty step took longer: the machine is too busy to time this")
        uses, micros = rows * shape.per_token, 1e6 * times["even"]
        expert_bytes = shape.expert_weights * FORMAT_BITS[self.format] / 8
        work = Work(min(uses, shape.experts) * expert_bytes, 2 * uses * shape.expert_weights)
        ratios = bench.ceiling_ratio(work, times["even"])
        if self.published:
            ratios["published"] = self.published / micros
        target = bench.time_target(self.published, memory_bound=self.rows <= 64)
        details = {"with random choices, us": 1e6 * times["random"]}
        return Figure(self.name, micros, "us", target, ratios, details)


LAYERS = (
    ExpertsLayer("experts, Qwen3-30B-A3B, 1 token", "qwen", 1, 44.6),
    ExpertsLayer("experts, Qwen3-30B-A3B, 64 tokens", "qwen", 64, 424.0),
    ExpertsLayer("experts, Qwen3-30B-A3B, 4096 tokens", "qwen", 4096, 780.7),
    ExpertsLayer("experts, Nemotron-3-Nano, 1 token", "nemotron", 1, 65.3),
    ExpertsLayer("experts, Nemotron-3-Nano, 64 tokens", "nemotron", 64, 857.2),
    ExpertsLayer("experts, Nemotron-3-Nano, 4096 tokens", "nemotron", 4096, 1387.5),
    ExpertsLayer("experts, Qwen3-30B-A3B, FP8, 64 tokens", "qwen", 64, format="fp8-block"),
    ExpertsLayer("experts, Qwen3-30B-A3B, FP8, 4096 tokens", "qwen", 4096, format="fp8-block"),
    ExpertsLayer("experts, Qwen3-30B-A3B, MXFP4, 1 token", "qwen", 1, format="mxfp4"),
    ExpertsLayer("experts, Qwen3-30B-A3B, MXFP4, 64 tokens", "qwen", 64, format="mxfp4"),
)

ALONE = Workload(1, 128, 128, requests=4)

# The streams are about as many as an H100 has room for, beside the weights.
MODELS = (
    Serving("Qwen3-30B-A3B, batch 1", "qwen", ALONE, target=260, memory_bound=True),
    Serving("Qwen3-30B-A3B, saturated", "qwen", Workload(256, 128, 128, requests=768)),
    Serving("Nemotron-3-Nano, batch 1", "nemotron", ALONE, target=260, memory_bound=True),
    Serving("Nemotron-3-Nano, saturated", "nemotron", Workload(128, 128, 128, requests=384)),
)

EXPERTS_PARTS = (
    Part("experts", "A layer of experts", LAYERS),
    Part("sparse", "Serving models with experts", MODELS),
)
