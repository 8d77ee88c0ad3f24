"""Keys on HTTP and on the RPC, strays at the ranks' endpoint, and what a web page can send."""

import asyncio
import contextlib
import hashlib
import json
import os
import re
import signal
import socket
import stat
import subprocess
import sys
import threading
import time
from pathlib import Path

import openai
import pytest
import weights
import zmq
import zmq.auth
from nodes import Nodes
from server import PATIENCE, ROOT, WORKER, Server, refusal, rouse, wait_until
from web import Web, error_of, raw_request, response_from
from wire import Client, pb

sys.path.insert(0, str(ROOT / "proto/python"))
from rouse_client import Channel, ControlStub, InferenceStub, RpcError, StatusCode, aio

FLAGS = (*weights.FLAGS, "--threads=1")
KEY, OTHER_KEY, FILE_KEY = "sk-first-0123", "sk-second-4567", "sk-third#89=="
ROUTES = re.findall(
    r'EVHTTP_REQ_(\w+), "(\S+)",(.*)', (ROOT / "daemon/api/http/routes.c").read_text()
)
CONTROLS = [path for _, path, rest in ROUTES if "controls" in rest]
STATUS = pb.StatusRequest()


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


def port_of(endpoint):
    return int(endpoint.rpartition(":")[2])


def command_lines():
    lines = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            lines.append(path.read_bytes().decode(errors="replace"))
    return "\n".join(lines)


def refused_cli(server, *words, **variables):
    """With --wait beyond the test's patience, which a refusal must not sit out."""
    words = "status", "--rpc", server.rpc, f"--wait={2 * PATIENCE}", *words
    done = rouse(*words, env={**os.environ, **variables})
    assert done.returncode == 1, done.stdout
    return done.stderr


def refused_python(server, **keys):
    with Channel(server.rpc, **keys) as channel, pytest.raises(RpcError) as failure:
        InferenceStub(channel).Status(STATUS, PATIENCE, wait_for_ready=True)
    assert failure.value.code() == StatusCode.UNAUTHENTICATED, failure.value
    return failure.value.details()


def state_by_python(endpoint, **keys):
    with Channel(endpoint, **keys) as channel:
        return InferenceStub(channel).Status(STATUS, PATIENCE, wait_for_ready=True).state


def is_shut_out(server, **options):
    """Whether bare pyzmq is cut off. It tries to stop the server, which later tests would see."""
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        for name, value in {"linger": 0, **options}.items():
            setattr(dealer, name, value)
        events = zmq.EVENT_HANDSHAKE_SUCCEEDED | zmq.EVENT_DISCONNECTED
        with dealer.get_monitor_socket(events) as monitor:
            dealer.connect(server.rpc)
            header = pb.CallHeader(call_id=1, method="/rouse.Inference/Shutdown")
            with contextlib.suppress(zmq.Again):
                dealer.send_multipart([header.SerializeToString(), b""], zmq.NOBLOCK)
            assert monitor.poll(1000 * PATIENCE)
            event = int.from_bytes(monitor.recv_multipart()[0][:2], sys.byteorder)
            dealer.disable_monitor()
    return event == zmq.EVENT_DISCONNECTED


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    """Some pairs are ours, and some pyzmq's."""
    folder = tmp_path_factory.mktemp("keys")
    (folder / "allowed").mkdir()
    for name in "server", "allowed/trainer", "stranger":
        assert rouse("keygen", folder / name).returncode == 0
    for name in "allowed/evaluator", "extra":
        os.chmod(zmq.auth.create_certificates(folder, name, {"name": "a = b"})[1], 0o600)
    return folder


@pytest.fixture(scope="module")
def open_server(tiny):
    with Server(tiny, *FLAGS) as server:
        yield server


@pytest.fixture(scope="module")
def keyed(tiny, tmp_path_factory):
    file = tmp_path_factory.mktemp("keyed") / "keys"
    file.write_bytes(f"\ufeff#the_trainer\r\n\r\n  {FILE_KEY}\t\r\nlast".encode())
    flags = "--api-key", KEY, OTHER_KEY, "--api-key-file", file
    with Server(tiny, *FLAGS, *flags, env={"VLLM_API_KEY": "overruled"}) as server:
        yield server
        assert not re.search("sk-|overruled", server.log)


@pytest.fixture(scope="module")
def curved(tiny, keys):
    flags = ["--rpc-key", keys / "server.key_secret"]
    flags += ["--rpc-allow", keys / "allowed", "--rpc-allow", keys / "extra.key"]
    with Server(tiny, *FLAGS, *flags) as server:
        yield server


