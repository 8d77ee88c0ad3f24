"""The shipped batch scripts, with srun and with mpirun, on a Slurm of the test's own."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest
from nodes import why_not
from server import PATIENCE, ROOT, ROUSE, Server, is_alive, wait_until
from slurm import Job, Slurm

GENERATE = ["generate", "--prompt-ids=5,6", "--seed=1", "--max-tokens=40", "--ignore-eos"]
LAUNCHERS = ["srun", "mpirun"]
ASK_FOR_MODELS = """
import json, sys, urllib.request
url, key = json.load(open(sys.argv[1]))["http"], open(sys.argv[2]).read().strip()
request = urllib.request.Request(url + "/v1/models", headers={"Authorization": "Bearer " + key})
print(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request).read().decode())
"""


@pytest.fixture(scope="module")
def slurm():
    with Slurm() as slurm:
        yield slurm


@pytest.fixture
def two(slurm):
    if not slurm.nodes:
        pytest.skip(why_not())
    return slurm


@pytest.fixture(scope="module")
def expected(tiny):
    with Server(tiny, "--threads=1") as server:
        return server.cli(*GENERATE)


def ranks_of(server, field):
    return [rank[field] for rank in server.status()["ranks"]]


def check_all_gone(pids):
    wait_until(lambda: not any(map(is_alive, pids)), 10)


def check_the_warning_drains(job, expected):
    """The request is open for certain, because a rank is held until the signal has come."""
    pids = ranks_of(job, "pid")
    os.kill(pids[-1], signal.SIGSTOP)
    client = job.start(*GENERATE)
    wait_until(lambda: job.status().get("running"))
    job.slurm.run("scancel", "--batch", "--signal=USR1", job.id)
    wait_until(lambda: "stopping once 1 open" in job.log)
    os.kill(pids[-1], signal.SIGCONT)
    assert client.communicate(timeout=PATIENCE)[0] == expected
    assert job.exit_code() == "0:0"
    assert not job.ready_file.exists() and not any(map(is_alive, pids))


def hidden_secret(job):
    """The ranks' secret. Neither `ps`, Slurm nor a log may show it, or the API key."""
    (secret,) = {psutil.Process(pid).environ()["ROUSE_JOB_SECRET"] for pid in ranks_of(job, "pid")}
    slurm = job.slurm
    shown = [
        "\n".join(" ".join(p.info["cmdline"] or []) for p in psutil.process_iter(["cmdline"])),
        slurm.run("scontrol", "--details", "show", "job", job.id),
        slurm.run("scontrol", "show", "step", job.id),
        (slurm.folder / "daemons.log").read_text(),
        job.ready_file.read_text(),
        job.cli("status", "--json"),
        job.log,
    ]
    assert len(secret) >= 16 and "rouse-worker --coordinator" in shown[0]
    assert not any(word in text for word in (secret, job.env["VLLM_API_KEY"]) for text in shown)
    return secret


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_the_script_for_one_node(slurm, tiny, expected, launcher):
    options = ["--gpus-per-node=2", f"--nodelist={slurm.first}"]
    with Job(slurm, options, "one-node.sbatch", tiny, "--launcher", launcher) as job:
        parents = [psutil.Process(pid).parent().name() for pid in ranks_of(job, "pid")]
        assert parents == ["slurmstepd" if launcher == "srun" else "mpirun"] * 2
        assert job.status()["worker_endpoint"].startswith("ipc://")  # so nothing is encrypted
        assert job.key_file.stat().st_mode & 0o077 == 0
        check_the_warning_drains(job, expected)


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_the_script_for_several_nodes(two, tiny, expected, launcher):
    options = ["--gpus-per-node=2"]
    with Job(two, options, "several-nodes.sbatch", tiny, "--launcher", launcher) as job:
        assert ranks_of(job, "host") == ["node-a", "node-a", "node-b", "node-b"]
        step = ["srun", f"--jobid={job.id}", "--overlap", "-N1", "-n1", "--nodelist=node-b"]
        answer = two.run(*step, sys.executable, "-c", ASK_FOR_MODELS, job.ready_file, job.key_file)
        assert json.loads(answer)["data"][0]["id"] == str(tiny)

        old, first_secret = ranks_of(job, "pid"), hidden_secret(job)
        os.kill(old[0], signal.SIGSTOP)
        os.kill(old[3], signal.SIGKILL)
        wait_until(lambda: "the ranks are back" in job.log)
        assert not any(map(is_alive, old)) and "(2 of" not in job.log
        assert hidden_secret(job) != first_secret and first_secret not in job.log
        check_the_warning_drains(job, expected)


