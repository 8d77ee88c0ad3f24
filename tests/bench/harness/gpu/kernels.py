"""Rows that time Rouse's operations with no server around them, through bench_ops."""

import dataclasses
import json
import subprocess
from dataclasses import dataclass
from typing import Protocol

from ..report import Figure
from ..server import program
from ..shapes import VALUE_BYTES, Shape
from .bench import Bench, Work

ROTATED_BYTES = 256 << 20  # a kernel takes turns on inputs that no L2 cache can hold
LAYER_KINDS = ("attention_input", "attention", "attention_output", "gated_input", "mlp_output")


@dataclass(frozen=True)
class Batch:
    sequences: int
    new: int  # tokens of each
    cached: int

    def sized(self, bench: Bench) -> "Batch":
        return Batch(
            bench.size(self.sequences, 3), bench.size(self.new, 20), bench.size(self.cached, 40)
        )


def time_kinds(bench: Bench, shape: Shape, batch: Batch, *kinds: str) -> dict[str, float]:
    """Seconds in one step."""
    sizes = [shape.layers, shape.hidden, shape.mlp, shape.vocab]
    sizes += [shape.heads, shape.kv_heads, shape.head_size]
    name = "bench_ops_emulated" if bench.device == "emulator" else "bench_ops"
    command = [program(f"tests/bench/{name}"), bench.back_end, str(bench.kernel_seconds)]
    command += [",".join(map(str, sizes)), shape.cache]
    command += [",".join(map(str, dataclasses.astuple(batch)))]
    done = subprocess.run([*command, *kinds], capture_output=True, text=True)
    if done.returncode != 0:
        said = " | ".join(done.stderr.splitlines()[-3:])
        raise RuntimeError(f"{' '.join(done.args)} exited with {done.returncode}: {said}")
    return dict(json.loads(done.stdout))


def copies_to_rotate(bench: Bench, work: Work) -> int:
    return bench.size(max(-int(-ROTATED_BYTES // work.bytes_read), 8), 2)


class Operation(Protocol):
    """One layer's."""

    @property
    def name(self) -> str: ...

    def work(self, bench: Bench) -> Work: ...

    def rouse_seconds(self, bench: Bench) -> float: ...

    def pytorch_seconds(self, bench: Bench) -> dict[str, float]:
        """By the way that was tried."""
        ...


@dataclass(frozen=True)
class Attention:
    name: str
    model: str  # whose heads it has
    batch: Batch  # with one new token, or none cached
    cache: str = "auto"

    def shape(self, bench: Bench) -> Shape:
        return dataclasses.replace(bench.shape(self.model), cache=self.cache)

    def work(self, bench: Bench) -> Work:
        shape, batch = self.shape(bench), self.batch.sized(bench)
        keys = batch.sequences * (batch.cached + batch.new) * shape.key_bytes
        return Work(keys, batch.sequences * shape.attention_flops(batch.new, batch.cached))

    def rouse_seconds(self, bench: Bench) -> float:
        layers = copies_to_rotate(bench, self.work(bench))
        shape = dataclasses.replace(
            self.shape(bench), layers=layers, hidden=128, mlp=128, vocab=128
        )
        return time_kinds(bench, shape, self.batch.sized(bench), "attention")["attention"] / layers

    def pytorch_seconds(self, bench: Bench) -> dict[str, float]:
        from . import pytorch

        copies = copies_to_rotate(bench, self.work(bench))
        return pytorch.attention(bench, bench.shape(self.model), self.batch.sized(bench), copies)


@dataclass(frozen=True)
class Linear:
    """Rouse has no bare product. This is the one that also adds to a float32 residual."""

    name: str
    rows: int
    inputs: int
    outputs: int

    def sizes(self, bench: Bench) -> tuple[int, int, int]:
        return (
            bench.size(self.rows, 20),
            bench.size(self.inputs, 256),
            bench.size(self.outputs, 128),
        )

    def work(self, bench: Bench) -> Work:
        rows, inputs, outputs = self.sizes(bench)
        return Work(VALUE_BYTES * inputs * outputs, 2 * rows * inputs * outputs)

    def rouse_seconds(self, bench: Bench) -> float:
        rows, inputs, outputs = self.sizes(bench)
        layers = copies_to_rotate(bench, self.work(bench))
        shape = Shape(self.name, layers, outputs, inputs, 1, 1, 64, 128)
        return time_kinds(bench, shape, Batch(1, rows, 0), "mlp_output")["mlp_output"] / layers

    def pytorch_seconds(self, bench: Bench) -> dict[str, float]:
        from . import pytorch

        return pytorch.linear(bench, *self.sizes(bench), copies_to_rotate(bench, self.work(bench)))


@dataclass(frozen=True)
class Kernel:
    operation: Operation
    published: float | None = None  # the best peer's microseconds on an H100
    allowance: float | None = None  # the target, as a multiple of that
    memory_bound: bool = False

    @property
    def name(self) -> str:
        return self.operation.name

    def measure(self, bench: Bench) -> Figure:
        seconds = self.operation.rouse_seconds(bench)
        if seconds <= 0:
            raise RuntimeError("an empty step took longer: the machine is too busy to time this")
        micros = 1e6 * seconds
        ratios = bench.ceiling_ratio(self.operation.work(bench), seconds)
        if self.published:
            ratios["published"] = self.published / micros
        if peer := bench.values.get(PeerKernel(self.operation).name):
            ratios["PyTorch"] = peer / micros
        limit = self.allowance and self.published and self.allowance * self.published
        return Figure(self.name, micros, "us", bench.time_target(limit, self.memory_bound), ratios)


@dataclass(frozen=True)
class PeerKernel:
    operation: Operation

    @property
    def name(self) -> str:
        return f"PyTorch: {self.operation.name}"

    def measure(self, bench: Bench) -> Figure:
        times = self.operation.pytorch_seconds(bench)
        best = min(times.values())
        ratios = bench.ceiling_ratio(self.operation.work(bench), best)
        details = {f"{way}, us": 1e6 * seconds for way, seconds in times.items()}
        return Figure(self.name, 1e6 * best, "us", ratios=ratios, details=details)


@dataclass(frozen=True)
class Step:
    """A whole step, and each kind of operation alone. `rest` is what the kinds leave of it."""

    name: str
    model: str
    batch: Batch

    def measure(self, bench: Bench) -> Figure:
        shape, batch = bench.shape(self.model), self.batch.sized(bench)
        times = time_kinds(bench, shape, batch, "step", *LAYER_KINDS, "head", "sample")
        whole = times.pop("step")
        times["rest"] = whole - sum(times.values())
        cache = batch.sequences * (batch.cached + batch.new) * shape.layers * shape.key_bytes
        work = Work(
            shape.step_bytes + cache, batch.sequences * shape.flops(batch.new, batch.cached)
        )
        details = {f"{kind}, %": 100 * seconds / whole for kind, seconds in times.items()}
        ratios = bench.ceiling_ratio(work, whole)
        return Figure(self.name, 1e3 * whole, "ms", ratios=ratios, details=details)