# API keys.


def test_every_route_but_health_needs_the_key(keyed):
    web = Web(keyed)
    assert len(ROUTES) > 30 and len(CONTROLS) > 15
    for method, path, _ in [*ROUTES, ("GET", "/nowhere", ""), ("GET", "/health/", "")]:
        body = b"{}" if method == "POST" else None
        for headers in {}, bearer("wrong"):
            response = web.send(path, body, headers=headers)
            assert response.status == (200 if path == "/health" else 401), path
            assert path == "/health" or response.headers["WWW-Authenticate"] == "Bearer"
    assert web.json("/is_sleeping", headers=bearer(KEY)) == {"is_sleeping": False}
    assert keyed.log.count("refused an HTTP request from 127.0.0.1") <= 20  # and not all 70


def test_which_keys_are_good(keyed):
    client = Web(keyed).openai
    for key in KEY, OTHER_KEY, FILE_KEY, "last":
        model = client.with_options(api_key=key).models.list().data[0].id
    reply = client.with_options(api_key=KEY).completions.create(
        model=model, prompt=[5], max_tokens=3, extra_body={"ignore_eos": True}
    )
    assert reply.usage.completion_tokens == 3
    stars = "*" * len(KEY)
    for key in KEY[:-1], KEY + "4", KEY.upper(), stars, "overruled", "#the_trainer":
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key=key).models.list()
    Web(keyed).read("/version", headers={"authorization": f"bearer  {KEY} "})
    for value in KEY, f"Basic {KEY}", "Bearer", "Bearer  ":
        Web(keyed).error(401, "/version", headers={"Authorization": value})


def test_a_key_leaves_the_command_line(keyed):
    line = Path(f"/proc/{keyed.process.pid}/cmdline").read_text()
    assert "--api-key" in line and "sk-" not in line


@pytest.mark.parametrize(
    "rest",
    [
        "Content-Length: 50000000\r\n\r\n",
        "Authorization: Bearer wrong\r\nContent-Length: 50000000\r\n\r\n",
        "Content-Length: 50000000\r\nExpect: 100-continue\r\n\r\n",
        "Transfer-Encoding: chunked\r\n\r\n2000000\r\n",
    ],
)
def test_a_strangers_large_body_is_refused_before_it_is_sent(keyed, rest):
    with Web(keyed).connect() as connection:
        connection.sendall(f"POST /v1/completions HTTP/1.1\r\nHost: x\r\n{rest}".encode())
        response = response_from(connection)
        assert response.headers["WWW-Authenticate"] == "Bearer"
        assert "--api-key" in error_of(response, 401)["message"]


def test_a_client_that_sends_it_anyway_reads_the_refusal(keyed):
    with pytest.raises(openai.AuthenticationError):
        Web(keyed).openai.completions.create(model="any", prompt="a" * 5_000_000)


@pytest.mark.parametrize("cut", [0, 5, 25, -1])
def test_a_large_body_with_a_key_however_its_header_arrives(keyed, cut):
    header = f"authorization: Bearer {KEY}\r\n"
    body = {"prompt": [5], "max_tokens": 1, "user": "u" * 300_000}
    request = raw_request("/v1/completions", body, f"Padding: {'p' * 20_000}\r\n{header}")
    at = request.index(header.encode()) + cut % len(header)
    with Web(keyed).connect() as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\n\r\n")
        assert response_from(connection).read() == b""
        connection.sendall(request[:at])
        time.sleep(0.02)  # so that it is likely to be read in two pieces
        connection.sendall(request[at:])
        assert json.load(response_from(connection))["usage"]["completion_tokens"] == 1
        connection.sendall(raw_request("/sleep", {}))  # a connection earns no trust
        error_of(response_from(connection), 401)


def test_the_api_key_guards_the_rpc_too(keyed, tmp_path, monkeypatch):
    assert is_shut_out(keyed)
    assert is_shut_out(keyed, plain_username=b"rouse", plain_password=b"wrong")
    assert "needs its API key" in refused_cli(keyed)
    assert "refused this API key" in refused_cli(keyed, VLLM_API_KEY="wrong")
    assert "needs its API key" in refused_python(keyed)
    assert "refused this API key" in refused_python(keyed, api_key="wrong")

    password = hashlib.sha256(KEY.encode()).digest()
    with Client(keyed, plain_username=b"rouse", plain_password=password) as client:
        assert client.status().state == pb.SERVING
    (tmp_path / "key").write_text(FILE_KEY + "\n")
    keyed.cli("status", "--api-key", OTHER_KEY)
    keyed.cli("status", "--api-key-file", tmp_path / "key")
    assert state_by_python(keyed.rpc, api_key=KEY) == pb.SERVING
    monkeypatch.setenv("VLLM_API_KEY", KEY + "\n")
    keyed.cli("status")
    assert state_by_python(keyed.rpc) == pb.SERVING


