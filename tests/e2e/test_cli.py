"""The commands, as a person or a script runs them."""

import json
import re
import signal
import socket
import subprocess

import pytest
from server import BUILD, PATIENCE, ROOT, ROUSE, Server, rouse, wait_until
from wire import Client, pb

COUNTING = ["1, 2, 3, 4,", "--temperature=0", "--max-tokens=6"]


@pytest.fixture(scope="module")
def server(real_model):
    flags = ["-tp", 2, "--max_model_len", "1k", "--served-model-name", 'my "small" model']
    with Server(real_model, *flags) as server:
        yield server


def test_generate(server):
    done = rouse("generate", "--rpc", server.rpc, *COUNTING)
    assert done.stdout == " 5, 6,\n"
    assert re.search(r"6 generated at [\d.]+ tok/s", done.stderr)
    assert server.cli("generate", "-", *COUNTING[1:], input=COUNTING[0]) == done.stdout
    assert server.cli("generate", *COUNTING, "--stop", "6") == " 5, \n"
    assert server.cli("generate", *COUNTING, "-n", 2) == " 5, 6,\n--- sample 1\n 5, 6,\n"


def test_generate_as_json(server):
    lines = server.cli("generate", *COUNTING, "--json", "--logprobs=2").splitlines()
    replies = [json.loads(line) for line in lines]
    deltas = [reply["samples"][0] for reply in replies]
    assert "".join(delta["text"] for delta in deltas) == " 5, 6,"
    assert all(len(delta["logprobs"][0]["top_token_ids"]) == 2 for delta in deltas)
    assert deltas[-1]["finish_reason"] == "LENGTH"

    prompt = json.dumps(replies[0]["prompt_token_ids"])
    ids = server.cli("generate", "--prompt-ids", prompt, *COUNTING[1:]).split()
    assert [int(i) for i in ids] == [delta["token_ids"][0] for delta in deltas]


def replies_of(server, *words):
    return [json.loads(line) for line in server.cli("generate", *words, "--json").splitlines()]


def test_bad_words_and_truncation(server):
    text = server.cli("generate", *COUNTING, "--bad-words", "5", "--bad-words", "6")
    assert "5" not in text and "6" not in text
    whole = replies_of(server, *COUNTING)[0]["prompt_token_ids"]
    cut = replies_of(server, *COUNTING, "--truncate-prompt-tokens=3")
    assert cut[0]["prompt_token_ids"] == whole[-3:] and cut[-1]["usage"]["prompt_tokens"] == 3


def test_each_flag_reaches_its_field(server):
    fields = {"temperature": 1.5, "top_k": 40, "top_p": 0.9, "min_p": 0.01, "seed": -(2**62) - 1}
    fields |= {"presence_penalty": 0.5, "frequency_penalty": -1, "repetition_penalty": 1.25}
    fields |= {"min_tokens": 2, "max_tokens": 3, "logprobs": 1}
    words = [f"--{name}={value}" for name, value in fields.items()]
    words += ["--logit-bias=30=2.5", "--allowed-token-ids", json.dumps(list(range(20, 300)))]
    fields |= {"logit_bias": [{"token_id": 30, "bias": 2.5}], "allowed_token_ids": range(20, 300)}
    modes = {"raw_logprobs": pb.RAW, "processed_logprobs": pb.PROCESSED}
    modes |= {"raw_logits": pb.RAW_LOGITS, "processed_logits": pb.PROCESSED_LOGITS}
    with Client(server) as client:
        for name, mode in modes.items():
            want = client.generate("1, 2,", logprobs_mode=mode, **fields).sample.logprobs
            replies = replies_of(server, "1, 2,", *words, "--logprobs-mode", name)
            got = [s for reply in replies for delta in reply["samples"] for s in delta["logprobs"]]
            assert [pb.TokenLogprobs(**score) for score in got] == want


def test_status(server):
    status = server.status()
    assert (status["model"], status["max_model_len"]) == ('my "small" model', 1000)
    assert [(r["rank"], r["host"], r["device"]) for r in status["ranks"]] == [
        (rank, socket.gethostname(), "cpu") for rank in (0, 1)
    ]
    table = server.cli("status")
    assert all(f"pid {rank['pid']} " in table for rank in status["ranks"])
    shown = re.findall(r"^HTTP +(.*)$", table, re.MULTILINE)
    assert shown == ([status["http_url"]] if "http_url" in status else [])


