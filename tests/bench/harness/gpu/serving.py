"""Rows that go through a server's public API."""

import dataclasses
import shutil
import statistics
import time
from dataclasses import dataclass

from .. import load
from ..checkpoint import write_checkpoint
from ..load import Workload
from ..report import Figure, Target
from ..shapes import Shape
from .bench import Bench, Work


def work_of_a_request(shape: Shape, workload: Workload, weight_bits: float = 16) -> Work:
    """Each output token reads its sequence's cache, and its stream's share of the weights."""
    inputs, outputs = workload.input_tokens, workload.output_tokens
    cache = shape.layers * shape.key_bytes * (inputs + (outputs - 1) / 2)
    flops = shape.flops(inputs + outputs - 1, sampled=outputs)
    saved = shape.layers * shape.layer_weights * (16 - weight_bits) / 8
    weights = shape.bytes_read(workload.streams) - saved
    return Work(outputs * (weights / workload.streams + cache), flops)


@dataclass(frozen=True)
class Serving:
    """Output tokens a second, from the first request to the last token."""

    name: str
    model: str
    workload: Workload
    target: float | None = None  # on an H100, as is the next
    published: float | None = None
    memory_bound: bool = False
    flags: tuple[str, ...] = ()
    baseline: str = ""  # the name of transformers' figure
    weight_bits: float = 16  # of the layers' matrices, as the flags leave them
    cache: str = "auto"  # the same for --kv-cache-dtype

    def run(self, bench: Bench, *more_flags: str) -> load.Result:
        shape, workload = bench.shape(self.model), bench.workload(self.workload)
        endpoint = bench.other or bench.serve(shape, self.flags + more_flags).endpoint
        warm_up = dataclasses.replace(
            workload,
            requests=0,
            input_tokens=min(workload.input_tokens, max(16384 // workload.streams, 1)),
            output_tokens=bench.size(16, 3),
        )
        load.run(endpoint, warm_up, shape.vocab)
        return load.run(endpoint, workload, shape.vocab)

    def measure(self, bench: Bench) -> Figure:
        result = self.run(bench)
        rate, workload = result.output_rate, result.workload
        shape = dataclasses.replace(bench.shape(self.model), cache=self.cache)
        work = work_of_a_request(shape, workload, self.weight_bits)
        ratios = bench.ceiling_ratio(work, result.seconds / workload.count)
        if self.published:
            ratios["published"] = rate / self.published
        if self.baseline in bench.values:
            ratios["transformers"] = rate / bench.values[self.baseline]
        details = {"first token, ms": 1e3 * result.first_token_seconds}
        if workload.streams == 1:
            spans = (reply.token_times[-1] - reply.token_times[0] for reply in result.replies)
            details["between tokens, ms"] = (
                1e3 * statistics.median(spans) / (workload.output_tokens - 1)
            )
        details["client, % of a core"] = 100 * result.client_seconds / result.seconds
        target = bench.rate_target(self.target, self.memory_bound)
        return Figure(self.name, rate, "tok/s", target, ratios, details)


@dataclass(frozen=True)
class Cost:
    """The share of a row's speed that a flag takes."""

    base: Serving
    flag: str
    at_most: float

    @property
    def name(self) -> str:
        return f"{self.base.name}, {self.flag}"

    def measure(self, bench: Bench) -> Figure:
        usual = bench.values.get(self.base.name) or self.base.run(bench).output_rate
        rate = self.base.run(bench, self.flag).output_rate
        details = {"with it, tok/s": rate, "without, tok/s": usual}
        target = Target(self.at_most, at_most=True)
        return Figure(self.name, 100 * (1 - rate / usual), "%", target, details=details)


@dataclass(frozen=True)
class Idle:
    """The share of the time in which the device has no step, while all streams decode."""

    name: str
    model: str
    workload: Workload
    at_most: float
    flags: tuple[str, ...] = ()

    def measure(self, bench: Bench) -> Figure:
        shape, workload = bench.shape(self.model), bench.workload(self.workload)
        server = bench.serve(shape, self.flags)
        load.run(server.endpoint, workload, shape.vocab)  # which captures the graphs
        step = server.mean_step(workload, shape.vocab)
        details = {
            "step, ms": 1e3 * (step.busy + step.idle),
            "result to next plan, ms": 1e3 * step.turnaround,
            "coordinator's CPU, ms": 1e3 * step.coordinator,
        }
        idle = 100 * step.idle / (step.busy + step.idle)
        return Figure(self.name, idle, "%", Target(self.at_most, at_most=True), details=details)


@dataclass(frozen=True)
class Launch:
    """From starting `rouse serve` on files that were just written, to a request's first token."""

    name: str
    model: str
    at_most: float
    published: float
    flags: tuple[str, ...] = ()

    def measure(self, bench: Bench) -> Figure:
        shape, workload = bench.shape(self.model), bench.workload(Workload(1, 128, 1))
        model = write_checkpoint(bench.folder / "checkpoint", shape)
        ready, first = [], []
        for _ in range(bench.size(3, 1)):
            with bench.launch(model, *self.flags) as server:
                ready.append(time.perf_counter() - server.launched)
                (reply,) = load.run(server.endpoint, workload, shape.vocab).replies
                first.append(reply.token_times[0] - server.launched)
        shutil.rmtree(model)
        seconds = statistics.median(first)
        details = {"ready, s": statistics.median(ready), "slowest, s": max(first)}
        ratios = {"published": self.published / seconds}
        return Figure(self.name, seconds, "s", Target(self.at_most, at_most=True), ratios, details)
