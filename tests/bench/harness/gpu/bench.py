"""What a row is, and what it is given to measure with."""

import dataclasses
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from ..checkpoint import write_dummy
from ..load import Endpoint, Workload
from ..report import Figure, Target
from ..server import Server, program
from ..shapes import SHAPES, Shape
from ..sparse_shapes import SPARSE_SHAPES, TINY_SPARSE_SHAPES

H200_BANDWIDTH = 1.4  # times an H100's
LLAMA_3_CONTEXT = 131072
READ_CEILING, PRODUCT_CEILING = "read bandwidth", "product, 8192 cubed"  # names of figures


class Row(Protocol):
    @property
    def name(self) -> str: ...

    def measure(self, bench: "Bench") -> Figure: ...


@dataclass(frozen=True)
class Part:
    """Rows that share a process, and so a server or a CUDA context."""

    name: str
    title: str
    rows: tuple[Row, ...]
    needs: tuple[str, ...] = ()  # earlier parts that are run with it
    uses_torch: bool = False


@dataclass(frozen=True)
class Work:
    """The least that something takes."""

    bytes_read: float
    flops: float


@dataclass
class Bench:
    device: str  # cuda, cpu or emulator
    card: str
    small: bool
    folder: Path  # temporary
    serve_flags: tuple[str, ...] = ()
    other: Endpoint | None = None  # a server to drive in place of Rouse
    values: dict[str, float] = field(default_factory=dict)  # of the figures so far, by name
    _serving: tuple[object, Server] | None = None

    # Sizes, which --small shrinks.

    def size(self, full: int, small: int) -> int:
        return min(full, small) if self.small else full

    def shape(self, key: str) -> Shape:
        if self.small:
            return TINY_SPARSE_SHAPES.get(key, SHAPES["tiny"])
        return dataclasses.replace((SHAPES | SPARSE_SHAPES)[key], context=LLAMA_3_CONTEXT)

    def workload(self, full: Workload) -> Workload:
        return dataclasses.replace(
            full,
            streams=self.size(full.streams, 3),
            requests=self.size(full.count, 5 if full.requests else 3),
            input_tokens=self.size(full.input_tokens, 20),
            output_tokens=self.size(full.output_tokens, 8),
        )

    @property
    def kernel_seconds(self) -> float:
        """For which each kernel is timed."""
        return 0.002 if self.small else 0.1

    # Things to compare with.

    def speed_up(self, memory_bound: bool) -> float:
        """What is expected of this card, as a multiple of an H100's speed."""
        return H200_BANDWIDTH if memory_bound and "H200" in self.card else 1

    def rate_target(self, on_h100: float | None, memory_bound: bool) -> Target | None:
        return Target(on_h100 * self.speed_up(memory_bound)) if on_h100 else None

    def time_target(self, on_h100: float | None, memory_bound: bool) -> Target | None:
        return Target(on_h100 / self.speed_up(memory_bound), at_most=True) if on_h100 else None

    def ceiling_ratio(self, work: Work, seconds: float) -> dict[str, float]:
        """To the ceiling that binds, if they were measured."""
        if not {READ_CEILING, PRODUCT_CEILING} <= self.values.keys():
            return {}
        reading = work.bytes_read / (self.values[READ_CEILING] * 1e9)
        multiplying = work.flops / (self.values[PRODUCT_CEILING] * 1e12)
        name = "read ceiling" if reading > multiplying else "product ceiling"
        return {name: max(reading, multiplying) / seconds}

    # Rouse.

    @property
    def back_end(self) -> str:
        return "cpu" if self.device == "cpu" else "cuda"

    def launch(self, model: Path, *flags: str) -> Server:
        usual, env = [f"--device={self.back_end}"], {}
        if self.small:
            usual += ["--kv-cache-memory-bytes=8M", "--max-num-batched-tokens=48", "--threads=1"]
        if self.device == "emulator":
            env["ROUSE_WORKER"] = program("tests/e2e/drivers/emulated-worker")
        return Server(model, *usual, *flags, *self.serve_flags, env=env)

    def serve(self, shape: Shape, flags: tuple[str, ...] = ()) -> Server:
        """On dummy weights. It lasts until a row asks for another."""
        if not self._serving or self._serving[0] != (shape, flags):
            self.stop_server()
            model = self.folder / shape.name
            if not model.exists():
                write_dummy(model, shape)
            self._serving = (shape, flags), self.launch(model, "--load-format=dummy", *flags)
        return self._serving[1]

    def stop_server(self) -> None:
        if self._serving:
            self._serving[1].stop()
        self._serving = None
