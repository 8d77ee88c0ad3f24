"""A Slurm of the test's own: on two nodes where the machine can make them, and else on itself."""

import contextlib
import json
import os
import re
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest
from nodes import ADDRESSES, SEARCH, Nodes, why_not
from server import PATIENCE, ROOT, ROUSE, wait_until

GPUS = 2  # on each node. Slurm counts them and hands them out, but they are plain files.


def free_ports(count):
    with contextlib.ExitStack() as stack:
        taken = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [one.getsockname()[1] for one in taken]


class Slurm:
    def __enter__(self):
        if os.geteuid() != 0 or not shutil.which("slurmd", path=SEARCH):
            pytest.skip("a private Slurm needs root, and slurmctld, slurmd, slurm-client and munge")
        with contextlib.ExitStack() as self.stack:
            self.folder = Path(self.stack.enter_context(tempfile.TemporaryDirectory()))
            self.folder.chmod(0o755)
            self.nodes = None if why_not() else self.stack.enter_context(Nodes())
            own = {socket.gethostname().split(".")[0]: "127.0.0.1"}
            self.addresses = ADDRESSES if self.nodes else own
            self.first = next(iter(self.addresses))
            self.env = {
                **{name: value for name, value in os.environ.items() if "SLURM" not in name},
                "PATH": f"{Path(ROUSE).parent}:{SEARCH}",
                "SLURM_CONF": f"{self.folder}/slurm.conf",
            }
            self.configure()
            self.start()
            self.stack = self.stack.pop_all()
        return self

    def __exit__(self, *_):
        self.stack.close()

    def configure(self):
        folder, (controller_port, node_port) = self.folder, free_ports(2)
        settings = f"""
            ClusterName=rouse
            SlurmUser=root
            SlurmctldHost={self.first}({self.addresses[self.first]})
            SlurmctldPort={controller_port}
            SlurmdPort={node_port}
            {"" if self.nodes else "CommunicationParameters=NoCtldInAddrAny,NoInAddrAny"}
            AuthInfo=socket={folder}/munge.sock
            StateSaveLocation={folder}
            SlurmdSpoolDir={folder}/%n.spool
            SlurmctldPidFile={folder}/slurmctld.pid
            SlurmdPidFile={folder}/%n.pid
            TmpFS={self.nodes.disk if self.nodes else folder}
            ProctrackType=proctrack/linuxproc
            TaskPlugin=task/none
            SelectType=select/cons_tres
            SelectTypeParameters=CR_Core_Memory
            DefMemPerCPU=1000
            SchedulerParameters=batch_sched_delay=0,sched_interval=1
            SlurmdParameters=config_overrides
            GresTypes=gpu
        """
        for name, address in self.addresses.items():
            (folder / f"{name}.spool").mkdir()
            sizes = f"CPUs=16 RealMemory=200000 Gres=gpu:h100:{GPUS}"
            settings += f"NodeName={name} NodeAddr={address} {sizes}\n"
        settings += "PartitionName=main Nodes=ALL Default=YES State=UP\n"
        (folder / "slurm.conf").write_text(settings)
        for gpu in range(GPUS):
            (folder / f"gpu{gpu}").touch()
        (folder / "gres.conf").write_text(f"Name=gpu Type=h100 File={folder}/gpu[0-{GPUS - 1}]\n")

    def start(self):
        folder = self.folder
        log = self.stack.enter_context((folder / "daemons.log").open("w"))

        def daemon(node, *words):
            process = subprocess.Popen([*self.on(node), *words], env=self.env, stderr=log)
            self.stack.callback(process.wait, PATIENCE)
            self.stack.callback(process.terminate)

        self.run("mungekey", "-c", "-k", folder / "munge.key")
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        daemon(self.first, "munged", "-F", "-f", f"--socket={folder}/munge.sock", *files)
        wait_until((folder / "munge.sock").exists)
        daemon(self.first, "slurmctld", "-D")
        for name in self.addresses:
            daemon(name, "slurmd", "-D")
        self.await_idle()

    def await_idle(self):
        wait_until(lambda: self.run("sinfo", "-h", "-o%t", check=False) == "idle\n")

    def on(self, node=None):
        return self.nodes.on(node or self.first) if self.nodes else []

    def run(self, *words, node=None, check=True):
        words = [*self.on(node), *map(str, words)]
        done = subprocess.run(words, env=self.env, capture_output=True, text=True, timeout=PATIENCE)
        assert done.returncode == 0 or not check, done.stderr
        return done.stdout


class Job:
    """One of the shipped batch scripts. Its `with` block waits until the server is ready."""

    def __init__(self, slurm, options, script, *words):
        self.slurm = slurm
        submit = ["sbatch", "--parsable", f"--chdir={slurm.folder}", *options]
        flags = ["--device=cpu", "--threads=1", "--kv-cache-memory-bytes=16M"]
        self.id = slurm.run(*submit, ROOT / "deploy" / script, *words, *flags).strip()
        self.ready_file = slurm.folder / f"rouse-{self.id}.json"
        self.key_file = self.ready_file.with_suffix(".key")

    @property
    def log(self):
        return (self.slurm.folder / f"slurm-{self.id}.out").read_text()

    def field(self, name):
        return re.search(rf"\b{name}=(\S+)", self.slurm.run("scontrol", "show", "job", self.id))[1]

    def has_ended(self):
        return self.field("JobState") not in ("PENDING", "RUNNING", "COMPLETING")

    def __enter__(self):
        wait_until(lambda: self.ready_file.exists() or self.has_ended())
        assert self.ready_file.exists(), self.log
        self.ready = json.loads(self.ready_file.read_text())
        self.env = {**self.slurm.env, "VLLM_API_KEY": self.key_file.read_text().strip()}
        return self

    def __exit__(self, failure, *_):
        if failure:
            print(self.log)
        self.slurm.run("scancel", self.id, check=False)
        self.slurm.await_idle()

    def start(self, command, *words):
        words = [*self.slurm.on(), ROUSE, command, "--rpc", self.ready["rpc"], *words]
        return subprocess.Popen(words, env=self.env, stdout=subprocess.PIPE, text=True)

    def cli(self, *words):
        process = self.start(*words)
        output = process.communicate(timeout=PATIENCE)[0]
        assert process.returncode == 0
        return output

    def status(self):
        return json.loads(self.cli("status", "--json"))

    def exit_code(self):
        wait_until(self.has_ended)
        return self.field("ExitCode")
