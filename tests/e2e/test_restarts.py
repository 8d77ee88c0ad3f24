"""Ranks that die or freeze are started again, and clients lose nothing."""

import os
import shutil
import signal
import subprocess

import psutil
import pytest
import torch
import weights
from models import edit_json, random_ids
from server import PATIENCE, WORKER, Server, is_alive, refusal, wait_until
from test_processes import LONG_CONTEXT, MPIRUN, check_all_gone, descendants, start_endless
from web import Web
from weights import FLAGS, PROMPT, SETTINGS, probe, read_tensors, write_folder
from wire import Client, pb

LONG = {**SETTINGS, "max_tokens": 600, "n": 2, "prompt_logprobs": 1, "repetition_penalty": 1.1}


def strike(client, rank=-1, how=signal.SIGKILL):
    pid = client.status().ranks[rank].pid
    os.kill(pid, how)
    return pid


def await_restart(client, count):
    def is_back():
        lifecycle = client.status().lifecycle
        return lifecycle.restarts == count and not lifecycle.restarting and lifecycle

    return wait_until(is_back)


def restart(client):
    count = client.status().lifecycle.restarts
    strike(client)
    return await_restart(client, count + 1)


@pytest.mark.parametrize(
    ("variant", "ranks", "how"),
    [
        ("llama", 1, signal.SIGKILL),
        ("llama", 1, signal.SIGSTOP),
        ("nemotron_h", 3, signal.SIGKILL),
        ("llama", 2, signal.SIGSTOP),
    ],
)
def test_a_stream_goes_on_with_the_same_bits(small_model, variant, ranks, how):
    flags = [*FLAGS, f"-tp={ranks}", f"--rank-timeout={4 if how == signal.SIGSTOP else 300}"]
    with Server(small_model(variant), *flags) as server, Client(server) as client:
        expected, family = client.generate(PROMPT, **LONG).bits, descendants(server)
        victim = client.status().ranks[-1].pid
        call = client.await_reply(client.submit(PROMPT, **LONG))
        os.kill(victim, how)
        newcomer = client.submit(PROMPT, **LONG)
        assert client.finish(call).bits == client.finish(newcomer).bits == expected
        assert client.status().lifecycle.restarts == 1
        assert "restarting the ranks (1 of 10)" in server.log
        check_all_gone(family)


def test_health_follows_an_idle_rank_that_freezes(tiny):
    with Server(tiny, *FLAGS, "--rank-timeout=4") as server, Client(server) as client:
        web, before = Web(server), probe(client)
        assert web.send("/health").status == 200
        victim = strike(client, how=signal.SIGSTOP)
        wait_until(lambda: web.send("/health").status == 503)
        assert web.send("/liveness").status == 200
        await_restart(client, 1)
        assert web.send("/health").status == 200 and not is_alive(victim)
        assert web.metric("rank_restarts_total") == 1
        assert probe(client) == before


def test_past_the_bound_every_client_gets_an_error(tiny):
    flags = ["-tp=2", "--max-restarts=1", *LONG_CONTEXT]
    with Server(tiny, *flags) as server, Client(server) as client:
        calls = [start_endless(client), start_endless(client)]
        restart(client)
        family = descendants(server)
        strike(client)
        for call in calls:
            assert "after --max-restarts 1" in client.finish(call, pb.UNAVAILABLE).message
        assert server.wait(10) == 1
        check_all_gone(family)


@pytest.mark.parametrize("level", [1, 2])
def test_a_sleeping_group_comes_back_asleep(tiny, versions, level):
    with Server(tiny, *FLAGS, "-tp=2") as server, Client(server) as client:
        client.command("Reload", folder=versions[1].folder, weight_version="b")
        asleep = client.command("Sleep", level=level).lifecycle
        waiting = client.submit(PROMPT, **SETTINGS) if level == 1 else None
        back = restart(client)
        asleep.restarts = 1
        assert back == asleep
        assert (client.command("Wake").lifecycle.missing_tensors > 0) == (level == 2)
        if level == 2:
            client.command("Reload", folder=versions[1].folder)
        assert (client.finish(waiting).bits if waiting else probe(client)) == versions[1].bits


def assert_missing(client):
    call = client.finish(client.submit(PROMPT), pb.FAILED_PRECONDITION)
    assert "the weights are missing" in call.message and "restart" in call.message


def test_a_trainers_weights_come_back_missing(tiny, versions):
    with Server(tiny, *FLAGS, "-tp=2") as server, Client(server) as client:
        name = "model.norm.weight"
        weights.update(client, {name: versions[1].tensors[name]})
        assert restart(client).missing_tensors == len(versions[1].tensors)
        assert_missing(client)
        weights.update(client, versions[1].tensors)
        assert probe(client) == versions[1].bits

        client.command("Reload")
        assert restart(client).missing_tensors == 0
        assert probe(client) == versions[0].bits


@pytest.mark.parametrize("harm", ["replaced", "deleted", "the start's replaced"])
def test_a_folder_that_has_changed_is_not_served(tiny, versions, harm, tmp_path):
    folder = write_folder(tmp_path / "model", versions[1].tensors, tiny)
    start = folder if "start" in harm else tiny
    with Server(start, *FLAGS) as server, Client(server) as client:
        if start == tiny:
            client.command("Reload", folder=str(folder))
        restart(client)
        assert probe(client) == versions[1].bits
        shutil.rmtree(folder)
        if harm != "deleted":
            write_folder(folder, versions[0].tensors, tiny)
        restart(client)
        assert_missing(client)
        assert "cannot be loaded again" in server.log


