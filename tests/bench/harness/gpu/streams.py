"""Rows that time Qwen3.8-Flash-Next's own blocks with no server, through bench_streams."""

import subprocess
from dataclasses import dataclass

from ..report import Figure
from ..server import program
from ..shapes import VALUE_BYTES
from .bench import Bench, Work
from .kernels import copies_to_rotate

HIDDEN, STREAMS, RANK = 2560, 4, 320
HEADS, KV_HEADS, HEAD_SIZE = 24, 2, 256
INDEX_HEADS, INDEX_SIZE, POOL, BUDGET = 4, 128, 4, 2048


def work_of(block: str, hidden: int, sequences: int, new: int, old: int) -> Work:
    rows, lengths = sequences * new, range(old + 1, old + new + 1)
    if block == "streams":  # which are float32, and are read and written once
        weights = 2 * STREAMS * hidden * RANK
        return Work(VALUE_BYTES * weights + 8 * rows * (STREAMS + 1) * hidden, 2 * rows * weights)
    if block == "index":
        weights = (INDEX_HEADS + 1) * INDEX_SIZE * hidden
        scored = sequences * sum(length // POOL for length in lengths if length > BUDGET)
        return Work(
            VALUE_BYTES * (weights + sequences * (old + new) // POOL * INDEX_SIZE),
            2 * (rows * weights + scored * INDEX_HEADS * INDEX_SIZE),
        )
    seen = sum(min(length, BUDGET) for length in lengths)
    return Work(
        VALUE_BYTES * sequences * min(seen, old + new) * 2 * KV_HEADS * HEAD_SIZE,
        4 * sequences * seen * HEADS * HEAD_SIZE,
    )


@dataclass(frozen=True)
class FlashBlock:
    name: str
    block: str
    sequences: int
    new: int
    old: int

    def measure(self, bench: Bench) -> Figure:
        old = bench.size(self.old, BUDGET + 8) if self.old else 0
        sizes = bench.size(HIDDEN, 32), bench.size(self.sequences, 1), bench.size(self.new, 3), old
        work = work_of(self.block, *sizes)
        name = "bench_streams_emulated" if bench.device == "emulator" else "bench_streams"
        numbers = bench.kernel_seconds, copies_to_rotate(bench, work), *sizes
        command = [program(f"tests/bench/{name}"), bench.back_end, self.block, *map(str, numbers)]
        done = subprocess.run(command, capture_output=True, text=True)
        if done.returncode != 0:
            said = " | ".join(done.stderr.splitlines()[-3:])
            raise RuntimeError(f"{' '.join(done.args)} exited with {done.returncode}: {said}")
        seconds = float(done.stdout)
        if seconds <= 0:
            raise RuntimeError("an empty step took longer: the machine is too busy to time this")
        return Figure(self.name, 1e6 * seconds, "us", ratios=bench.ceiling_ratio(work, seconds))


STREAM_KERNELS = (
    FlashBlock("gated streams, 1 row", "streams", 1, 1, 0),
    FlashBlock("gated streams, 8192 rows", "streams", 1, 8192, 0),
    *(
        FlashBlock(f"{phase} {name}, {sequences} x {new + old}", block, sequences, new, old)
        for name, block in [("index", "index"), ("selected attention", "attention")]
        for phase, sequences, new, old in [
            ("decode", 1, 1, 32767),
            ("decode", 64, 1, 8191),
            ("prefill", 1, 8192, 0),
        ]
    ),
)
