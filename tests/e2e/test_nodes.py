"""Ranks on two nodes under mpirun. The nodes are network namespaces, and the link can be cut."""

import json
import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest
import weights
from nodes import Nodes
from server import PATIENCE, ROOT, ROUSE, WORKER, Server, wait_until
from wire import Client, pb

SETTINGS = {"max_tokens": 40, "seed": 1, "logprobs": 1, "ignore_eos": True}


@pytest.fixture
def nodes():
    with Nodes() as nodes:
        yield nodes


@pytest.fixture(scope="module")
def expected(tiny):
    with Server(tiny, "--threads=1") as server, Client(server) as client:
        return client.generate([5, 6], **SETTINGS).bits


def hosts_of(server):
    return [rank["host"] for rank in server.status()["ranks"]]


def check_empty(nodes):
    wait_until(lambda: not nodes.processes("node-a") and not nodes.processes("node-b"), 10)


def refusal(nodes, model, *flags, **options):
    server = nodes.serve(model, *flags, **options)
    assert server.wait() == 1, server.log
    check_empty(nodes)
    return server.log


def test_two_nodes_give_the_bits_of_one(nodes, tiny, expected):
    with nodes.serve(tiny, "-tp=3") as server, Client(server) as client:
        assert hosts_of(server) == ["node-a", "node-a", "node-b"]
        assert client.status().worker_endpoint.startswith("tcp://192.0.2.1:")
        assert client.generate([5, 6], **SETTINGS).bits == expected
    check_empty(nodes)


def test_a_coordinator_without_a_rank_of_its_own(nodes, tiny, expected):
    nodes.hostfile.write_bytes(b"\xef\xbb\xbf# from Notepad\r\nroot@192.0.2.2 slots=8\r\n")
    flags = ["-tp=1", "--worker-endpoint=tcp://0.0.0.0:0"]
    with nodes.serve(tiny, *flags) as server, Client(server) as client:
        assert hosts_of(server) == ["node-b"]
        assert client.generate([5, 6], **SETTINGS).bits == expected


def test_variables_reach_the_ranks_and_no_command_line(nodes, tiny):
    env = {"NCCL_TRIAL": "a b;'$c", "HF_TOKEN": "hf_x"}
    with nodes.serve(tiny, env=env) as server:
        local, remote = (psutil.Process(pid).environ() for pid in server.rank_pids())
        secret = remote["ROUSE_JOB_SECRET"]
        assert len(secret) >= 16 and secret == local["ROUSE_JOB_SECRET"]
        assert remote["NCCL_TRIAL"] == env["NCCL_TRIAL"] and "HF_TOKEN" not in remote
        pids = nodes.processes("node-a") + nodes.processes("node-b")
        lines = [" ".join(psutil.Process(pid).cmdline()) for pid in pids]
        assert any(re.match(r"\S*[op]rted ", line) for line in lines)
    lines += [(nodes.folder / "shell.log").read_text(), server.log]
    assert not any(secret in line for line in lines)


@pytest.mark.parametrize(
    ("hosts", "flag", "words"),
    [
        ("node-a slots=1\nnode-b slots=1\n", "-tp=3", "is 3, but its slots come to 2"),
        ("node-a\nnode-b\n", "--worker-endpoint=tcp://127.0.0.1:0", "cannot reach"),
        ("node-a\nnode-b\n", "--launcher=srun", "--hostfile is for mpirun"),
        ("node-a\nnode-c\n", "-tp=2", "give --worker-endpoint"),
        ("node-b\nnode-c\n", "-tp=2", "host node-c port 22"),
    ],
)
def test_hosts_that_cannot_be_used(nodes, tiny, hosts, flag, words):
    nodes.hostfile.write_text(hosts)
    assert words in refusal(nodes, tiny, flag)


def test_a_rank_of_another_build_is_refused(nodes, tiny):
    notes = subprocess.check_output(["readelf", "--notes", WORKER], text=True)
    own = bytes.fromhex(re.search(r"Build ID: (\w+)", notes)[1])
    for node, build in {"node-a": own, "node-b": own[::-1]}.items():
        copy = Path(shutil.copy(WORKER, nodes.disk_of(node)))
        copy.write_bytes(WORKER.read_bytes().replace(own, build))
    log = refusal(nodes, tiny, env={"ROUSE_WORKER": str(nodes.disk / WORKER.name)})
    assert re.search(r"refused rank 1 \(pid \d+ on node-b\)", log)
    assert f"{own[::-1].hex()[:16]}, but this server started with build {own.hex()[:16]}" in log


@pytest.mark.parametrize("difference", ["weights", "config", "absent", "only a note"])
def test_a_node_with_another_checkpoint_is_refused(nodes, versions, expected, difference):
    old, new = versions
    shutil.copytree(old.folder, nodes.disk_of("node-a") / "model")
    theirs = nodes.disk_of("node-b") / "model"
    if difference != "absent":
        shutil.copytree(new.folder if difference == "weights" else old.folder, theirs)
        field = "rms_norm_eps" if difference == "config" else "transformers_version"
        config = json.loads((theirs / "config.json").read_text())
        (theirs / "config.json").write_text(json.dumps({**config, field: 0.01}, sort_keys=True))
    if difference == "only a note":
        with nodes.serve(nodes.disk / "model") as server, Client(server) as client:
            assert client.generate([5, 6], **SETTINGS).bits == expected
        return
    words = {
        "weights": "rank 0 on node-a and rank 1 on node-b see different weights",
        "config": "on node-b.*config.json: rms_norm_eps is not as in rank 0's copy",
        "absent": f"on node-b.*{nodes.disk}/model",
    }
    assert re.search(words[difference], refusal(nodes, nodes.disk / "model"))


