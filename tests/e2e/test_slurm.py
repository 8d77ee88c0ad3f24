"""The same worker under srun, and under mpirun in a batch job, on a Slurm of the test's own."""

import getpass
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest
from server import PATIENCE, Server, is_alive, wait_until
from wire import Client

SEARCH = os.environ["PATH"] + ":/usr/sbin"
pytestmark = pytest.mark.skipif(
    os.geteuid() != 0 or not shutil.which("slurmd", path=SEARCH),
    reason="a private Slurm needs root, and slurmctld, slurmd, slurm-client and munge",
)


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [taken.getsockname()[1] for taken in sockets]
    for taken in sockets:
        taken.close()
    return ports


def configuration(folder):
    host = socket.gethostname().split(".")[0]
    controller_port, node_port = free_ports(2)
    return f"""
        ClusterName=rouse
        SlurmUser={getpass.getuser()}
        SlurmctldHost={host}(127.0.0.1)
        SlurmctldPort={controller_port}
        SlurmdPort={node_port}
        CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
        AuthInfo=socket={folder}/munge.sock
        StateSaveLocation={folder}
        SlurmdSpoolDir={folder}/spool
        SlurmctldPidFile={folder}/slurmctld.pid
        SlurmdPidFile={folder}/slurmd.pid
        ProctrackType=proctrack/linuxproc
        TaskPlugin=task/none
        SelectType=select/cons_tres
        SlurmdParameters=config_overrides
        NodeName={host} NodeAddr=127.0.0.1 CPUs=4
        PartitionName=main Nodes=ALL Default=YES State=UP
    """


@pytest.fixture(scope="module")
def slurm():
    """The environment in which Slurm's commands reach that cluster."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o755)
        (folder / "spool").mkdir()
        (folder / "slurm.conf").write_text(configuration(folder))
        env = {**os.environ, "PATH": SEARCH, "SLURM_CONF": f"{folder}/slurm.conf"}
        subprocess.run(["mungekey", "-c", "-k", folder / "munge.key"], env=env, check=True)
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        daemons = []
        try:
            daemons.append(
                subprocess.Popen(
                    ["munged", "-F", "-f", f"--socket={folder}/munge.sock", *files], env=env
                )
            )
            wait_until((folder / "munge.sock").exists)
            daemons += [subprocess.Popen([name, "-D"], env=env) for name in ("slurmctld", "slurmd")]
            state = ["sinfo", "-h", "-o%t"]
            wait_until(
                lambda: subprocess.run(state, env=env, capture_output=True).stdout == b"idle\n"
            )
            yield env
        finally:
            for daemon in reversed(daemons):
                daemon.terminate()
                daemon.wait(PATIENCE)


@pytest.mark.parametrize(
    ("before", "launcher", "parent"),
    [([], "srun", "slurmstepd"), (["salloc", "-n2"], "auto", "mpirun")],
    ids=["srun", "mpirun in an allocation"],
)
def test_ranks_under_slurm(slurm, tiny, before, launcher, parent):
    settings = {"max_tokens": 8, "seed": 1, "logprobs": 1}
    with Server(tiny) as server, Client(server) as client:
        expected = client.generate([5, 6], **settings).bits

    flags = ["-tp=2", "--launcher", launcher, "--worker-endpoint=tcp://127.0.0.1:0"]
    with Server(tiny, *flags, env=slurm, before=before) as server, Client(server) as client:
        assert client.generate([5, 6], **settings).bits == expected
        pids = server.rank_pids()
        parent_pid = Path(f"/proc/{pids[0]}/stat").read_text().split()[3]
        assert Path(f"/proc/{parent_pid}/comm").read_text().strip() == parent
        server.cli("stop")
        assert server.wait() == 0
    assert not any(map(is_alive, pids))