@pytest.mark.parametrize("pace", ["--max-concurrency=2", "--request-rate=50"])
def test_bench(server, pace):
    words = ["bench", "--input-len=20", "--output-len=5", "--num-prompts=4", pace]
    before = server.status()
    result = json.loads(server.cli(*words, "--json"))
    assert (result["requests"], result["input_tokens"], result["output_tokens"]) == (4, 80, 20)
    assert result["output_tokens_per_second"] == pytest.approx(20 / result["seconds"], rel=1e-4)
    for times in (result["first_token_ms"], result["inter_token_ms"]):
        assert 0 <= times["p50"] <= times["p90"] <= times["p99"] <= 1000 * result["seconds"]
    assert re.search(r"^output_tokens +20$", server.cli(*words), re.MULTILINE)
    assert server.status()["cached_tokens"] == before["cached_tokens"]


def test_a_failed_call_says_why(server, tmp_path):
    for words, cause in [
        ([server.rpc, "a", "--max-tokens=5000"], "INVALID_ARGUMENT"),
        ([server.rpc, "a", "--ignore-eos", "--timeout=0.01"], "DEADLINE_EXCEEDED"),
        ([f"ipc://{tmp_path}/nobody", "a"], "no server answers"),
        (["7683", "a"], "an endpoint looks like"),
    ]:
        done = rouse("generate", "--rpc", *words)
        assert done.returncode == 1 and cause in done.stderr


def test_a_client_notices_that_its_server_died(real_model):
    with Server(real_model) as server:
        command = [ROUSE, "generate", "--rpc", server.rpc, "a", "--ignore-eos"]
        client = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        client.stdout.read(1)
        server.process.kill()
        server.wait()
        assert b"went away" in client.communicate(timeout=PATIENCE)[1]
        assert client.returncode == 1


def test_deadlines_hold_on_a_frozen_server(tiny, tmp_path):
    (tmp_path / "in").write_text('{"prompt_token_ids": [5]}\n' * 2)
    commands = [
        ["generate", "--prompt-ids=5", "--ignore-eos"],
        ["generate", "--input-file", tmp_path / "in", "--ignore-eos"],
        ["bench", "--num-warmups=0", "--num-prompts=1", "--output-len=200000"],
        ["stop"],
    ]
    flags = ["--hf-overrides", '{"max_position_embeddings": 262144}', "--threads=1"]
    with Server(tiny, *flags) as server, Client(server) as watcher:

        def launch(words):
            command = [ROUSE, *words, "--rpc", server.rpc, "--timeout=3"]
            return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)

        clients = [launch(words) for words in commands[:-1]]
        wait_until(lambda: watcher.status().running == 4)
        clients.append(launch(commands[-1]))
        wait_until(lambda: watcher.status().state == pb.STOPPING)
        server.process.send_signal(signal.SIGSTOP)
        try:
            for client in clients:
                said = client.communicate(timeout=PATIENCE)[1]
                assert client.returncode == 1 and b"DEADLINE_EXCEEDED: the server at" in said
            assert "no server answers" in rouse("status", "--rpc", server.rpc).stderr
        finally:
            server.process.send_signal(signal.SIGCONT)
        assert server.wait() == 0


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("dance", "unknown command"),
        ("serve", "MODEL"),
        ("serve a b", '"b"'),
        ("serve m --frobnicate", "--frobnicate"),
        ("serve m -tp", "needs a value"),
        ("serve m -tp 1.5", "whole number"),
        ("serve m --dtype int8", "bfloat16"),
        ("serve m --block-size 48", "power of two"),
        ("generate", "PROMPT"),
        ("generate --prompt-ids 1,x", "list such as"),
        ("generate a --allowed-token-ids ,", "list such as"),
        ("chat --allowed-token-ids=", "list such as"),
        ("generate a --logit-bias 5=nan", "like 42=-1.5"),
        ("generate a --logprobs-mode raw", "raw_logits"),
        ("generate a --input-file f", "one of"),
        ("generate a --output-file f", "need --input-file"),
        ("chat hello", '"hello"'),
        ("chat -n 2", "unknown flag"),
        # The nearest flag.
        ("generate a --temprature 0", "--temprature; the nearest is --temperature\n"),
        ("generate a --max_token=5", "--max_token; the nearest is --max-tokens\n"),
        ("generate a --rep 2", "the nearest is --repetition-penalty\n"),
        ("chat -system a", "the nearest is --system\n"),
        ("status --" + "x" * 5000, "the nearest is"),
        ("serve m --tensor-paralel-size 2", "the nearest is --tensor-parallel-size\n"),
        ("serve m --trust-remote", "the nearest is --trust-remote-code\n"),
        # vLLM's flags that would change the result, or lack their value.
        ("serve m -pp 2", "--pipeline-parallel-size is not supported, except as 1; use --tensor"),
        ("serve m --kv_cache_dtype=fp6", '--kv-cache-dtype is "fp6", but must be one of auto|fp8'),
        ("serve m --fake-quant fp8,kv=int3", "must be fp8, nvfp4, or a list"),
        ("serve m --fake-quant keys=fp8", "must be fp8, nvfp4, or a list"),
        ("serve m --fake-quant kv=fp8 --kv-cache-dtype int8", "would both round the KV cache"),
        ("serve m --quantization-config [1]", "--quantization-config must be a JSON object"),
        ("serve m -sc {method:ngram}", "JSON object: string or '}' expected near 'method'"),
        ("serve m --enable-lora", "--enable-lora is not supported; merge"),
        ("serve m --lora-modules a=b c=d", "--lora-modules is not supported"),
        ("serve m --speculative-config.method medusa", 'the method is "medusa"'),
        ("serve m --swap-space --trust-remote-code", "--swap-space needs a value"),
        ("serve m --trust-remote-code=yes", "takes no value"),
    ],
    ids=lambda text: text[:40],
)
def test_a_wrong_command_line(words, cause):
    done = rouse(*words.split())
    assert done.returncode == 2 and cause in done.stderr