def test_weights_cross_nodes_or_are_refused(nodes, versions):
    old, new = versions
    with nodes.serve(old.folder, *weights.FLAGS) as server, Client(server) as client:
        shutil.copytree(new.folder, nodes.disk_of("node-a") / "new")
        missing = client.refusal(pb.NOT_FOUND, "Reload", folder=str(nodes.disk / "new"))
        assert "rank 1 on node-b" in missing

        update = weights.Update(client, new.tensors)
        by_handle = {"update_id": update.id, "cuda_ipc_handle": bytes(64)}
        message = client.refusal(pb.FAILED_PRECONDITION, "WriteTensors", **by_handle)
        assert "CUDA IPC" in message and "rank 0 is on node-a and rank 1 on node-b" in message

        join = {"master_address": "localhost", "master_port": 1, "rank_offset": 1, "world_size": 3}
        assert "from every host" in client.refusal(pb.FAILED_PRECONDITION, "JoinTrainer", **join)
        assert weights.probe(client) == old.bits

        weights.update(client, new.tensors)
        client.command("Sleep", level=1)
        client.command("Wake")
        assert weights.probe(client) == new.bits
        client.command("Reload", folder=old.folder)
        assert weights.probe(client) == old.bits


@pytest.mark.parametrize("victim", ["rouse", "mpirun", "daemon"])
def test_a_kill_leaves_not_even_a_frozen_rank(nodes, tiny, victim):
    with nodes.serve(tiny, "--max-restarts=0") as server:
        ranks = [psutil.Process(pid) for pid in server.rank_pids()]
        for rank in ranks:
            rank.suspend()
        victims = {
            "rouse": server.process,
            "mpirun": ranks[0].parent(),
            "daemon": ranks[1].parent(),
        }
        victims[victim].kill()
        check_empty(nodes)
        assert server.wait() != 0


def test_a_short_cut_is_only_a_pause_and_a_long_one_empties_the_node(nodes, tiny, expected):
    with nodes.serve(tiny) as server, Client(server) as client:
        pids = server.rank_pids()
        nodes.cut()
        call = client.submit([5, 6], **SETTINGS)
        time.sleep(0.5)
        assert client.status().generated_tokens == 0
        nodes.mend()
        assert client.finish(call).bits == expected and server.rank_pids() == pids

        nodes.cut()
        call = client.submit([5, 6], **SETTINGS)
        wait_until(lambda: not nodes.processes("node-b"), 15)
        wait_until(lambda: "No route to host" in server.log)
        nodes.mend()
        assert client.finish(call).bits == expected
        assert hosts_of(server) == ["node-a", "node-b"]
    check_empty(nodes)


def test_the_example_with_its_own_mpirun(nodes, tiny, expected):
    nodes.hostfile.write_text("node-a slots=1\nnode-b slots=1\n")
    env = {**nodes.env, "PATH": f"{Path(ROUSE).parent}:{WORKER.parent}:{os.environ['PATH']}"}
    env |= {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    # The script takes the place of the words "rouse serve".
    script = f'shift 2; exec {ROOT}/deploy/own-mpirun 2 {nodes.hostfile} "$@"'
    before = [*nodes.on("node-a"), "sh", "-c", script, "sh"]
    with Server(tiny, *nodes.flags(), env=env, before=before) as server, Client(server) as client:
        assert hosts_of(server) == ["node-a", "node-b"]
        os.kill(server.rank_pids()[1], signal.SIGKILL)
        assert client.generate([5, 6], **SETTINGS).bits == expected
    check_empty(nodes)


def test_the_doctor_across_nodes(nodes):
    def doctor(*flags, **env):
        words = [*nodes.on("node-a"), ROUSE, "doctor", "-tp=3", "--device=cpu", *flags]
        env = {**os.environ, **nodes.env, **env}
        words.append(f"--hostfile={nodes.hostfile}")
        done = subprocess.run(words, env=env, capture_output=True, text=True, timeout=PATIENCE)
        assert done.returncode == ("FAULT" in done.stdout)
        check_empty(nodes)
        return done.stdout

    report = doctor()
    assert re.findall(r"^ok +MPI +(\S+): Open MPI", report, re.M) == ["node-a", "node-b"]
    assert re.search(r"^ok +rank 2 +node-b: cpu", report, re.M)
    assert re.search(r"^ok +all-reduce +MPI sums rightly over 3 ranks", report, re.M)

    report = doctor("--rank-timeout=5", OMPI_MCA_btl="self,vader")  # which cannot leave a node
    assert "FAULT" in report and "btl_tcp_if_include" in report
    nodes.cut()
    assert re.search(r"^FAULT +launch .*\n +to mend: .*`ssh HOST", doctor(), re.M)