def test_an_api_key_does_no_harm_where_none_is_needed(open_server):
    open_server.cli("status", "--api-key=spare")
    assert state_by_python(open_server.rpc, api_key="spare") == pb.SERVING


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "has no key"),
        (b"# sk-revoked\n\n", "has no key"),
        ("sk-one\n".encode("utf-16"), "UTF-16"),
        (b"sk-one\rsk-two\r", "must end in LF"),
        (b"\nsk-one # the trainer\n", "line 2: a line must be one key"),
        (b'"sk-one"\n', "without blanks or quotes"),
        ("sk-one\u00a0\n".encode(), "printable ASCII"),
        (b"sk-" * 2000, "at most 4096 bytes"),
        (b"sk-one\n" * 200_000, "larger than a MiB"),
    ],
    ids=range(9),
)
def test_a_bad_file_of_api_keys(tiny, tmp_path, content, words):
    (tmp_path / "keys").write_bytes(content)
    log = refusal(tiny, "--api-key-file", tmp_path / "keys")
    assert words in log and "sk-" not in log


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--api-key=", "--api-key: the key is empty"),
        ("--api-key-file=", "No such file"),
        ("--api-key-file=/", "Is a directory"),
        ("--rpc-key=", "No such file"),
        ("--rpc-allow=keys", "needs the server's own --rpc-key"),
    ],
)
def test_a_key_that_went_missing_leaves_no_server_open(tiny, flag, words):
    assert words in refusal(tiny, flag)


# CURVE.


def test_keygen_writes_what_pyzmq_reads_and_replaces_nothing(tmp_path):
    done = rouse("keygen", tmp_path / "a", umask=0)
    public, secret = zmq.auth.load_certificate(tmp_path / "a.key_secret")
    assert zmq.curve_public(secret) == public and secret.decode() not in done.stdout + done.stderr
    assert zmq.auth.load_certificate(tmp_path / "a.key") == (public, None)
    assert stat.S_IMODE((tmp_path / "a.key_secret").stat().st_mode) == 0o600

    (tmp_path / "b.key").write_text("keep")
    (tmp_path / "c.key_secret").symlink_to(tmp_path / "elsewhere")
    before = {path: path.exists() and path.read_text() for path in tmp_path.iterdir()}
    for name in "abc":
        done = rouse("keygen", tmp_path / name)
        assert done.returncode == 1 and "File exists" in done.stderr
    assert before == {path: path.exists() and path.read_text() for path in tmp_path.iterdir()}
    assert rouse("keygen").returncode == 2


@pytest.mark.parametrize("name", ["allowed/trainer", "allowed/evaluator", "extra", "server"])
def test_allowed_keys(curved, keys, name):
    own, servers = keys / f"{name}.key_secret", keys / "server.key"
    public, secret = zmq.auth.load_certificate(own)
    options = {"curve_publickey": public, "curve_secretkey": secret}
    with Client(curved, **options, curve_serverkey=zmq.auth.load_certificate(servers)[0]) as client:
        assert len(client.generate([5], max_tokens=4, ignore_eos=True).sample.ids) == 4
    curved.cli("status", "--rpc-key", own, "--rpc-server-key", servers)
    assert state_by_python(curved.rpc, rpc_key=own, rpc_server_key=servers) == pb.SERVING


def test_wrong_keys_are_refused_and_serving_goes_on(curved, keys):
    servers, allowed = keys / "server.key", keys / "extra.key_secret"
    strangers = keys / "stranger.key_secret"
    public, secret = zmq.auth.load_certificate(strangers)
    options = {"curve_publickey": public, "curve_secretkey": secret}
    assert is_shut_out(curved, **options, curve_serverkey=zmq.auth.load_certificate(servers)[0])
    assert is_shut_out(curved)
    assert is_shut_out(curved, plain_username=b"rouse", plain_password=bytes(32))
    for given, words in [
        ({}, "needs a key"),
        ({"api_key": KEY}, "needs a key"),
        ({"rpc_key": strangers, "rpc_server_key": servers}, "--rpc-allow must list"),
        ({"rpc_key": allowed}, "does not have the key"),
        ({"rpc_key": allowed, "rpc_server_key": keys / "stranger.key"}, "does not have the key"),
    ]:
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in given.items()]
        assert words in refused_cli(curved, *flags)
        assert words in refused_python(curved, **given)
    assert f"refused a connection to {curved.rpc} from 127.0.0.1" in curved.log
    assert state_by_python(curved.rpc, rpc_key=keys / "server.key_secret") == pb.SERVING


