"""vLLM's control routes, as trainers call them."""

import json

import pytest
from server import Server, wait_until
from web import Web, events_of, strict
from weights import FLAGS, PROMPT

ASK = {"max_tokens": 8, "ignore_eos": True, "seed": 1, "logprobs": 1, "return_token_ids": True}
LONG = {"prompt": PROMPT, "max_tokens": 900, "ignore_eos": True, "return_token_ids": True, "n": 8}


@pytest.fixture
def web(controlled, controlled_server):
    return Web(controlled_server)


def post(web, path, body=b""):
    return web.json(path, body)


def bits(web):
    choice = web.complete(PROMPT, **ASK)
    return choice["token_ids"], choice["logprobs"]


def start_long(web, controlled, **options):
    tokens = controlled.status().generated_tokens
    response = web.send("/v1/completions", {**LONG, "stream": True}, **options)
    wait_until(lambda: controlled.status().generated_tokens > tokens)
    return response


def last_choices(response):
    choices = [event["choices"][0] for event in events_of(response.read())]
    return [choice for choice in choices if choice["finish_reason"]]


def test_the_colocated_cycle(web, controlled, versions):
    old, ranks = bits(web), len(controlled.status().ranks)
    assert web.json("/get_world_size?include_dp=true") == {"world_size": ranks}
    config = web.json("/server_info?config_format=json")["vllm_config"]
    assert config["weight_transfer_config"] and config["lora_config"] is None
    assert config["model_config"]["return_sampling_mask"] is False

    asleep = post(web, "/sleep?level=2")
    assert (asleep["status"], asleep["level"]) == ("sleeping", 2)
    assert asleep["freed_bytes"] > 0 < asleep["remaining_bytes"]
    assert web.json("/is_sleeping") == {"is_sleeping": True}
    assert web.metric("engine_sleep_state", sleep_state="discard_all") == 1
    assert web.metric("engine_sleep_state", sleep_state="awake") == 0
    assert web.read("/health") == web.read("/liveness") == b""
    reload = {"method": "reload_weights", "kwargs": {"weights_path": versions[1].folder}}
    assert "wake them first" in web.error(409, "/collective_rpc", reload)["message"]

    assert post(web, "/wake_up?tags=weights")["status"] == "sleeping"
    assert web.json("/is_sleeping") == {"is_sleeping": True}
    loaded = post(web, "/collective_rpc", reload)
    assert loaded["results"] == [None] * ranks
    assert (loaded["tensors_written"], loaded["tensors_kept"]) == (len(versions[1].tensors), 0)
    assert post(web, "/wake_up?tags=kv_cache&tags=scheduling")["status"] == "awake"
    assert web.json("/is_sleeping") == {"is_sleeping": False}
    new = bits(web)
    assert new != old

    post(web, "/update_weights?weight_version=1", {"weight_dir": versions[0].folder})
    assert (bits(web), web.json("/weight_info")) == (old, {"weight_version": "1"})
    web.error(400, "/collective_rpc", {**reload, "kwargs": {"weights_path": "/no/such/folder"}})
    post(web, "/collective_rpc", {"method": "reload_weights", "args": [], "timeout": None})
    assert bits(web) == new
    post(web, "/collective_rpc", {**reload, "kwargs": {"weights_path": versions[0].folder}})
    assert bits(web) == old
    assert post(web, "/release_kv_cache_memory")["status"] == "kv_cache_released"
    assert web.metric("engine_sleep_state", sleep_state="weights_offloaded") == 0
    post(web, "/wake_up")
    assert post(web, "/sleep", {"level": 0}) == {"status": "sleeping", "level": 0}


def test_prime_rls_cycle_says_which_version_made_each_token(web, controlled, versions):
    renamed = post(web, "/update_weight_version", {"new_version": 'o"ld\n'})
    assert renamed == {"success": True, "new_version": 'o"ld\n'}
    response = start_long(web, controlled)
    assert post(web, "/pause?mode=keep&clear_cache=False") == {"status": "paused"}
    assert web.json("/is_paused") == {"is_paused": True}
    assert post(web, "/update_weights", {"weight_dir": versions[1].folder})["status"] == "ok"
    new = web.json("/weight_info")["weight_version"]
    assert post(web, "/resume") == {"status": "resumed"}

    choices = [(e["weight_version"], e["choices"][0]) for e in events_of(response.read())]
    first = [(version, choice) for version, choice in choices if choice["index"] == 0]
    cut = sum(len(choice["token_ids"]) for version, choice in first if version != new)
    assert first[-1][1]["weight_versions"] == [
        {"version": 'o"ld\n', "start": 0, "end": cut},
        {"version": new, "start": cut, "end": 900},
    ]
    for path, body in [
        ("/v1/completions", {"prompt": PROMPT, "max_tokens": 1}),
        ("/inference/v1/generate", {"token_ids": PROMPT, "sampling_params": {"max_tokens": 1}}),
    ]:
        reply = web.json(path, body)
        assert reply["weight_version"] == new
        assert reply["choices"][0]["weight_versions"] == [{"version": new, "start": 0, "end": 1}]