def test_a_config_that_has_changed_ends_the_server(tiny, tmp_path):
    folder = shutil.copytree(tiny, tmp_path / "model")
    with Server(folder, *FLAGS) as server, Client(server) as client:
        edit_json(folder / "config.json", rms_norm_eps=1e-3)
        strike(client)
        assert server.wait(10) == 1 and "has changed in its rms_norm_eps" in server.log


def test_a_trainers_scales_are_not_taken_for_the_starts(tiny, tmp_path):
    tensors, name = read_tensors(tiny), "model.layers.0.mlp.up_proj"
    tensors[f"{name}.weight"] = tensors[f"{name}.weight"].to(torch.float8_e4m3fn)
    write_folder(tmp_path, tensors | {f"{name}.weight_scale": torch.ones(1)}, tiny)
    with Server(tmp_path, *FLAGS) as server, Client(server) as client:
        weights.update(client, {f"{name}.weight_scale": torch.full([1], 2.0)})
        restart(client)
        assert weights.update(client, tensors).lifecycle.missing_tensors == 1


@pytest.mark.parametrize("written", [False, True])
def test_an_open_update_is_broken_off(tiny, versions, written):
    with Server(tiny, *FLAGS, "-tp=2") as server, Client(server) as client:
        update = weights.Update(client, versions[1].tensors)
        update.write(["model.norm.weight"] if written else [])
        restart(client)
        assert "restarted" in client.finish(update.lease, pb.ABORTED).message
        client.refusal(pb.ABORTED, "FinishUpdate", update_id=update.id)
        if written:
            assert_missing(client)
        else:
            assert probe(client) == versions[0].bits


@pytest.mark.parametrize("method", ["Reload", "Sleep", "Digest"])
def test_a_command_that_was_running_starts_again(tiny, versions, method):
    fields = {"Reload": {"folder": versions[1].folder}, "Sleep": {"level": 1}, "Digest": {}}[method]
    with Server(tiny, *FLAGS, "-tp=2") as server, Client(server) as client:
        victim = strike(client, how=signal.SIGSTOP)
        call, queued = client.start_command(method, **fields), client.start_command("Wake")
        client.status()
        os.kill(victim, signal.SIGKILL)
        assert client.finish(call).replies[0].lifecycle.restarts == 1
        client.finish(queued)
        assert probe(client) == versions[method == "Reload"].bits


def test_a_stop_during_a_restart_lets_requests_finish(tiny):
    with Server(tiny, *FLAGS, "-tp=2") as server, Client(server) as client:
        victim = strike(client, how=signal.SIGSTOP)
        call = client.submit(random_ids(20), max_tokens=5, ignore_eos=True)
        os.kill(victim, signal.SIGKILL)
        wait_until(lambda: client.status().lifecycle.restarts == 1)
        server.process.terminate()
        assert len(client.finish(call).sample.ids) == 5
        assert server.wait() == 0


def test_a_start_may_take_longer_than_a_step(tiny, tmp_path):
    slow = tmp_path / "worker"
    slow.write_text(f'#!/bin/sh\nsleep 1\nexec {WORKER} "$@"\n')
    slow.chmod(0o755)
    flags, env = [*FLAGS, "--rank-timeout=0.3"], {"ROUSE_WORKER": str(slow)}
    assert "0.5 s (--start-timeout)" in refusal(tiny, *flags, "--start-timeout=0.5", env=env)
    with Server(tiny, *flags, env=env) as server, Client(server) as client:
        strike(client)
        wait_until(lambda: "the ranks are back" in server.log)
        assert "has not started" not in server.log


def test_ranks_that_the_user_starts_in_a_loop(tiny, versions, tmp_path):
    endpoint = f"ipc://{tmp_path}/ranks"
    command = [*MPIRUN, "-n", "2", WORKER, "--coordinator", endpoint]
    loop = ["sh", "-c", 'for turn in 1 2 3 4 5; do "$@" && break; done', "sh", *command]
    flags = ["-tp=2", "--launcher=none", f"--worker-endpoint={endpoint}", "--max-restarts=1"]
    with subprocess.Popen(loop) as ranks:
        with Server(tiny, *FLAGS, *flags) as server, Client(server) as client:
            restart(client)
            assert probe(client) == versions[0].bits
        assert ranks.wait(PATIENCE) == 0


def test_a_frozen_launcher_is_replaced_with_its_ranks(tiny, versions):
    with Server(tiny, *FLAGS, "-tp=2") as server, Client(server) as client:
        family = descendants(server)
        os.kill(psutil.Process(strike(client, 0, signal.SIGSTOP)).ppid(), signal.SIGSTOP)
        restart(client)
        assert probe(client) == versions[0].bits
        check_all_gone(family)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_a_stop_does_not_wait_for_launches_that_fail(tiny, tmp_path, how):
    worker = tmp_path / "worker"
    worker.symlink_to(WORKER)
    with Server(tiny, env={"ROUSE_WORKER": str(worker)}) as server, Client(server) as client:
        worker.unlink()
        worker.symlink_to(shutil.which("false"))
        strike(client)
        wait_until(lambda: client.status().lifecycle.restarts >= 3)
        call = client.submit(PROMPT)
        wait_until(lambda: client.status().waiting == 1)
        server.process.send_signal(how)
        client.finish(call, pb.UNAVAILABLE)
        assert server.wait() == (how == signal.SIGTERM)  # whose drain the next failure ends
