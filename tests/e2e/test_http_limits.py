"""HTTP clients that crowd, leave, stall or send too much; keys, addresses, metrics and stopping."""

import asyncio
import contextlib
import json
import os
import resource
import select
import signal
import socket
import struct
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from models import save_model
from server import PATIENCE, Server, is_alive, refusal, wait_until
from speaking import add_tokenizer
from web import Web, error_of, events_of, raw_request, response_from
from wire import Client, pb

COMPLETIONS = "/v1/completions"
ENDLESS = {"prompt": [5], "max_tokens": None, "ignore_eos": True}
# Each token takes some 10 kB to report.
WORDY = {"logprobs": 300, "return_tokens_as_token_ids": True, "ignore_eos": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    save_model(folder, "mistral", max_position_embeddings=262144, num_hidden_layers=1)
    add_tokenizer(folder, "{{ messages[0].content }}")
    return folder


@pytest.fixture(scope="module")
def shared(folder):
    with Server(folder, "--max-logprobs=-1", "--max-num-seqs=1024") as server:
        yield Web(server)


def is_idle(web):
    return web.metric("num_requests_running") == web.metric("kv_cache_usage_perc") == 0


@pytest.fixture
def web(shared):
    yield shared
    wait_until(lambda: is_idle(shared))


def start(web, body):
    connection = web.connect()
    connection.sendall(raw_request(COMPLETIONS, body))
    return connection


def test_a_thousand_streams_at_once(web):
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 4096), most))
    prompts = [[5 + i % 250, 5 + i // 250] for i in range(1000)]
    settings = {"max_tokens": 12, "seed": 1, "ignore_eos": True, "return_token_ids": True}
    expected = web.json(COMPLETIONS, {"prompt": prompts, **settings})["choices"]
    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(web.connect()) for _ in prompts]
        for connection, prompt in zip(connections, prompts, strict=True):
            body = {"prompt": prompt, "stream": True, **settings}
            connection.sendall(raw_request(COMPLETIONS, body))
        for connection, whole in zip(connections, expected, strict=True):
            chunks = [e["choices"][0] for e in events_of(response_from(connection).read())]
            assert chunks[0]["prompt_token_ids"] == whole["prompt_token_ids"]
            assert [id for chunk in chunks for id in chunk["token_ids"]] == whole["token_ids"]


def test_the_asyncio_client_cancels(web):
    async def read_one_chunk():
        async with openai.AsyncOpenAI(base_url=web.openai.base_url, api_key="x") as client:
            stream = await client.completions.create(
                model="",
                prompt=[5],
                max_tokens=200000,
                stream=True,
                extra_body={"ignore_eos": True},
            )
            async with stream:
                return await anext(stream)

    assert asyncio.run(read_one_chunk()).choices[0].finish_reason is None


@pytest.mark.parametrize("way", ["close", "reset", "pipelined"])
@pytest.mark.parametrize("stream", [False, True], ids=["plain", "stream"])
def test_a_client_that_leaves_frees_its_blocks_within_two_steps(web, stream, way):
    aborted = web.metric("request_success_total", finished_reason="abort")
    with start(web, ENDLESS | {"stream": stream, "n": 2}) as connection:
        wait_until(lambda: web.metric("num_requests_running") == 2)
        if way == "reset":
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        if way == "pipelined":
            connection.sendall(b"GET /health HTTP/1.1\r\n\r\n")
    # A later request is answered no sooner than the server hears of the leaving.
    steps = web.metric("iteration_tokens_total_count")
    wait_until(lambda: is_idle(web))
    assert web.metric("request_success_total", finished_reason="abort") == aborted + 2
    assert way == "pipelined" or web.metric("iteration_tokens_total_count") <= steps + 2


def test_a_client_that_stops_reading_loses_only_its_stream(web):
    with start(web, ENDLESS | WORDY | {"stream": True, "n": 16}) as connection:
        wait_until(lambda: not is_idle(web))
        assert web.complete([5], max_tokens=50, ignore_eos=True)["finish_reason"] == "length"
        wait_until(lambda: is_idle(web))
        data = response_from(connection).read()
    assert len(data) < 80 << 20
    (last,) = events_of(data[data.rindex(b'data: {"error"') :])
    assert (last["error"]["code"], "unread" in last["error"]["message"]) == (429, True)


def test_one_connection_serves_requests_sent_ahead_and_in_chunks(web):
    body = json.dumps({"prompt": "chunked"}).encode()
    chunked = b"POST /tokenize HTTP/1.1\r\nTransfer-Encoding: chunked\r\nConnection: close\r\n\r\n"
    chunked += b"".join(b"1\r\n%c\r\n" % byte for byte in body) + b"0\r\n\r\n"
    with web.connect() as connection:
        ahead = raw_request(COMPLETIONS, {"prompt": "a", "stream": True, "min_tokens": 16})
        connection.sendall(ahead + raw_request(COMPLETIONS, {"prompt": 1}) + chunked)
        data = connection.makefile("rb").read()
    assert [part[:3] for part in data.split(b"HTTP/1.1 ")[1:]] == [b"200", b"400", b"200"]
    assert data.count(b'"text"') == 16
    assert b'"count":8' in data


def test_a_stream_over_http_1_0(web):
    with web.connect() as connection:
        request = raw_request(COMPLETIONS, {"prompt": "a", "stream": True, "min_tokens": 16})
        connection.sendall(request.replace(b"HTTP/1.1", b"HTTP/1.0\r\nConnection: Keep-Alive"))
        assert len(events_of(response_from(connection).read())) == 16


def test_small_requests_pass_large_ones(web):
    large = {"prompt": "ab " * 3_500_000}
    with ThreadPoolExecutor(3) as threads:
        replies = [threads.submit(web.error, 400, COMPLETIONS, large) for _ in range(3)]
        while not all(reply.done() for reply in replies):
            web.read("/health")
            assert web.json("/tokenize", {"prompt": "ab"})["count"] == 3
    assert all("10500001 tokens" in reply.result()["message"] for reply in replies)


def test_a_body_past_the_limit(web):
    assert "64 MiB" in web.error(413, COMPLETIONS, b" " * ((64 << 20) + 1))["message"]
    for extra in "", "Expect: 100-continue\r\n":
        with web.connect() as connection:
            head = f"POST /tokenize HTTP/1.1\r\nContent-Length: {10**12}\r\n{extra}\r\n"
            connection.sendall(head.encode())
            error_of(response_from(connection), 413)


def test_large_bodies_that_never_finish(web):
    part = f"POST /tokenize HTTP/1.1\r\nContent-Length: {64 << 20}\r\n\r\n".encode() + bytes(
        60 << 20
    )
    with contextlib.ExitStack() as stack:
        connections = [stack.enter_context(web.connect()) for _ in range(18)]
        for connection in connections:
            connection.sendall(part)
        (refused, *_), _, _ = select.select(connections, [], [], PATIENCE)
        assert "large bodies" in error_of(response_from(refused), 429)["message"]
        assert web.json("/tokenize", {"prompt": "a"})["count"] == 2


def test_a_large_reply_and_one_too_large(web):
    body = {"prompt": [[5] * 300] * 2, "max_tokens": 0, "prompt_logprobs": 300}
    for choice in web.json(COMPLETIONS, body)["choices"]:
        assert {len(position) for position in choice["prompt_logprobs"][1:]} <= {300, 301}
    steps = web.metric("iteration_tokens_total_count")
    assert "2048 MiB" in web.error(400, COMPLETIONS, body | {"n": 1000})["message"]
    assert web.metric("iteration_tokens_total_count") == steps


def test_a_client_may_leave_while_the_coordinator_is_the_slowest_part(web):
    before = web.metric("prompt_tokens_total")
    body = {"prompt": [[5] * 500] * 200, "max_tokens": 0, "prompt_logprobs": 300}
    with start(web, body):
        wait_until(lambda: web.metric("prompt_tokens_total") > before)
    wait_until(lambda: is_idle(web))
    assert web.metric("prompt_tokens_total") - before < 100 * 500


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b'{"a":' + b"[" * 100_000, "nested more than 128"),
        (b'{"prompt":[' + b"[]," * 1_000_000 + b"[]]}", "lists and objects"),
        (b'{"prompt":[' + b"5," * 12_000_000 + b"5]}", "12000000 values"),
    ],
    ids=["depth", "lists", "values"],
)
def test_a_body_of_too_many_parts(web, body, words):
    assert words in web.error(400, COMPLETIONS, body)["message"]


