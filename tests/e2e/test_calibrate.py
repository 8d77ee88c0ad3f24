"""`rouse calibrate`: its scales against hooks on transformers' model, its checkpoints in
compressed-tensors and in Rouse, its data files, and its failures."""

import json
import os
import re
import resource
import shutil
import signal
import subprocess

import pytest
import torch
import weights
from calibrating import (
    FLAGS,
    SAMPLES,
    calibrate,
    declaration,
    gap,
    observed_maxima,
    oracle_scores,
    run,
    served_scores,
    write_ids,
    write_records,
)
from models import Oracle, edit_json, random_ids
from server import ROUSE, Server, is_alive, rouse, wait_until
from speaking import add_tokenizer
from tokenizers import Tokenizer
from weights import read_tensors, write_folder
from wire import Client

PER_HEAD = ("-q=fp8", "--kv-cache-dtype=fp8", "--kv-scales=head")
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant: {% endif %}"
)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_ids(tmp_path_factory.mktemp("data") / "ids.jsonl")


def scales_of(folder):
    return {
        name.partition("layers.")[2]: tensor
        for name, tensor in read_tensors(folder).items()
        if name.endswith(("input_scale", ".k_scale", ".v_scale"))
    }


# Scales.


@pytest.mark.parametrize("variant", ["qwen2", "qwen3", "nemotron_h", "qwen3_next"])
def test_maxima_agree_with_hooks(small_model, data, tmp_path, variant):
    folder = small_model(variant)
    one = calibrate(folder, data, tmp_path / "one", *PER_HEAD)
    expected = observed_maxima(Oracle(folder), SAMPLES)
    ragged = {name for name in expected if "down_proj" in name}  # 200 inputs are no multiple of 16
    scales = scales_of(one)
    assert scales.keys() == expected.keys() - ragged
    for name, scale in scales.items():
        assert torch.allclose(448 * scale.flatten(), expected[name], rtol=1e-4), name
    ignore = declaration(one)["ignore"]
    assert all(any(name.removesuffix(".input_scale") in n for n in ignore) for name in ragged)

    # Four ranks share KV heads, and leave one without a group of the recurrent layers.
    for ranks in (2, 4) if variant == "qwen3_next" else (2,):
        more = calibrate(folder, data, tmp_path / str(ranks), *PER_HEAD, "-tp", ranks)
        assert (more / "model.safetensors").read_bytes() == (one / "model.safetensors").read_bytes()


def test_the_real_model(real_model, tmp_path):
    text = "The keeper counted 17 ships on Monday.\n\n« Où vont-ils ? » she wrote in her log."
    (tmp_path / "story").write_text(text)
    out = calibrate(real_model, tmp_path / "story", tmp_path / "out", "--dtype=float32", "-tp=2")
    ids = Tokenizer.from_file(str(out / "tokenizer.json")).encode(text).ids
    expected, scales = observed_maxima(Oracle(real_model), [ids]), scales_of(out)
    assert scales.keys() == expected.keys() and len(scales) == 30 * 9
    for name, scale in scales.items():
        assert 448 * scale.item() == pytest.approx(expected[name].max().item(), rel=1e-3), name


def test_every_round_of_samples_counts(tiny, tmp_path):
    samples = [[5, 6]] * 150
    samples[3], samples[70], samples[129], samples[130] = (random_ids(9, i) for i in range(4))
    data = write_ids(tmp_path / "ids.jsonl", samples)
    out = calibrate(tiny, data, tmp_path / "out", "--num-samples=130")
    expected = observed_maxima(Oracle(tiny), [samples[i] for i in (0, 3, 70, 129)])
    for name, scale in scales_of(out).items():
        assert 448 * scale.item() == pytest.approx(expected[name].max().item(), rel=1e-4), name


# Checkpoints.