def test_a_client_with_a_pair_trusts_no_server_without(open_server, keyed, keys):
    own = keys / "server.key_secret"
    for server in open_server, keyed:
        assert "cannot prove itself" in refused_cli(server, "--rpc-key", own, "--api-key", KEY)
        assert "cannot prove itself" in refused_python(server, rpc_key=own, api_key=KEY)


def test_commands_and_updates_under_curve(curved, keys, versions, monkeypatch):
    monkeypatch.setenv("ROUSE_RPC_KEY", str(keys / "extra.key_secret"))
    monkeypatch.setenv("ROUSE_RPC_SERVER_KEY", str(keys / "server.key"))
    for command in "sleep", "wake", "pause", "resume":
        curved.cli(command)
    first = curved.cli("digest")
    with Channel(curved.rpc) as channel:
        ControlStub(channel).update_weights(versions[1].tensors)
    updated = curved.cli("digest")
    curved.cli("reload", versions[1].folder)
    assert curved.cli("digest") == updated != first

    async def state():
        async with aio.Channel(curved.rpc) as channel:
            return (await aio.InferenceStub(channel).Status(STATUS, PATIENCE)).state

    assert asyncio.run(state()) == pb.SERVING


def test_an_rpc_key_alone_closes_http(curved):
    Web(curved).read("/health")
    for path, body in ("/sleep", b""), ("/v1/models", None):
        error = Web(curved).error(401, path, body, headers=bearer(""))
        assert "--api-key or --no-auth" in error["message"]


def test_certificates_as_people_save_them(curved, keys, tmp_path):
    text, file = (keys / "server.key_secret").read_text(), tmp_path / "copy"
    public, secret = (key.decode() for key in zmq.auth.load_certificate(keys / "server.key_secret"))
    other = zmq.curve_keypair()[0].decode()
    for same in [
        "\ufeff" + text.replace("\n", " \r\n\r\n"),
        text.replace("    ", "\t").replace(' = "', '="').rstrip(),
        text.replace('"', "'"),
    ]:
        file.write_text(same, newline="")
        file.chmod(0o600)
        assert rouse("status", "--rpc", curved.rpc, "--rpc-key", file).stderr == ""
        assert state_by_python(curved.rpc, rpc_key=file) == pb.SERVING
    file.chmod(0o644)
    assert "chmod 600" in rouse("status", "--rpc", curved.rpc, "--rpc-key", file).stderr
    for broken, words in [
        (text.encode("utf-16"), "UTF-16"),
        (text.replace(secret, secret[:-1]).encode(), "line 5: the key is not 40"),
        (text.replace(secret, secret[:-1] + "~").encode(), "line 5: the key is not 40"),
        (text.replace(public, other).encode(), "lacks the public-key"),
        ((keys / "server.key").read_bytes(), "must have one secret-key"),
    ]:
        file.write_bytes(broken)
        message = refused_cli(curved, "--rpc-key", file)
        assert words in message and secret[:20] not in message
        with pytest.raises(ValueError, match=re.escape(str(file))):
            Channel(curved.rpc, rpc_key=file)


def test_a_tunnel_with_no_server_yet_is_no_refusal(curved, keys):
    """As ssh's does, it accepts and hangs up. A client that waits must go on waiting."""

    def pump(source, sink):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 16):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    def tunnel(listener, stack):
        for _ in range(8):
            listener.accept()[0].close()
        for _ in "greeting", "calls":
            near = stack.enter_context(listener.accept()[0])
            far = stack.enter_context(socket.create_connection(("127.0.0.1", port_of(curved.rpc))))
            for ends in (near, far), (far, near):
                threading.Thread(target=pump, args=ends, daemon=True).start()

    own = keys / "server.key_secret"
    for ask in (
        lambda rpc: state_by_python(rpc, rpc_key=own) == pb.SERVING,
        lambda rpc: rouse("status", "--rpc", rpc, "--rpc-key", own, "--wait=60").returncode == 0,
    ):
        with socket.create_server(("127.0.0.1", 0)) as listener, contextlib.ExitStack() as stack:
            threading.Thread(target=tunnel, args=(listener, stack), daemon=True).start()
            assert ask(f"tcp://127.0.0.1:{listener.getsockname()[1]}")