def test_brackets_in_text_are_text(web):
    assert web.json("/tokenize", {"prompt": '\\"[{' * 500})["count"] == 2001


@pytest.mark.parametrize(
    "data",
    [b"hello\r\n\r\n", b"\x16\x03\x01\n\n", b"GET / HTTP/1.1\r\nX: " + b"x" * 70000 + b"\r\n\r\n"],
    ids=["words", "tls", "headers"],
)
def test_what_is_not_http_gets_json_too(web, data):
    with web.connect() as connection:
        connection.sendall(data)
        error_of(response_from(connection), 400)


def test_the_limits_on_connections_and_the_queue(folder):
    flags = ["--max-connections=3", "--max-open-seqs=4", "--max-num-seqs=1"]
    with Server(folder, *flags) as server, Client(server) as client:
        web = Web(server)
        assert "holds 4" in web.error(400, COMPLETIONS, {"prompt": "a", "n": 5})["message"]
        with start(web, ENDLESS | {"n": 3}):
            wait_until(lambda: client.status().waiting == 2)
            assert "queue is full" in web.error(429, COMPLETIONS, {"prompt": ["a", "b"]})["message"]
            client.finish(client.submit([5], n=2), pb.RESOURCE_EXHAUSTED)
            with web.connect(), web.connect():
                assert "--max-connections" in web.error(429, "/health")["message"]
                with pytest.raises(openai.RateLimitError):
                    web.openai.completions.create(model="", prompt="a" * 5_000_000)
        wait_until(lambda: client.status().running == 0)
        assert len(web.json(COMPLETIONS, {"prompt": "a", "n": 4})["choices"]) == 4