@pytest.mark.parametrize(
    ("variant", "flags", "fake"),
    [
        ("nemotron_h", (), "activations=fp8,kv=fp8"),
        ("qwen3_5", ("-q=fp8_per_channel", *PER_HEAD[1:]), "activations=fp8,kv=fp8"),
        ("qwen3", ("--kv-cache-dtype=nvfp4",), "kv=nvfp4"),
    ],
    ids=["fp8", "per-head", "nvfp4"],
)
def test_compressed_tensors_runs_the_same_model(small_model, data, tmp_path, variant, flags, fake):
    """The library rounds inputs and the cache with the written scales, as --fake-quant does."""
    source = small_model(variant)
    out = calibrate(source, data, tmp_path / "out", *flags, env={"ROUSE_SHARD_BYTES": "200000"})
    assert len(list(out.glob("*.safetensors"))) > 1
    expected, exact = oracle_scores(Oracle(out)), served_scores(source)
    cost = gap(expected, exact)
    uncalibrated = served_scores(source, "--fake-quant", fake.removeprefix("activations="))
    assert 0 < cost < 2 * gap(uncalibrated, exact)
    assert gap(served_scores(out, "--fake-quant", fake), expected) < cost / 100

    served = served_scores(out)
    assert gap(served, exact) < 2 * cost
    assert torch.equal(served, served_scores(out, "--kv-cache-dtype", fake.rpartition("=")[2]))


def test_nemotron_h_with_an_nvfp4_cache_needs_no_other_flag(small_model, data, tmp_path):
    source, out = small_model("nemotron_h"), tmp_path / "out"
    done = rouse(
        "calibrate", source, "--data", data, "--out", out, "--kv-cache-dtype=nvfp4", "-tp=3"
    )
    assert done.returncode == 0, done.stderr
    expected, scales = observed_maxima(Oracle(source), SAMPLES), scales_of(out)
    assert scales.keys() == {"2.mixer.k_scale", "2.mixer.v_scale"}
    for name, scale in scales.items():  # a GPU, where there is one, sums in another order
        assert 448 * scale.item() == pytest.approx(expected[name].max().item(), rel=0.02)

    # Sound output: it errs, but about as little as the plain recipe with these scales.
    served, exact = served_scores(out, "-tp=2"), oracle_scores(Oracle(source))
    assert torch.equal(served, served_scores(out, "--kv-cache-dtype=nvfp4"))
    plain = served_scores(out, "--fake-quant=kv=nvfp4")
    assert 1e-4 < gap(served, exact) < min(0.1, 1.5 * gap(plain, exact))


def test_every_calibrated_scale_outlives_deep_sleep(tiny, data, tmp_path):
    """The CPU reads input scales only under --fake-quant."""
    out, flag = calibrate(tiny, data, tmp_path / "out", *PER_HEAD), "--fake-quant=activations=fp8"
    tensors, expected = read_tensors(out), weights.cold_start(out, flag)
    for kind in ("input_scale", "weight_scale", "k_scale", "v_scale"):
        changed = {k: 1.3 * v if k.endswith(kind) else v for k, v in tensors.items()}
        assert weights.cold_start(write_folder(tmp_path / kind, changed, out), flag) != expected

    bare = {name: tensor for name, tensor in tensors.items() if not name.endswith("_scale")}
    folder = write_folder(tmp_path / "bare", bare, out)
    with Server(out, *weights.FLAGS, flag, "-tp=3") as server, Client(server) as client:
        for refill in [
            lambda: client.command("Reload", folder=str(folder)),
            lambda: weights.update(client, bare),
            lambda: client.command("Reload", folder=str(out)),
        ]:
            client.command("Sleep", level=2)
            client.command("Wake")
            refill()
            assert weights.probe(client) == weights.probe(client) == expected  # then from the cache


