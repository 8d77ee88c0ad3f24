"""Launching, stopping, and the death of each process: never a hang, and never an orphan."""

import contextlib
import os
import re
import shutil
import signal
import socket
import subprocess
import time

import psutil
import pytest
from server import PATIENCE, ROOT, ROUSE, WORKER, Server, is_alive, refusal, wait_until
from wire import Client, pb

LONG_CONTEXT = ["--hf-overrides", '{"max_position_embeddings": 262144}']
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--mca", "plm", "isolated"]


def descendants(server):
    return [child.pid for child in psutil.Process(server.process.pid).children(recursive=True)]


def check_all_gone(pids):
    wait_until(lambda: not any(map(is_alive, pids)), 10)


def start_endless(client):
    return client.await_reply(client.submit([5], ignore_eos=True))


@pytest.mark.parametrize("busy", [False, True], ids=["idle", "busy"])
@pytest.mark.parametrize(("ranks", "victim"), [(1, 0), (3, 0), (3, 2)])
def test_without_restarts_a_dead_rank_ends_the_server(tiny, ranks, victim, busy):
    with (
        Server(tiny, "-tp", ranks, "--max-restarts=0", *LONG_CONTEXT) as server,
        Client(server) as client,
    ):
        family = descendants(server)
        call = start_endless(client) if busy else None
        os.kill(server.rank_pids()[victim], signal.SIGKILL)
        if call:
            assert f"rank {victim}" in client.finish(call, pb.UNAVAILABLE).message
        assert server.wait(10) == 1
        assert f"rank {victim}" in server.log
        check_all_gone(family)


@pytest.mark.parametrize("ranks", [1, 2])
def test_without_restarts_a_frozen_rank_ends_the_server(tiny, ranks):
    with (
        Server(tiny, "-tp", ranks, "--rank-timeout=3", "--max-restarts=0") as server,
        Client(server) as client,
    ):
        family = descendants(server)
        victim = psutil.Process(server.rank_pids()[-1])
        victim.suspend()
        wait_until(lambda: victim.status() == psutil.STATUS_STOPPED)
        call = client.finish(client.submit([5]), pb.UNAVAILABLE)
        assert "--rank-timeout" in call.message
        assert ("rank 0 has" if ranks == 1 else "ranks 0, 1 have") in call.message
        assert server.wait(10) == 1
        check_all_gone(family)


def test_a_suspended_job_goes_on(tiny):
    with Server(tiny, "--rank-timeout=1", *LONG_CONTEXT) as server, Client(server) as client:
        call, pids = start_endless(client), [server.process.pid, *descendants(server)]
        for pid in reversed(pids):
            os.kill(pid, signal.SIGSTOP)
        time.sleep(2.5)
        for pid in pids:
            os.kill(pid, signal.SIGCONT)
        client.cancel(call)
        client.finish(call, pb.CANCELLED)
        client.generate([5], max_tokens=2)


def test_a_stop_lets_a_slow_reader_have_all_of_its_replies(tiny):
    flags = ["--max-logprobs=-1", *LONG_CONTEXT]
    with Server(tiny, *flags) as server, Client(server, rcvhwm=1, rcvbuf=4096) as client:
        family = descendants(server)
        call = client.submit([5], n=16, max_tokens=300, logprobs=300, ignore_eos=True)
        client.await_reply(call)
        server.process.terminate()
        wait_until(lambda: not any(map(is_alive, family)))
        time.sleep(1.5)
        assert client.finish(call).usage.completion_tokens == 16 * 300
        assert server.wait() == 0


@pytest.mark.parametrize("frozen", [False, True], ids=["busy", "frozen"])
@pytest.mark.parametrize(("ranks", "victim"), [(1, "rouse"), (2, "rouse"), (2, "mpirun")])
def test_a_killed_parent_leaves_no_rank(tiny, ranks, victim, frozen):
    with Server(tiny, "-tp", ranks, *LONG_CONTEXT) as server, Client(server) as client:
        family = descendants(server)
        start_endless(client)
        if frozen:
            os.kill(server.rank_pids()[-1], signal.SIGSTOP)
        os.kill(server.process.pid if victim == "rouse" else family[0], signal.SIGKILL)
        assert server.wait(10) != 0
        check_all_gone(family)


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGUSR1, signal.SIGHUP, "Shutdown"])
def test_a_stop_lets_open_requests_finish(tiny, how):
    flags = ["-tp=2", f"--shutdown-timeout={PATIENCE}", *LONG_CONTEXT]
    with Server(tiny, *flags) as server, Client(server) as client:
        family = descendants(server)
        endless, call = start_endless(client), client.submit([6], max_tokens=500, ignore_eos=True)
        client.await_reply(call)
        if how == "Shutdown":
            client.unary("Shutdown")
        else:
            server.process.send_signal(how)
        wait_until(lambda: client.status().state == pb.STOPPING)
        assert "stopping" in client.finish(client.submit([5]), pb.UNAVAILABLE).message
        assert len(client.finish(call).sample.ids) == 500
        client.cancel(endless)
        assert server.wait() == 0
        assert not any(map(is_alive, family)) and not server.ready_file.exists()
        assert "lost" not in server.log


