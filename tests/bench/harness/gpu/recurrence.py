"""Rows that time one recurrent layer with no server around it, through bench_recurrence."""

import dataclasses
import json
import subprocess
from dataclasses import dataclass

from ..report import Figure
from ..server import program
from ..shapes import VALUE_BYTES
from .bench import Bench, Work
from .kernels import copies_to_rotate

STATE_BYTES = 4


@dataclass(frozen=True)
class Mixer:
    kind: str  # mamba2, delta or kimi
    hidden: int
    groups: int
    heads: int  # in a group
    key_size: int
    value_size: int

    def sized(self, bench: Bench) -> "Mixer":
        return Mixer(self.kind, 128, 1, min(self.heads, 2), 64, 16) if bench.small else self

    def work(self, sequences: int, tokens: int) -> Work:
        """Each matrix is read once, and a token's signals and output pass once."""
        values = self.groups * self.heads * self.value_size
        places = 2 * self.groups * self.key_size + 3 * values
        products = 2 if self.kind == "mamba2" else 3
        return Work(
            sequences * (STATE_BYTES * values * self.key_size + VALUE_BYTES * tokens * places),
            sequences * tokens * 2 * products * values * self.key_size,
        )


@dataclass(frozen=True)
class Recur:
    """From the convolutions to the norm. Beside it stands the time with both projections."""

    name: str
    mixer: Mixer
    sequences: int
    tokens: int  # new ones, of each

    def measure(self, bench: Bench) -> Figure:
        mixer = self.mixer.sized(bench)
        batch = bench.size(self.sequences, 3), bench.size(self.tokens, 20)
        work = mixer.work(*batch)
        layers = copies_to_rotate(bench, work)
        name = "bench_recurrence_emulated" if bench.device == "emulator" else "bench_recurrence"
        kind, *sizes = dataclasses.astuple(mixer)
        command = [program(f"tests/bench/{name}"), bench.back_end, str(bench.kernel_seconds), kind]
        command += [",".join(map(str, numbers)) for numbers in ([layers, *sizes], batch)]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode != 0:
            said = " | ".join(done.stderr.splitlines()[-3:])
            raise RuntimeError(f"{' '.join(done.args)} exited with {done.returncode}: {said}")
        seconds = json.loads(done.stdout)
        if seconds["recur"] <= 0:
            raise RuntimeError("an empty step took longer: the machine is too busy to time this")
        return Figure(
            self.name,
            1e6 * seconds["recur"],
            "us",
            ratios=bench.ceiling_ratio(work, seconds["recur"]),
            details={"with both projections, us": 1e6 * seconds["sublayer"]},
        )


MIXERS = {
    "Mamba2": Mixer("mamba2", 2688, 8, 8, 128, 64),  # Nemotron-3-Nano's
    "delta net": Mixer("delta", 2048, 16, 2, 128, 128),  # Qwen3-Next's and Qwen3.5-35B-A3B's
    "Kimi delta": Mixer("kimi", 4096, 16, 1, 128, 128),  # GLM-5.3-Flash's, on one of four ranks
}

RECURRENT_KERNELS = tuple(
    Recur(f"{name}, {sequences} x {tokens}", mixer, sequences, tokens)
    for name, mixer in MIXERS.items()
    for sequences, tokens in [(1, 1), (256, 1), (1, 8192), (8, 1024)]
)