def test_weights_are_rounded_to_nearest_or_kept(tiny, data, tmp_path):
    out = calibrate(tiny, data, tmp_path / "out", "-q=fp8", "--ignore", "*.1.*", "*.o_proj")
    before, after = read_tensors(tiny), read_tensors(out)
    assert "kv_cache_scheme" not in declaration(out)
    rounded = {name for name in before if after[name].dtype == torch.float8_e4m3fn}
    assert len(rounded) == 2 * 5 and not any(".1." in n or "o_proj" in n for n in rounded)
    for name, weight in before.items():
        if name in rounded:
            assert after[name + "_scale"] == weight.abs().max() / 448
            weight = (weight / after[name + "_scale"]).to(torch.float8_e4m3fn)
        elif weight.dim() == 2:
            assert name.removesuffix(".weight") in declaration(out)["ignore"]
        assert torch.equal(after[name].float(), weight.float()), name

    # A checkpoint that is quantized gets KV scales alone, and new ones replace the old.
    refused = run("calibrate", out, data, "--out", tmp_path / "no", "-q=fp8")
    assert refused.returncode == 1 and "quantized already (compressed-tensors)" in refused.stderr
    first = calibrate(out, data, tmp_path / "first", "--kv-cache-dtype=nvfp4")
    second = calibrate(first, data, tmp_path / "second")
    scheme = declaration(second).pop("kv_cache_scheme")
    assert scheme["num_bits"] == 8
    assert declaration(second) == declaration(out) | {"kv_cache_scheme": scheme}
    added = read_tensors(second).keys() - after.keys()
    assert added == {f"model.layers.{i}.self_attn.{s}_scale" for i in range(3) for s in "kv"}


def test_another_methods_checkpoint_keeps_its_method(tiny, data, tmp_path):
    tensors = read_tensors(calibrate(tiny, data, tmp_path / "fp8", "-q=fp8"))
    tensors["model.layers.0.self_attn.k_proj.output_scale"] = torch.tensor(1e-4)
    source = write_folder(tmp_path / "source", tensors, tiny)
    declared = {"quant_method": "fp8", "activation_scheme": "static"}
    edit_json(source / "config.json", quantization_config=declared)
    out = calibrate(source, data, tmp_path / "out")
    assert declaration(out).items() > declared.items()
    assert not any("output_scale" in name for name in read_tensors(out))
    assert torch.equal(served_scores(out), served_scores(out, "--kv-cache-dtype=fp8"))


def test_new_scales_outweigh_a_declaration_in_a_file_of_its_own(tiny, data, tmp_path):
    tensors = read_tensors(calibrate(tiny, data, tmp_path / "fp8"))
    source = write_folder(tmp_path / "source", tensors, tiny)
    declared = {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}}
    (source / "hf_quant_config.json").write_text(json.dumps(declared))
    out = calibrate(source, data, tmp_path / "out", "--kv-cache-dtype=nvfp4")
    assert torch.equal(served_scores(out), served_scores(out, "--kv-cache-dtype=nvfp4"))


def test_a_gguf_file_is_refused(tiny, data, tmp_path):
    from gguf_files import write_model

    write_model(tmp_path / "model.gguf", tiny)
    done = run("calibrate", tmp_path / "model.gguf", data, "--out", tmp_path / "out")
    assert done.returncode == 1 and "a GGUF file has no place for scales" in done.stderr


# Data.


@pytest.fixture(scope="module")
def literate(tiny, tmp_path_factory):
    """Gives the weights that a file's bytes lead to, with a model that has a tokenizer."""
    root = tmp_path_factory.mktemp("literate")
    model = shutil.copytree(tiny, root / "model")
    tokenizer = add_tokenizer(model, TEMPLATE)

    def result_of(content, *flags, name="data"):
        path = root / name
        if isinstance(content, list):
            write_ids(path, content)
        else:
            path.write_bytes(content.encode())
        out = calibrate(model, path, root / "out", *flags)
        assert (out / "chat_template.jinja").read_text() == TEMPLATE
        written = (out / "model.safetensors").read_bytes()
        shutil.rmtree(out)
        return written

    result_of.model, result_of.tokenizer = model, tokenizer
    return result_of