@pytest.mark.parametrize("script", ["one-node.sbatch", "several-nodes.sbatch"])
def test_the_scripts_write_no_key_that_the_server_would_ignore(script, tmp_path):
    env = {"PATH": f"{os.path.dirname(ROUSE)}:{os.environ['PATH']}"}
    env |= {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "1"}
    for flags, files in ("--api-key-file=keys", []), ("--threads=1", ["rouse-7.key"]):
        words = ["bash", ROOT / "deploy" / script, flags, "--help"]
        subprocess.run(words, env=env, cwd=tmp_path, capture_output=True, check=True)
        assert os.listdir(tmp_path) == files


def serve(slurm, before, model, *flags):
    flags = [*slurm.nodes.flags(), *flags]
    return Server(model, *flags, env=slurm.env, before=[*slurm.on(), *before])


@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.parametrize("victim", ["coordinator", "launcher"])
def test_a_kill_leaves_not_even_a_frozen_rank(two, tiny, launcher, victim):
    """The allocation outlives the server, so it is not the job's end that clears them away."""
    before = ["salloc", "-N2", "sh", "-c", '"$@"; exec sleep 600', "sh"]
    with serve(two, before, tiny, "-tp=2", "--launcher", launcher) as server:
        assert ranks_of(server, "host") == ["node-a", "node-b"]
        coordinator, pids = psutil.Process(server.status()["pid"]), ranks_of(server, "pid")
        family = [coordinator, *coordinator.children(recursive=True)]
        family += [psutil.Process(pid).parent() for pid in pids]
        os.kill(pids[1], signal.SIGSTOP)
        family[victim == "launcher"].kill()
        try:
            check_all_gone(pids + [process.pid for process in family])
        finally:
            for sleeper in psutil.Process(server.process.pid).children():
                sleeper.kill()
            server.wait()
    two.await_idle()


def test_under_srun_a_lost_node_is_noticed_and_used_again(two, tiny, expected):
    """srun would not tell, and the ranks' timeout is minutes away."""
    with Job(two, ["--gpus-per-node=1"], "several-nodes.sbatch", tiny, "--launcher=srun") as job:
        old = ranks_of(job, "pid")
        two.nodes.cut()
        try:
            wait_until(lambda: "on node-b): it has died, or its connection broke" in job.log, 15)
            check_all_gone(old)
        finally:
            two.nodes.mend()
        assert job.cli(*GENERATE) == expected


def test_a_cancelled_job_leaves_nothing(two, tiny):
    """As at its time limit, all of its processes get SIGTERM at once."""
    with Job(two, ["--gpus-per-node=1"], "several-nodes.sbatch", tiny, "--launcher=srun") as job:
        pids = [job.ready["pid"], *ranks_of(job, "pid")]
        two.run("scancel", job.id)
        check_all_gone(pids)
        assert not job.ready_file.exists()


@pytest.mark.parametrize("launcher", LAUNCHERS)
def test_a_server_in_a_step_keeps_to_that_steps_node(two, tiny, expected, launcher):
    before = ["salloc", "-N2", "--mem-per-cpu=500", "srun", "-N1", "-n1", "--nodelist=node-b"]
    with serve(two, before, tiny, "-tp=2", "--launcher", launcher) as server:
        assert ranks_of(server, "host") == ["node-b", "node-b"]
        assert server.cli(*GENERATE) == expected
        server.cli("stop")
        assert server.wait() == 0


@pytest.mark.parametrize("launcher", ["srun", "auto"])
def test_a_server_on_a_login_node(two, tiny, expected, launcher):
    with serve(two, ["salloc", "--nodelist=node-b"], tiny, "--launcher", launcher) as server:
        assert ranks_of(server, "host") == ["node-b"]
        assert server.cli(*GENERATE) == expected
        server.cli("stop")
        assert server.wait() == 0


