"""Rows that time latent attention with no server around it, through bench_latents."""

import subprocess
from dataclasses import dataclass

from ..report import Figure
from ..server import program
from ..shapes import VALUE_BYTES
from .bench import Bench, Work
from .kernels import copies_to_rotate

LATENT, POOL = 512, 4


@dataclass(frozen=True)
class Heads:
    """One rank's."""

    count: int
    key_size: int
    rotated: int
    value_size: int
    budget: int = 0  # pools that a row selects

    def work(self, sequences: int, new: int, old: int) -> Work:
        """Each sequence reads the keys of its last row, and all share the folded matrices."""
        most = self.budget * POOL or old + new
        seen = sum(min(old + i + 1, most) for i in range(new))
        folded = self.count * LATENT * (self.key_size + self.value_size)
        return Work(
            VALUE_BYTES * (sequences * min(old + new, most) * (LATENT + self.rotated) + folded),
            2 * sequences * (seen * self.count * (2 * LATENT + self.rotated) + new * folded),
        )


@dataclass(frozen=True)
class LatentAttention:
    """From storing the latents to the heads' outputs."""

    name: str
    heads: Heads
    sequences: int
    new: int
    old: int

    def measure(self, bench: Bench) -> Figure:
        heads = self.heads
        if bench.small:
            heads = Heads(2, 32, heads.rotated, 16, min(heads.budget, 2))
        batch = bench.size(self.sequences, 2), bench.size(self.new, 10), bench.size(self.old, 20)
        work = heads.work(*batch)
        sizes = heads.count, heads.key_size, heads.rotated, heads.value_size, heads.budget
        name = "bench_latents_emulated" if bench.device == "emulator" else "bench_latents"
        numbers = bench.kernel_seconds, copies_to_rotate(bench, work), *sizes, *batch
        command = [program(f"tests/bench/{name}"), bench.back_end, *map(str, numbers)]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode != 0:
            said = " | ".join(done.stderr.splitlines()[-3:])
            raise RuntimeError(f"{' '.join(done.args)} exited with {done.returncode}: {said}")
        seconds = float(done.stdout)
        if seconds <= 0:
            raise RuntimeError("an empty step took longer: the machine is too busy to time this")
        return Figure(self.name, 1e6 * seconds, "us", ratios=bench.ceiling_ratio(work, seconds))


# Each on one of eight ranks.
MODELS = {
    "latent attention": Heads(16, 128, 64, 128),  # DeepSeek-V3's
    "sparse latent attention": Heads(8, 256, 0, 256, budget=512),  # GLM-5.3-Flash's
}

LATENT_KERNELS = tuple(
    LatentAttention(f"{phase} {name}, {sequences} x {new + old}", heads, sequences, new, old)
    for name, heads in MODELS.items()
    for phase, sequences, new, old in [
        ("decode", 1, 1, 32767),
        ("decode", 64, 1, 4095),
        ("prefill", 1, 8192, 0),
    ]
)