def test_a_text_is_cut_into_samples(literate):
    text = "{Première} ligne,\n\n[une autre], et la fin."
    start, *ids = literate.tokenizer(text).input_ids
    expected = literate([[start, *ids[i : i + 15]] for i in range(0, len(ids), 15)])
    windows = "\ufeff\r\n" + text.replace("\n", "\r\n") + "\r\n\r\n"
    assert literate(text, "--sample-length=16") == expected
    assert literate(windows, "--sample-length=16") == expected
    assert literate(text * 999, "--sample-length=16", "--num-samples=2") == literate(
        [[start, *ids[:15]], [start, *ids[15:30]]]
    )


def test_records_of_every_kind(literate):
    question = [{"role": "user", "content": "Why?"}]
    answered = [*question, {"role": "assistant", "content": "So."}]
    records = [
        {"text": "naïve", "id": 2**70},
        {"text": " "},
        {"prompt": "long " * 99, "text": None},
        "bare",
        {"messages": answered, "prompt": "not this"},
        {"messages": []},
        {"prompt": question},
        {"prompt_token_ids": [7, 8]},
    ]
    tokenizer = literate.tokenizer
    samples = [tokenizer(text).input_ids[:40] for text in ("naïve", "long " * 99, "bare")]
    for messages, opens in ((answered, False), (question, True)):
        samples.append(tokenizer.apply_chat_template(messages, add_generation_prompt=opens))
        samples[-1] = samples[-1]["input_ids"]
    expected = literate([*samples, [7, 8]])
    lines = [json.dumps(record, ensure_ascii=False) for record in records]
    assert literate("\n".join(lines), "--sample-length=40") == expected
    windows = "\ufeff" + "\r\n\r\n".join(lines) + "\r\n \r\n"
    assert literate(windows, "--sample-length=40", name="a.jsonl.txt") == expected
    chosen = '{"text": "not this", "article": "naïve"}'
    assert literate(chosen, "--data-field=article") == literate(samples[:1])


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"\n \r\n", "it has no samples"),
        (b'{"text": ""}', "no samples but empty ones"),
        (b'{"text": "a"}\n\n{"text": "b', "line 3: it is not one whole JSON value"),
        (b'{"text": "a"}\n[1, 2]', "line 2: it must be an object or a string"),
        (b'[{"text": "a"}]', "it is a JSON array"),
        (b'[\r\n  {"text": "a"}\r\n]', "it is a JSON array"),
        (b'{\n  "text": "a"\n}', "it is indented JSON"),
        (b'{"article": "a", "id": 1}', "its fields are [article, id], of which --data-field"),
        (b'{"text": 5}', "line 1: its sample must be a string"),
        (b'{"input_ids": [1, 2.5]}', "line 1: item 1 of its list is not a token id"),
        (b'{"input_ids": [1]}\n{"input_ids": [331]}', "line 2: it has the id 331"),
        (b'{"messages": [{"from": "human"}]}', "line 1: messages[0]"),
        ("a\nna\xefve".encode("latin-1"), "line 2: it is not UTF-8 text"),
        ("a text".encode("utf-16-le"), "line 1: it is not UTF-8 text"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value[:30],
)
def test_bad_data_is_named(literate, tmp_path, content, cause):
    (tmp_path / "data").write_bytes(content)
    done = run("calibrate", literate.model, tmp_path / "data", "--out", tmp_path / "out")
    assert done.returncode == 1 and cause in done.stderr
    assert os.listdir(tmp_path) == ["data"]


# Failures.