@pytest.mark.parametrize("words", [["--now"], []], ids=["now", "timeout"])
def test_a_stop_that_does_not_wait(tiny, words):
    timeout = f"--shutdown-timeout={1000 if words else 0.2}"
    with Server(tiny, "-tp=2", timeout, *LONG_CONTEXT) as server, Client(server) as client:
        family = descendants(server)
        call = start_endless(client)
        server.cli("stop", *words)
        assert not any(map(is_alive, family))
        client.finish(call, pb.UNAVAILABLE)
        assert server.wait() == 0


def test_a_stop_does_not_wait_for_a_frozen_rank(tiny):
    with Server(tiny, "-tp=2", "--shutdown-timeout=0.2") as server:
        family = descendants(server)
        os.kill(server.rank_pids()[1], signal.SIGSTOP)
        server.process.terminate()
        check_all_gone([server.process.pid, *family])
        assert server.wait() == 0


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd-analyze")
def test_systemd_accepts_the_unit(tmp_path):
    unit = tmp_path / "rouse.service"
    shipped = (ROOT / "deploy/rouse.service").read_text()
    unit.write_text(shipped.replace("/usr/local/bin/rouse", str(ROUSE)))
    done = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert done.returncode == 0 and "rouse.service" not in done.stderr, done.stderr


def test_eight_servers_start_together(tiny):
    servers = [Server(tiny, "-tp", 1 + i % 2, "--max-num-seqs=2") for i in range(8)]
    with contextlib.ExitStack() as stack:
        for server in servers:
            stack.callback(server.process.kill)
        for server in servers:
            stack.enter_context(server)
        assert [server.status()["pid"] for server in servers] == [s.process.pid for s in servers]


@pytest.mark.parametrize("flag", ["--rpc", "--worker-endpoint"])
def test_a_taken_port_fails_before_loading(tiny, flag):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        endpoint = f"tcp://127.0.0.1:{taken.getsockname()[1]}"
        (line,) = refusal(tiny, flag, endpoint).splitlines()
    assert f"{endpoint}: Address already in use" in line


def test_an_ipc_path_is_not_taken_from_a_live_server(tiny, tmp_path):
    flag = f"--rpc=ipc://{tmp_path}/rpc"
    with Server(tiny, flag) as server:
        assert "already in use" in refusal(tiny, flag)
        assert server.status()["pid"] == server.process.pid


def test_a_server_under_mpirun_is_told_to_run_by_itself(tiny):
    assert "run rouse by itself" in refusal(tiny, "-tp=2", before=[*MPIRUN, "-n", "1"])


def test_a_launcher_that_is_not_installed(tiny):
    assert "cannot run mpirun" in refusal(tiny, "-tp=2", env={"PATH": "/nowhere"})


@contextlib.contextmanager
def users_own_job(tiny, ranks, launch):
    """A server under --launcher none, and `launch` running its ranks."""
    server = Server(tiny, "-tp", ranks, "--launcher=none")
    try:
        endpoint = wait_until(lambda: re.search(r"--coordinator (\S+)", server.log))[1]
        with Client(re.search(r"listening on (\S+)", server.log)[1]) as client:
            assert client.status().state == pb.STARTING
            assert "starting" in client.finish(client.submit([5]), pb.UNAVAILABLE).message
        job = subprocess.Popen([*launch, WORKER, "--coordinator", endpoint])
        yield server, job
        job.wait(PATIENCE)
    finally:
        server.process.kill()


@pytest.mark.parametrize(
    ("ranks", "launch"), [(1, []), (3, [*MPIRUN, "-n", "3"])], ids=["alone", "mpirun"]
)
def test_ranks_that_the_user_starts(tiny, ranks, launch):
    with users_own_job(tiny, ranks, launch) as (server, job):
        with server, Client(server) as client:
            assert len(client.generate([5], max_tokens=4, ignore_eos=True).sample.ids) == 4
            assert [rank.rank for rank in client.status().ranks] == list(range(ranks))
        assert job.wait(PATIENCE) == 0


def test_a_job_of_the_wrong_size(tiny):
    with users_own_job(tiny, 3, [*MPIRUN, "-n", "2"]) as (server, job):
        assert server.wait() == 1 and job.wait(PATIENCE) != 0
        assert f"on {socket.gethostname()}): its MPI job has 2 ranks, but --tensor" in server.log


@pytest.mark.skipif(psutil.cpu_count(logical=False) < 2, reason="needs two cores")
def test_ranks_share_the_cores_out(tiny):
    everything = os.sched_getaffinity(0)
    with users_own_job(tiny, 1, [*MPIRUN, "-n", "1"]) as (server, _), server:
        assert os.sched_getaffinity(server.rank_pids()[0]) == everything
    with users_own_job(tiny, 2, [*MPIRUN, "-n", "2"]) as (server, _), server:
        first, second = map(os.sched_getaffinity, server.rank_pids())
        assert not first & second
        assert len(first) == len(second) >= len(everything) // 3