def test_vllms_other_flags_are_passed_over(tiny):
    words = """--trust-remote-code --enable_sleep_mode --no-enable-lora -pp 1 --swap-space=4 -O3
        --cuda-graph-sizes 1 2 4 -cc.mode 3 --kv-cache-dtype auto --max-model-len 99"""
    with Server(tiny, *words.split()) as server:
        assert server.status()["max_model_len"] == 99
        (named,) = re.findall("no effect here: (.*)", server.log)
    assert named == (
        "--trust-remote-code --enable-sleep-mode --no-enable-lora -pp --swap-space -O"
        " --cuda-graph-sizes -cc"
    )


def test_a_refused_token_is_not_repeated():
    done = rouse("serve", "m", "--hf-token=hf_secret")
    assert "set HF_TOKEN" in done.stderr and "hf_secret" not in done.stderr


def test_every_flag_is_in_the_manual():
    manual = (ROOT / "docs/flags.md").read_text() + (ROOT / "docs/cli.md").read_text()
    commands = re.findall(r"^  (\w+)", rouse("--help").stdout, re.MULTILINE)
    assert {"serve", "sleep", "bench"} < set(commands)
    for command in commands:
        flags = re.findall(r"^  (--[\w-]+)", rouse(command, "--help").stdout, re.MULTILINE)
        assert flags or command == "keygen"
        assert [flag for flag in flags if not re.search(f"`{flag}[` ]", manual)] == []


def test_an_installed_copy_stands_alone(tiny, tmp_path):
    install = ["meson", "install", "-C", BUILD, "--no-rebuild", "--destdir", tmp_path / "staged"]
    subprocess.run(install, check=True)
    prefix = (tmp_path / "staged").rename(tmp_path / "moved elsewhere")
    (program,) = prefix.glob("**/bin/rouse")
    worker = program.with_name("rouse-worker")
    for path in (program, worker):
        libraries = subprocess.check_output(["ldd", path], text=True)
        assert not any(word in libraries for word in (str(BUILD), str(ROOT), "not found"))
    assert not re.search("mpi|cuda|nccl", subprocess.check_output(["ldd", program], text=True))

    link = tmp_path / "rouse"
    link.symlink_to(program)
    with Server(tiny, "-tp=2", program=link) as server:
        assert len(server.cli("generate", "--prompt-ids=5", "--max-tokens=1").split()) == 1
        for pid in server.rank_pids():
            assert worker.samefile(f"/proc/{pid}/exe")
