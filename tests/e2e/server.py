"""Real `rouse` processes. Nothing here needs pyzmq, which GPU hosts may lack."""

import json
import os
import secrets
import signal
import subprocess
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("ROUSE_BUILD", ROOT / "build")).resolve()
ROUSE = os.environ.get("ROUSE", BUILD / "daemon/rouse")
WORKER = BUILD / "worker/rouse-worker"
# Long enough for a busy machine. It bounds a hang, and measures nothing.
PATIENCE = 120

# Servers and clients take their keys from the environment. Ranks that a test starts need a secret.
for variable in "VLLM_API_KEY", "ROUSE_RPC_KEY", "ROUSE_RPC_SERVER_KEY":
    os.environ.pop(variable, None)
os.environ["ROUSE_JOB_SECRET"] = secrets.token_hex(16)


def rouse(*words, **options):
    return subprocess.run(
        [ROUSE, *map(str, words)], capture_output=True, text=True, timeout=PATIENCE, **options
    )


def wait_until(condition, seconds=PATIENCE):
    end = time.monotonic() + seconds
    while not (outcome := condition()):
        assert time.monotonic() < end, f"still not so after {seconds} s"
        time.sleep(0.01)
    return outcome


def is_alive(pid):
    """A zombie is dead: in a container, nobody may be there to reap it."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


class Server:
    """`rouse serve` on a free port, with NaN in all fresh memory.

    Its `with` block waits until it is ready, and at the end checks that it stops cleanly, unless
    the test has already seen it exit.
    """

    def __init__(self, model, *flags, env=None, program=ROUSE, before=(), poison=True):
        self.folder = tempfile.TemporaryDirectory()
        self.ready_file = Path(self.folder.name, "ready.json")
        self.log_file = Path(self.folder.name, "log")
        defaults = ["--device=cpu", "--rpc=tcp://127.0.0.1:0", "--port=0"]
        defaults.append(f"--ready-file={self.ready_file}")
        if poison:  # which touches all of the cache
            defaults.append("--kv-cache-memory-bytes=256M")
            env = {"ROUSE_POISON_MEMORY": "1", **(env or {})}
        with self.log_file.open("w") as log:
            self.process = subprocess.Popen(
                [*before, program, "serve", str(model), *defaults, *map(str, flags)],
                stderr=log,
                stdout=log,
                env={**os.environ, **(env or {})},
            )
        self.exit_seen = False

    @property
    def log(self):
        return self.log_file.read_text(errors="replace")

    def __enter__(self):
        try:
            wait_until(lambda: self.ready_file.exists() or self.process.poll() is not None)
            assert self.process.poll() is None, self.log
        except BaseException:
            self.process.kill()
            raise
        ready = json.loads(self.ready_file.read_text())
        self.rpc, self.http = ready["rpc"], ready["http"]
        return self

    def __exit__(self, failure, *_):
        if not self.exit_seen:
            self.process.send_signal(signal.SIGINT)
            assert self.wait() == 0 or failure, self.log
        if failure:
            print(self.log)

    def wait(self, seconds=PATIENCE):
        self.exit_seen = True
        try:
            return self.process.wait(seconds)
        finally:
            self.process.kill()

    def cli(self, command, *words, **options):
        done = rouse(command, "--rpc", self.rpc, *words, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def status(self):
        return json.loads(self.cli("status", "--json"))

    def rank_pids(self):
        return [rank["pid"] for rank in self.status()["ranks"]]


def refusal(model, *flags, **options):
    """The log of a server that must fail to start."""
    server = Server(model, *flags, **options)
    wait_until(lambda: server.ready_file.exists() or server.process.poll() is not None)
    if server.ready_file.exists():
        server.process.terminate()
    assert server.wait() == 1, server.log
    return server.log