# Beyond loopback.


def at(address, endpoint):
    """The ready file gives the host's name for every interface, and that need not resolve."""
    assert f"://{socket.gethostname()}:" in endpoint
    return endpoint.replace(f"://{socket.gethostname()}:", f"://{address}:")


def test_each_listener_needs_its_own_guard_beyond_loopback(tiny, keys):
    curve = f"--rpc-key={keys}/server.key_secret"
    for flags in ["--host=0.0.0.0"], ["--host="], ["--host=0.0.0.0", curve]:
        assert "--api-key, or else say --no-auth" in refusal(tiny, *flags)
    for flags in ["--rpc=tcp://*:*"], ["--rpc=tcp://0.0.0.0:0", f"--api-key={KEY}"]:
        assert "`rouse keygen`, or else say --no-auth" in refusal(tiny, *flags)

    everywhere = "--host=0.0.0.0", "--rpc=tcp://*:*"
    with Server(tiny, *FLAGS, *everywhere, curve, env={"VLLM_API_KEY": KEY}) as server:
        server.http, server.rpc = at("127.0.0.1", server.http), at("127.0.0.1", server.rpc)
        Web(server).read("/version", headers={**bearer(KEY), "Host": "llm.example.org"})
        assert "needs a key" in refused_cli(server, "--api-key", KEY)
        server.cli("status", curve)
        assert "--no-auth" not in server.log


def test_no_auth_opens_only_what_has_no_key(tiny, keys):
    with Server(tiny, *FLAGS, "--no-auth", f"--api-key={KEY}") as server:
        server.cli("status")
        Web(server).error(401, "/version")
        assert f"whoever reaches {server.rpc}" in server.log
    curve = f"--rpc-key={keys}/server.key_secret"
    with Server(tiny, *FLAGS, "--no-auth", "--host=0.0.0.0", curve) as server:
        assert f"whoever reaches {at('0.0.0.0', server.http)}" in server.log
        server.http = at("127.0.0.1", server.http)
        Web(server).read("/version", headers={"Host": "llm.example.org"})
        Web(server).error(403, "/sleep", b"", headers={"Origin": "https://example.org"})
        assert is_shut_out(server)


# Web pages.


def test_no_page_reaches_a_control_route(open_server):
    web = Web(open_server)
    for path in CONTROLS:
        for origin in "https://example.org", "null", open_server.http:
            web.error(403, path, b"{}", headers={"Origin": origin, "Content-Type": "text/plain"})
        web.error(405, path)  # a link or an image, which has no Origin
        preflight = web.send(path, method="OPTIONS", headers={"Origin": "https://example.org"})
        assert preflight.status == 403 and "Access-Control-Allow-Origin" not in preflight.headers
    assert web.json("/is_sleeping") == {"is_sleeping": False}


def test_pages_of_other_sites_and_rebound_names(open_server):
    web, body = Web(open_server), {"prompt": [5], "max_tokens": 1}
    for origin in "https://example.org", "http://192.0.2.1", "null", "http://localhost.example.org":
        web.error(403, "/v1/completions", body, headers={"Origin": origin})
    web.read("/v1/completions", body, headers={"Origin": "http://localhost:3000"})
    for host in "example.org:8000", "127.0.0.1.example.org", "localhost.example.org", "org.":
        assert "proxy" in web.error(403, "/server_info", headers={"Host": host})["message"]
        web.read("/health", headers={"Host": host})
    for host in "LOCALHOST:8000", "[::1]:8000", "10.0.0.2", "node7", "host.docker.internal:80":
        web.read("/server_info", headers={"Host": host})


def test_a_post_to_the_rpc_port_is_no_call(open_server):
    """ZeroMQ's first protocol has frames of a length, flags and bytes, and no greeting. To it,
    "POST" begins a frame of 80 bytes with more to follow; so a page could spell calls."""

    def frame(data, more=0):
        return bytes([len(data) + 1, more]) + data

    call = pb.CallHeader(call_id=1, method="/rouse.Control/Sleep").SerializeToString()
    start = b"POST / HTTP/1.1\r\nHost: 127.0.0.1\r\nContent-Type: text/plain\r\n\r\n".ljust(81)
    with socket.create_connection(("127.0.0.1", port_of(open_server.rpc)), PATIENCE) as connection:
        connection.sendall(start + 2 * (frame(call, more=1) + frame(b"")))
        with contextlib.suppress(ConnectionResetError):
            assert len(connection.recv(100)) <= 10  # the start of ZeroMQ's greeting
            assert connection.recv(100) == b""
    assert Web(open_server).json("/is_sleeping") == {"is_sleeping": False}