@pytest.mark.parametrize(
    ("variant", "tensor", "place"),
    [
        ("llama", "1.mlp.up_proj.weight", "the input of model.layers.1.mlp.down_proj"),
        ("llama", "1.self_attn.k_proj.weight", "a key of model.layers.1.self_attn"),
        ("qwen3_next", "3.mlp.shared_expert.down_proj.weight", "the output of model.layers.3.mlp"),
    ],
    ids=["mlp", "key", "experts"],
)
def test_the_first_activation_that_is_not_finite_is_named(
    small_model, data, tmp_path, variant, tensor, place
):
    tensors = read_tensors(small_model(variant))
    tensors[f"model.layers.{tensor}"][-1, -1] = float("inf")  # which the second rank holds
    broken = write_folder(tmp_path / "broken", tensors, small_model(variant))
    done = run("calibrate", broken, data, "--out", tmp_path / "out", "-tp=2")
    (error,) = [line for line in done.stderr.splitlines() if "error" in line]
    assert done.returncode == 1 and f"{place} is not finite" in error
    assert re.search(r"line \d: the logits", error)
    assert os.listdir(tmp_path) == ["broken"]


def test_the_place_of_the_output(tiny, data, tmp_path):
    def refusal(out, **options):
        done = run("calibrate", tiny, data, "--out", out, **options)
        assert done.returncode == 1
        return done.stderr

    out = tmp_path / "out"
    out.mkdir()
    assert "the current folder" in refusal(".", cwd=out)
    assert "No such file or directory" in refusal(tmp_path / "a/b")
    assert "exists already" in refusal(data)

    def fill_the_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    assert "cannot write --out" in refusal(out, preexec_fn=fill_the_disk)
    assert os.listdir(tmp_path) == ["out"] and os.listdir(out) == []
    with data.open() as piped:
        calibrate(tiny, "-", f"{out}/", stdin=piped)
    written = {path: path.read_bytes() for path in out.iterdir()}
    assert "exists already" in refusal(out)
    assert written == {path: path.read_bytes() for path in out.iterdir()} != {}


@pytest.mark.parametrize("victim", ["command", "rank"])
def test_an_end_halfway_leaves_nothing(tiny, tmp_path, victim):
    """A restarted rank would have forgotten its maxima, and the scales would be too small."""
    data = write_records(tmp_path / "data", [{"input_ids": random_ids(150)}] * 9000)
    words = [ROUSE, "calibrate", tiny, "--data", data, "--out", tmp_path / "out", *FLAGS]
    words += ["--num-samples=9000", "--no-enable-prefix-caching"]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as process:
        assert any("9000 samples" in line for line in process.stderr)
        with open(f"/proc/{process.pid}/task/{process.pid}/children") as children:
            rank = int(children.read())
        os.kill(*((process.pid, signal.SIGINT) if victim == "command" else (rank, signal.SIGKILL)))
        first_error = next(line for line in process.stderr.readlines() if "error" in line)
    assert process.returncode == 1
    assert ("Interrupt" if victim == "command" else "rank 0") in first_error
    assert os.listdir(tmp_path) == ["data"]
    wait_until(lambda: not is_alive(rank))


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("calibrate m --data d", "it needs --data FILE and --out DIR"),
        ("calibrate m --data d --out o -q mxfp4", "must be fp8, fp8_per_tensor or"),
        ("calibrate m --data d --out o --kv-cache-dtype int8", "takes no calibration"),
        ("calibrate m --data d --out o --kv-cache-dtype none", "nothing to calibrate"),
        ("calibrate m --data d --out o --kv-cache-dtype nvfp4 --kv-scales head", "needs --kv-"),
        ("calibrate m --data d --out o --fake-quant fp8", "it observes the real model"),
        ("calibrate m --data d --out o --port 1", "unknown flag"),
        ("compare m --data d", "there is nothing to compare"),
        ("compare m -q fp8", "it needs --data"),
    ],
)
def test_a_wrong_command_line(words, cause):
    done = rouse(*words.split())
    assert done.returncode == 2 and cause in done.stderr