def test_srun_outside_an_allocation_makes_one(two, tiny, expected):
    flags = ["-tp=2", "--launcher=srun"]
    lost = serve(two, [], tiny, *flags)  # the node's name stands for 127.0.1.1
    assert lost.wait() == 1 and "give --worker-endpoint" in lost.log
    with serve(two, [], tiny, *flags, "--worker-endpoint=tcp://192.0.2.1:0") as server:
        assert server.cli(*GENERATE) == expected
    two.await_idle()


def test_ranks_that_fit_one_node_stay_on_it(two, tiny):
    with Job(two, ["--gpus-per-node=2"], "several-nodes.sbatch", tiny, "-tp=2") as job:
        assert ranks_of(job, "host") == ["node-a", "node-a"]
        assert job.status()["worker_endpoint"].startswith("ipc://")


def places_of(server):
    """Each rank's node, and how many GPUs Slurm has given it there."""
    counts = [
        psutil.Process(p).environ().get("SLURM_GPUS_ON_NODE") for p in ranks_of(server, "pid")
    ]
    return " ".join(
        f"{host[-1]}{n}" for host, n in zip(ranks_of(server, "host"), counts, strict=True)
    )


@pytest.mark.parametrize("launcher", LAUNCHERS)
@pytest.mark.parametrize(
    "gpus",
    ["--gpus=h100:4", "--gpus-per-node=2 --ntasks-per-gpu=1", "--gpus-per-task=1 --ntasks=4"],
)
def test_however_the_gpus_were_asked_for(two, tiny, launcher, gpus):
    """From the shell that salloc opens on a node, which is a step in name only."""
    before = ["salloc", "-N2", *gpus.split(), "srun", "--interactive", "--preserve-env"]
    with serve(two, before, tiny, "-tp=4", "--launcher", launcher) as server:
        assert places_of(server) == "a2 a2 b2 b2"
        server.cli("stop")
        assert server.wait() == 0


def test_a_login_node_knows_how_many_gpus_a_node_has(two, tiny):
    before = ["salloc", "--nodelist=node-a,node-b", "--gpus-per-node=2"]
    with serve(two, before, tiny, "-tp=2", "--launcher=srun") as server:
        assert places_of(server) == "a2 a2"
        server.cli("stop")
        assert server.wait() == 0


def test_nodes_with_unequal_gpus_are_refused_if_it_matters(two, tiny):
    before = ["salloc", "-N2", "--gpus=3"]
    refused = serve(two, before, tiny, "-tp=3")
    assert refused.wait() == 1
    assert "from 1 to 2 GPUs on a node, but 3 ranks need 2 on each" in refused.log
    with serve(two, before, tiny, "-tp=2", "--launcher=srun") as server:
        assert places_of(server) == "a1 b1"
        server.cli("stop")
        assert server.wait() == 0


def test_a_hostfile_holds_inside_an_allocation(two, tiny, tmp_path):
    hostfile = tmp_path / "hosts"
    hostfile.write_text("node-b slots=3\nnode-a slots=1\n")
    before = ["salloc", "-N2", "--gpus=4"]
    with serve(two, before, tiny, "-tp=4", f"--hostfile={hostfile}") as server:
        assert ranks_of(server, "host") == ["node-b", "node-b", "node-b", "node-a"]
        server.cli("stop")
        assert server.wait() == 0


def test_srun_on_every_node_gives_one_server_that_spans_them(two, tiny):
    with serve(two, ["srun", "-N2", "--gpus-per-node=1"], tiny, "-tp=2") as server:
        wait_until(lambda: "leave srun out" in server.log)
        assert places_of(server) == "a1 b1" and server.log.count("ranks: 1 on") == 1
        server.cli("stop")
        server.wait()


def test_the_doctor_in_an_allocation(two):
    doctor = ["salloc", "-N2", ROUSE, "doctor", "-tp=2", "--device=cpu", "--launcher=srun"]
    assert "MPI sums rightly over 2 ranks" in two.run(*doctor)
    report = two.run("env", "SLURM_MPI_TYPE=pmi2", *doctor, check=False)
    assert "FAULT" in report and "pmix" in report
