"""Two nodes on one machine: network namespaces, each with a name, a /dev/shm and a disk of its
own, joined by a switch. Nothing leads out of them. Processes and all other files are shared."""

import contextlib
import ctypes
import itertools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import psutil
import pytest
from server import PATIENCE, Server, is_alive

ADDRESSES = {"node-a": "192.0.2.1", "node-b": "192.0.2.2"}
SEARCH = os.environ["PATH"] + ":/usr/sbin:/sbin"
CLONE_NEWNET = 0x40000000

# What mpirun calls in place of ssh. Like ssh, it passes on no variable and no folder.
REMOTE_SHELL = """#!/bin/sh
echo "$*" >>{folder}/shell.log
host=${{1#*@}}
shift
if [ -e {folder}/cut ] || [ ! -e "{folder}/$host.pid" ]; then
    echo "ssh: connect to host $host port 22: No route to host" >&2
    exit 255
fi
exec env -i PATH=/usr/local/bin:/usr/bin:/bin HOME={folder} \\
    {nsenter} --net --uts --mount --target "$(cat "{folder}/$host.pid")" sh -c "$*"
"""


def run(*words):
    subprocess.run(list(map(str, words)), check=True, env={"PATH": SEARCH}, timeout=PATIENCE)


def why_not():
    if not all(shutil.which(tool, path=SEARCH) for tool in ("ip", "unshare", "nsenter")):
        return "two nodes need ip, unshare and nsenter"
    links = "ip link add name a type veth peer name b && ip link add name c type bridge"
    trial = ["unshare", "--net", "--uts", "--mount", "sh", "-c", links]
    done = subprocess.run(trial, env={"PATH": SEARCH}, capture_output=True, text=True)
    return done.returncode and f"two nodes need root, veth and bridges: {done.stderr.strip()}"


class Nodes:
    """`with Nodes() as nodes, nodes.serve(model) as server:` has the coordinator on node-a, and a
    rank on each node. It skips the test where the machine cannot do that."""

    def __enter__(self):
        if reason := why_not():
            pytest.skip(reason)
        with contextlib.ExitStack() as self.stack:
            self.folder = Path(self.stack.enter_context(tempfile.TemporaryDirectory()))
            self.folder.chmod(0o755)
            self.disk = self.folder / "disk"  # one path, with other files on each node
            self.disk.mkdir()
            self.hostfile = self.folder / "hostfile"
            self.hostfile.write_text("".join(f"{name}\n" for name in ADDRESSES))
            shell = self.folder / "remote-shell"
            shell.write_text(
                REMOTE_SHELL.format(folder=self.folder, nsenter=shutil.which("nsenter"))
            )
            shell.chmod(0o755)
            self.env = {"OMPI_MCA_plm_rsh_agent": str(shell), "PRTE_MCA_plm_ssh_agent": str(shell)}
            self.holders, self.servers = {}, itertools.count()
            self.hold("switch")
            self.shell("switch", "ip link add name switch up type bridge")
            for name in ADDRESSES:
                self.add_node(name)
            self.stack = self.stack.pop_all()
        return self

    def __exit__(self, *_):
        self.stack.close()

    def hold(self, name):
        """A process that keeps the namespaces, and ends with this one."""
        words = ["unshare", "--net", "--uts", "--mount", "sh", "-c", "echo; exec cat"]
        holder = subprocess.Popen(words, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.holders[name] = self.stack.enter_context(holder)
        assert holder.stdout.readline()
        self.stack.callback(self.kill_all, name)

    def add_node(self, name):
        self.hold(name)
        pid, hosts = self.holders[name].pid, self.folder / f"{name}.hosts"
        for host in (name, ADDRESSES[name]):
            (self.folder / f"{host}.pid").write_text(str(pid))
        self.disk_of(name).mkdir()
        # As on Debian, a node's own name stands for a loopback address.
        known = {"localhost": "127.0.0.1", **ADDRESSES, name: "127.0.1.1"}
        hosts.write_text("".join(f"{address} {host}\n" for host, address in known.items()))
        self.shell(
            "switch",
            f"ip link add name {name} up master switch type veth peer name eth0 netns {pid}",
        )
        self.shell(
            name,
            f"""hostname {name}
            mount --bind {hosts} /etc/hosts
            mount --bind {self.disk_of(name)} {self.disk}
            mount -t tmpfs none /dev/shm
            ip link set lo up
            ip address add {ADDRESSES[name]}/24 dev eth0
            ip link set eth0 up""",
        )

    def on(self, name):
        """The words before a command that run it on a node, as the same process."""
        target = f"--target={self.holders[name].pid}"
        return [shutil.which("nsenter"), "--net", "--uts", "--mount", "--wd=.", target]

    def shell(self, name, script):
        run(*self.on(name), "sh", "-ec", script)

    def disk_of(self, name):
        """Where this process sees what that node has under `self.disk`."""
        return self.folder / f"{name}.disk"

    def flags(self):
        """The RPC's socket is a file, so that clients outside the nodes reach it."""
        return [f"--rpc=ipc://{self.folder}/rpc{next(self.servers)}", "--threads=1"]

    def serve(self, model, *flags, env=None, **options):
        flags = [*self.flags(), "-tp=2", f"--hostfile={self.hostfile}", *flags]
        env = {**self.env, **(env or {})}
        return Server(model, *flags, env=env, before=self.on("node-a"), **options)

    @contextlib.contextmanager
    def inside(self, name="node-a"):
        """Sockets that this thread, or one that it starts, makes meanwhile are that node's."""
        setns = ctypes.CDLL(None).setns
        with (
            open("/proc/thread-self/ns/net") as home,
            open(f"/proc/{self.holders[name].pid}/ns/net") as there,
        ):
            assert setns(there.fileno(), CLONE_NEWNET) == 0
            try:
                yield
            finally:
                assert setns(home.fileno(), CLONE_NEWNET) == 0

    def cut(self):
        """Packets vanish in the switch, and neither node is told."""
        (self.folder / "cut").touch()
        self.shell("switch", "ip link set node-b nomaster")

    def mend(self):
        self.shell("switch", "ip link set node-b master switch")
        (self.folder / "cut").unlink(missing_ok=True)

    def processes(self, name):
        """All that run on a node."""

        def network(pid):
            with contextlib.suppress(OSError):
                return os.readlink(f"/proc/{pid}/ns/net")

        holder = self.holders[name].pid
        own = network(holder)
        assert own and own != network("self")
        return [p for p in psutil.pids() if p != holder and network(p) == own and is_alive(p)]

    def kill_all(self, name):
        for pid in self.processes(name):
            with contextlib.suppress(psutil.NoSuchProcess):
                psutil.Process(pid).kill()