def test_abort_ends_requests_with_what_they_have(web, controlled):
    one = start_long(web, controlled, headers={"X-Request-Id": "one"})
    post(web, "/pause?mode=keep")
    two = web.send("/v1/completions", {**LONG, "stream": True, "request_id": "two"})
    with web.connect() as plain:
        data = json.dumps(LONG).encode()
        plain.sendall(
            b"POST /v1/completions HTTP/1.0\r\nContent-Length: %d\r\n\r\n%b" % (len(data), data)
        )
        wait_until(lambda: controlled.status().waiting == 24)
        aborted = web.metric("request_success_total", finished_reason="abort")

        assert post(web, "/abort_requests", {"request_ids": ["none", "one"]})["aborted"] == 1
        assert (
            post(web, "/inference/v1/abort_requests", {"request_ids": ["cmpl-two"]})["aborted"] == 1
        )
        assert post(web, "/abort_requests", {}) == {"status": "aborted", "aborted": 1}
        body = strict(plain.makefile("rb").read().partition(b"\r\n\r\n")[2])
    for choices in (last_choices(one), last_choices(two), body["choices"]):
        assert [choice["finish_reason"] for choice in choices] == ["abort"] * 8
    assert body["usage"]["completion_tokens"] == 0
    assert web.metric("request_success_total", finished_reason="abort") == aborted + 24


def test_the_older_way_to_wait(web, controlled):
    response = start_long(web, controlled)
    post(web, "/pause?wait_for_inflight_requests=1")
    assert {choice["finish_reason"] for choice in last_choices(response)} == {"length"}


def test_the_prefix_cache_can_be_reset(web, controlled):
    bits(web)
    for query, hits in [(None, 64), ("", 0), ("?reset_running_requests=true&reset_external=0", 0)]:
        if query is not None:
            assert post(web, "/reset_prefix_cache" + query) == {"success": True}
        assert controlled.generate(PROMPT, max_tokens=1).usage.cached_tokens == hits


def test_the_weight_checker(web, versions):
    baseline = post(web, "/weight_checker", {"action": "checksum"})["checksums"]
    assert set(baseline) == set(versions[0].tensors)
    compare = {"action": "compare", "baseline": baseline}
    assert post(web, "/weight_checker", {"action": "reset"}) == {"status": "reset"}
    assert post(web, "/weight_checker", compare) == {"match": False, "mismatches": sorted(baseline)}
    web.error(503, "/v1/completions", {"prompt": PROMPT})
    post(web, "/collective_rpc", {"method": "reload_weights"})
    assert post(web, "/weight_checker", compare) == {"match": True, "mismatches": []}

    post(web, "/start_weight_update", {"is_checkpoint_format": True})
    finish = {"weight_version": "7", "baseline": {**baseline, "extra": "0"}}
    for reply in [post(web, "/finish_weight_update", finish) for _ in range(2)]:
        assert (reply["weight_version"], reply["mismatches"]) == ("7", ["extra"])
        assert (reply["tensors_written"], reply["tensors_kept"]) == (0, len(baseline))


def test_an_update_that_lost_a_part_cannot_be_finished(web):
    old = bits(web)
    for status, part in [(400, {"names": ["a"]}), (409, {"names": [], "shapes": []})]:
        post(web, "/start_weight_update")
        web.error(status, "/update_weights", {"update_info": part})
        web.error(409, "/finish_weight_update", b"")
        assert bits(web) == old


JOIN = {"master_address": "127.0.0.1", "master_port": 1, "rank_offset": 1, "world_size": 3}


def test_bad_commands_are_refused_by_name(web):
    old = bits(web)
    for path, body, words in [
        ("/sleep?level=3", b"", "level"),
        ("/sleep?level=deep", b"", "level"),
        ("/sleep?levl=2", b"", "levl"),
        ("/sleep?level", b"", "query"),
        ("/sleep?mode=%ff", b"", "query"),
        ("/sleep", b"level=2", "JSON"),
        ("/pause?mode=soft", b"", "mode"),
        ("/pause?clear_cache=maybe", b"", "clear_cache"),
        ("/wake_up?tags=weight", b"", "tags"),
        ("/wake_up", {"tags": [1]}, "tags"),
        ("/abort_requests", {"request_ids": "one"}, "request_ids"),
        ("/collective_rpc", {}, "method"),
        ("/collective_rpc", {"method": "load_lora"}, "load_lora"),
        ("/collective_rpc", {"method": "reload_weights", "args": ["/a"]}, "args"),
        ("/collective_rpc", {"method": "reload_weights", "kwargs": {"path": "/a"}}, "path"),
        ("/update_weights", {"weight_dir": "/no/such/folder"}, "/no/such/folder"),
        ("/update_weights", {"weight_dir": "a\0b"}, "weight_dir"),
        ("/update_weights", {}, "update_info"),
        ("/update_weights", {"update_info": {"ipc_handles_pickled": "gA=="}}, "rouse_client"),
        ("/start_weight_update", {"is_checkpoint_format": False}, "is_checkpoint_format"),
        ("/init_weight_transfer_engine", {}, "init_info"),
        ("/init_weight_transfer_engine", {"init_info": {**JOIN, "world_size": 1}}, "world_size"),
        ("/init_weight_transfer_engine", {"init_info": {"nccl_unique_id_b64": "AA=="}}, "128"),
        ("/update_weight_version", {"new_version": "v" * 257}, "256"),
        ("/weight_checker", {"action": "compare"}, "baseline"),
    ]:
        assert words in web.error(400, path, body)["message"], path
    web.error(405, "/sleep")
    web.error(403, "/sleep", b"", headers={"Origin": "https://example.org"})
    assert bits(web) == old


def test_commands_and_questions_need_the_key(tiny):
    with Server(tiny, *FLAGS, "--api-key=secret") as server:
        web = Web(server)
        web.error(401, "/sleep", b"")
        web.error(401, "/is_sleeping")
        key = {"Authorization": "Bearer secret"}
        assert web.json("/is_sleeping", headers=key) == {"is_sleeping": False}
        web.json("/sleep", b"", headers=key)
        assert web.json("/is_sleeping", headers=key) == {"is_sleeping": True}