# Ranks.


def run_stray(endpoint, secret):
    words = [WORKER, "--single", "--coordinator", endpoint]
    env = {**os.environ, "ROUSE_JOB_SECRET": secret}
    done = subprocess.run(words, env=env, capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 1
    return done.stderr


def secret_of(pid):
    return re.search(
        "\0ROUSE_JOB_SECRET=([^\0]*)", "\0" + Path(f"/proc/{pid}/environ").read_text()
    )[1]


@pytest.mark.parametrize("endpoint", ["ipc://@*", "tcp://127.0.0.1:0"])
def test_a_stray_cannot_take_a_ranks_place(tiny, endpoint):
    server = Server(tiny, *FLAGS, "--launcher=none", "--worker-endpoint", endpoint)
    with contextlib.ExitStack() as stack:
        stack.callback(server.process.kill)
        endpoint = wait_until(lambda: re.search(r"--coordinator (\S+)", server.log))[1]
        assert "refused this rank" in run_stray(endpoint, "the secret of another job")
        wait_until(lambda: f"refused a connection to {endpoint}" in server.log)
        assert "ROUSE_JOB_SECRET is not set" in run_stray(endpoint, "")
        server.rpc = endpoint
        assert is_shut_out(server)

        stack.enter_context(subprocess.Popen([WORKER, "--single", "--coordinator", endpoint]))
        with server, Client(server) as client:
            assert "refused this rank" in run_stray(endpoint, "the secret of another job")
            assert len(client.generate([5], max_tokens=4, ignore_eos=True).sample.ids) == 4
            assert os.environ["ROUSE_JOB_SECRET"] not in server.log


def test_a_rank_obeys_no_impostor():
    """This one lets in any key, but lacks the coordinator's."""
    with zmq.Context() as context, context.socket(zmq.ROUTER) as impostor:
        impostor.linger, impostor.curve_server = 0, True
        impostor.curve_secretkey = zmq.curve_keypair()[1]
        port = impostor.bind_to_random_port("tcp://127.0.0.1")
        assert "ROUSE_JOB_SECRET" in run_stray(f"tcp://127.0.0.1:{port}", "the secret of a job")
        assert not impostor.poll(0)


@pytest.mark.parametrize(("secret", "words"), [("", "is not set"), ("short", "is too short")])
def test_ranks_of_the_users_need_a_secret(tiny, secret, words):
    log = refusal(tiny, "--launcher=none", env={"ROUSE_JOB_SECRET": secret})
    assert f"ROUSE_JOB_SECRET {words}" in log


@pytest.mark.parametrize("flags", [[], ["--worker-endpoint=tcp://127.0.0.1:0"]], ids=["own", "tcp"])
def test_each_launch_has_a_secret_that_shows_nowhere(tiny, versions, flags):
    with Server(tiny, *FLAGS, "-tp=2", *flags) as server, Client(server) as client:
        secrets = [os.environ["ROUSE_JOB_SECRET"]]
        for restart in True, False:
            assert weights.probe(client) == versions[0].bits
            status = server.status()
            (secret,) = {secret_of(rank["pid"]) for rank in status["ranks"]}
            assert len(secret) == 64 and secret not in secrets
            assert "refused this rank" in run_stray(status["worker_endpoint"], secrets[-1])
            shown = command_lines() + json.dumps(status) + server.log
            assert secret not in shown + Web(server).read("/server_info").decode()
            secrets.append(secret)
            if restart:
                os.kill(status["ranks"][1]["pid"], signal.SIGKILL)
        with Channel(server.rpc) as channel:
            ControlStub(channel).update_weights(versions[1].tensors)
        assert weights.probe(client) == versions[1].bits


def test_the_secret_reaches_another_node_on_no_command_line(tiny):
    with Nodes() as nodes, nodes.serve(tiny) as server:
        ranks = server.status()["ranks"]
        assert [rank["host"] for rank in ranks] == ["node-a", "node-b"]
        (secret,) = {secret_of(rank["pid"]) for rank in ranks}
        lines = command_lines()
        assert re.search("orted|prted", lines) and secret not in lines + server.log
