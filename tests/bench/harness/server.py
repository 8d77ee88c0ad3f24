"""A `rouse serve` process, and what can be seen of it from outside."""

import ctypes
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .load import Endpoint, Workload, run

ROOT = Path(__file__).resolve().parents[3]
BUILD = Path(os.environ.get("ROUSE_BUILD", ROOT / "build")).resolve()


def program(path: str) -> str:
    """The program at `path` in the build folder, or else the one of that name on PATH."""
    found = shutil.which(BUILD / path) or shutil.which(Path(path).name)
    if not found:
        raise FileNotFoundError(f"{BUILD / path} is missing, and not on PATH; set ROUSE_BUILD")
    return str(found)


def cpu_seconds(pid: int) -> float:
    """Of all of a process's threads, in the kernel too."""
    clock = ctypes.c_int()
    if failure := ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise OSError(failure, os.strerror(failure))
    return time.clock_gettime(clock.value)


def peak_memory(pid: int) -> int:
    """The most bytes that a process has had resident."""
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) << 10


@dataclass(frozen=True)
class StepTimes:
    """Seconds for each step."""

    busy: float  # on the device, as is the next
    idle: float
    turnaround: float  # of the coordinator's CPU time, from its result to the next plan
    coordinator: float  # all of that CPU time


class Server:
    """Starts on a free port of loopback, and returns when it is ready. `with` stops it.

    It and its clients take their keys from the environment, so a benchmark can show their cost.
    """

    def __init__(self, model: Path, *flags: str, env: Mapping[str, str] | None = None) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self._log, ready = Path(self._folder.name, "log"), Path(self._folder.name, "ready")
        self.rpc = f"ipc://{self._folder.name}/rpc"
        command = [program("daemon/rouse"), "serve", str(model), "--served-model-name=bench"]
        command += ["--port=0", f"--rpc={self.rpc}", f"--ready-file={ready}", *flags]
        environment = {**os.environ, **(env or {})}
        api_key = environment.get("VLLM_API_KEY", "").strip()
        command += [] if api_key else ["--no-auth"]  # or an RPC key would close HTTP
        self.launched = time.perf_counter()
        with self._log.open("w") as log:
            self._process = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
        self.pid = self._process.pid
        try:
            while not ready.exists():
                if self._process.poll() is not None:
                    raise RuntimeError(f"rouse serve did not start: {self._last_words()}")
                time.sleep(0.002)
        except BaseException:
            self.stop()
            raise
        self.endpoint = Endpoint(json.loads(ready.read_text())["http"], "bench", api_key)

    def __enter__(self) -> "Server":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        """Shows the end of its log if it had failed."""
        self._process.send_signal(signal.SIGINT)
        try:
            self._process.wait(30)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        if self._process.returncode != 0 and hasattr(self, "endpoint"):
            print(f"rouse serve failed: {self._last_words()}", file=sys.stderr, flush=True)
        self._folder.cleanup()

    def _last_words(self) -> str:
        return " | ".join(self._log.read_text(errors="replace").splitlines()[-3:])

    def status(self) -> Any:
        """What `rouse status --json` prints."""
        asking = [program("daemon/rouse"), "status", "--json", f"--rpc={self.rpc}"]
        return json.loads(subprocess.check_output(asking))

    def metrics(self) -> dict[str, float]:
        """By name, without `vllm:`. Lines that differ only in their labels are added up."""
        totals: dict[str, float] = {}
        for line in self.endpoint.fetch("/metrics").decode().splitlines():
            if line.startswith("vllm:"):
                name = line.removeprefix("vllm:").partition("{")[0]
                totals[name] = totals.get(name, 0) + float(line.rpartition(" ")[2])
        return totals

    def mean_step(self, workload: Workload, vocab: int) -> StepTimes:
        """Of the steps in which all of a workload's streams decode.

        A server that is done before the client has seen it begin is judged by all of its steps.
        """
        names = ["iteration_tokens_total_count", "device_busy_seconds_total"]
        names += ["device_idle_seconds_total", "step_turnaround_seconds_total"]
        samples = []

        def sample() -> None:
            metrics = self.metrics()
            samples.append([*(metrics[name] for name in names), cpu_seconds(self.pid)])

        sample()
        run(self.endpoint, workload, vocab, sample)
        before, begun, ended = samples[0], samples[-2], samples[-1]
        start = begun if ended[0] > begun[0] + 2 else before  # two may be in flight
        steps, *seconds = (b - a for a, b in zip(start, ended, strict=True))
        return StepTimes(*(total / steps for total in seconds))

    def health_delays(self, work: Callable[[], object]) -> list[float]:
        """The seconds that /health takes, every 2 ms for as long as `work` lasts."""
        delays: list[float] = []
        with ThreadPoolExecutor(1) as pool:
            working = pool.submit(work)
            while not working.done() or not delays:
                start = time.perf_counter()
                self.endpoint.fetch("/health")
                delays.append(time.perf_counter() - start)
                time.sleep(0.002)
            working.result()
        return delays