def test_few_descriptors_mean_fewer_connections(folder):
    with (
        Server(folder, before=["prlimit", "--nofile=400"]) as server,
        contextlib.ExitStack() as stack,
    ):
        web = Web(server)
        for _ in range(500):
            stack.enter_context(web.connect())
        assert "204 connections" in web.error(429, "/health")["message"]
        assert server.status()["state"] == "SERVING"


@pytest.mark.parametrize("in_environment", [False, True])
def test_api_keys_guard_the_openai_routes(folder, in_environment):
    flags, env = ["--api-key", "first", "second"], {}
    if in_environment:
        flags, env = [], {"VLLM_API_KEY": "second"}
    with Server(folder, *flags, env=env) as server:
        web = Web(server)
        web.error(401, "/inference/v1/generate", {})
        for key in "secon", "seconds", "none":
            with pytest.raises(openai.AuthenticationError):
                web.openai.with_options(api_key=key).models.list()
        assert web.openai.with_options(api_key="second").models.list().data
        web.read("/health")
        info = web.read("/server_info", headers={"Authorization": "Bearer second"})
        assert "second" not in server.log + info.decode()


def test_a_unix_socket(folder, tmp_path):
    path = tmp_path / "http"
    with socket.socket(socket.AF_UNIX) as stale:
        stale.bind(str(path))
    with Server(folder, "--uds", path), socket.socket(socket.AF_UNIX) as connection:
        assert "in use" in refusal(folder, "--uds", path)
        connection.connect(str(path))
        connection.sendall(raw_request("/tokenize", {"prompt": "a"}))
        assert response_from(connection).status == 200
    assert not path.exists()


def test_the_port_is_taken_at_once_and_opens_when_ready(folder):
    with socket.create_server(("127.0.0.1", 0)) as holder:
        port = holder.getsockname()[1]
        assert "in use" in refusal(folder, "--port", port)
    server = Server(folder, "--port", port, "--launcher=none")
    try:
        wait_until(lambda: "waiting for the ranks" in server.log)
        assert "in use" in refusal(folder, "--port", port)
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", port))
    finally:
        server.process.terminate()
        server.wait()
    for _ in range(2):  # the second meets the closed connections of the first
        with Server(folder, "--port", port, "--host=localhost") as server:
            Web(server).read("/health")


def test_metrics(folder):
    name = 'a "model"\\\nof ours'
    with Server(folder, "--served-model-name", name) as server:
        web = Web(server)
        body = {"prompt": [5] * 40, "max_tokens": 7, "ignore_eos": True}
        web.json(COMPLETIONS, body | {"n": 2})
        web.json(COMPLETIONS, body | {"logit_bias": {"9": 100}, "stop_token_ids": [9]})
        assert {(s.labels["model_name"], s.labels["engine"]) for s in web.samples()} == {
            (name, "0")
        }
        for metric, value in {
            "prompt_tokens_total": 80,
            "generation_tokens_total": 15,
            "prefix_cache_queries_total": 80,
            "prefix_cache_hits_total": 32,
            "num_preemptions_total": 0,
            "time_to_first_token_seconds_count": 3,
            "inter_token_latency_seconds_count": 12,
            "request_prompt_tokens_sum": 120,
            "request_generation_tokens_sum": 15,
            "request_max_num_generation_tokens_sum": 8,
        }.items():
            assert web.metric(metric) == value, metric
        for reason, count in {"length": 2, "stop": 1, "abort": 0}.items():
            assert web.metric("request_success_total", finished_reason=reason) == count
        for bound, count in {"1.0": 1, "5.0": 1, "10.0": 3, "+Inf": 3}.items():
            assert web.metric("request_generation_tokens_bucket", le=bound) == count
        blocks = server.status()["total_blocks"]
        assert web.metric("cache_config_info", num_gpu_blocks=str(blocks), block_size="16") == 1
        stages = [
            web.metric(f"request_{s}_time_seconds_sum") for s in ("queue", "prefill", "decode")
        ]
        assert min(stages) >= 0
        assert 0 < sum(stages) <= web.metric("e2e_request_latency_seconds_sum") < PATIENCE

        with start(web, ENDLESS):
            wait_until(lambda: "1 running, 0 waiting; KV cache" in server.log)
            assert 0 < web.metric("kv_cache_usage_perc") < 1


def test_a_stop_lets_a_slow_reader_have_all_of_its_reply(folder):
    with Server(folder, "--max-logprobs=-1") as server:
        web, family = Web(server), server.rank_pids()
        with start(web, {"prompt": [5], "max_tokens": 2000, "stream": True, **WORDY}) as connection:
            response = response_from(connection)
            server.process.send_signal(signal.SIGTERM)
            wait_until(lambda: web.send("/health").status == 503)
            assert "stopping" in web.error(503, COMPLETIONS, {"prompt": "a"})["message"]
            wait_until(lambda: not any(map(is_alive, family)))
            assert len(events_of(response.read())) == 2000
        assert server.wait() == 0


def test_without_restarts_a_dead_rank_is_an_error_for_every_client(folder):
    with Server(folder, "--max-restarts=0") as server:
        web = Web(server)
        with start(web, ENDLESS) as plain, start(web, ENDLESS | {"stream": True}) as stream:
            wait_until(lambda: web.metric("num_requests_running") == 2)
            os.kill(server.rank_pids()[0], signal.SIGKILL)
            error = error_of(response_from(plain), 503)
            assert events_of(response_from(stream).read())[-1] == {"error": error}
        assert "rank 0" in error["message"]
        assert server.wait() == 1
