"""GGUF models through a whole server, against transformers on the weights that a file holds."""

import itertools
import shutil
import struct
from types import SimpleNamespace

import gguf
import numpy
import pytest
import weights
from chat_templates import HERMES, LLAMA3
from gguf_files import FLOATS, LARGE_BLOCKS, SMALL_BLOCKS, add_tokenizer, set_keys, write_model
from models import VOCAB, Oracle, random_ids, save_model
from quantized import save_plain, source_model
from server import Server, refusal
from speaking import add_tokenizer as save_tokenizer
from speaking import save_scripted_model, script
from test_oracle import check_against
from web import Web
from wire import Client, pb

FLAGS = (*weights.FLAGS, "--dtype=float32")


def in_turn(kinds):
    """Each matrix gets the next type, so that the parts of a fused layer all differ."""
    kinds = itertools.cycle(kinds)
    return lambda _: next(kinds)


def convert(root, variant, type_of, options=None, **sizes):
    source, decoded = save_model(root / "source", variant, **sizes), root / "decoded"
    (root / "gguf").mkdir()
    path = write_model(root / "gguf/m.gguf", source, type_of, decoded=decoded, **options or {})
    return SimpleNamespace(path=path, source=source, oracle=Oracle(decoded))


def types_in(folder):
    files = folder.glob("*.gguf")
    return {t.tensor_type.name for file in files for t in gguf.GGUFReader(file).tensors}


def test_every_type_on_one_to_three_ranks(tmp_path):
    """With 8 heads and 2 KV heads, a wrong count in the permutation shows. The file is split, its
    first part has no tensors, and the others have theirs in reverse order."""
    kinds = [*LARGE_BLOCKS, *SMALL_BLOCKS, *FLOATS]
    options = {"reverse": True, "parts": 3, "small_first_shard": True}
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 8}
    model = convert(tmp_path, "llama", in_turn(kinds), options, num_hidden_layers=2, **sizes)
    assert types_in(model.path.parent) == set(kinds)
    parts = sorted(model.path.parent.iterdir())
    assert len(parts) == 4

    bits = []
    for ranks, path in enumerate([model.path, model.path.parent, parts[2]], 1):
        with Server(path, *FLAGS, "-tp", ranks) as server, Client(server) as client:
            check_against(model.oracle, client, random_ids(60), 3)
            bits.append(weights.probe(client))
            if ranks == 2:
                for level in (1, 2):
                    client.command("Sleep", level=level)
                    client.command("Wake")
                    if level == 2:
                        client.command("Reload")
                    assert weights.probe(client) == bits[0]
    assert bits == [bits[0]] * 3


def test_rows_that_are_not_whole_large_blocks(tmp_path):
    """As in a Q4_K_M file of width 288. The embedding is the head too."""
    small, large = in_turn(SMALL_BLOCKS), in_turn(["Q6_K", "Q4_K"])
    sizes = {"hidden_size": 288, "intermediate_size": 256, "num_hidden_layers": 2}
    model = convert(
        tmp_path,
        "qwen2",
        lambda name: (large if "ffn_down" in name else small)(name),
        use_sliding_window=False,
        **sizes,
    )
    with Server(model.path, *FLAGS, "-tp=2") as server, Client(server) as client:
        check_against(model.oracle, client, random_ids(40), 3)


def test_phi3_keeps_its_fused_tensors(tmp_path):
    source = save_plain(tmp_path / "source", source_model(2, family="phi3", sliding_window=30))
    kinds, decoded = in_turn(["Q5_0", "Q8_0", "Q4_1"]), tmp_path / "decoded"
    path = write_model(tmp_path / "m.gguf", source, kinds, decoded=decoded)
    with Server(path, *FLAGS, "-tp=3") as server, Client(server) as client:
        check_against(Oracle(decoded), client, random_ids(70), 3)


EXPERTS = {
    "mixtral": {"intermediate_size": 256},
    "qwen3_moe": {"moe_intermediate_size": 96, "mlp_only_layers": [], "norm_topk_prob": True},
}


@pytest.mark.parametrize("family", EXPERTS)
def test_stacked_experts_sliced_or_dealt_out(tmp_path, family):
    small, large = in_turn(SMALL_BLOCKS), in_turn(LARGE_BLOCKS)
    sizes = {"hidden_size": 256, "num_attention_heads": 8, "num_hidden_layers": 2}
    model = convert(
        tmp_path,
        family,
        lambda name: (large if "_exps" in name and "down" not in name else small)(name),
        **sizes,
        **EXPERTS[family],
    )
    with Server(model.path, *FLAGS) as server, Client(server) as client:
        check_against(model.oracle, client, random_ids(100), 3)
        cold = weights.probe(client)
    assert weights.cold_start(model.path, *FLAGS, "-tp=3") == cold
    assert weights.cold_start(model.path, *FLAGS, "-tp=2", "--enable-expert-parallel") == cold


LINEAR = {"rope_type": "linear", "rope_theta": 3e4, "factor": 4.0}


@pytest.mark.parametrize(
    ("variant", "kind", "changes", "dtype", "tolerance"),
    [
        ("llama-biased", "F32", {"rope_parameters": LINEAR}, "float32", 2e-3),
        ("mistral", "F16", {}, "float16", 0.02),
        ("qwen3", "BF16", {}, "bfloat16", 0.1),
    ],
)
def test_families_in_their_own_types(tmp_path, variant, kind, changes, dtype, tolerance):
    """In 16 bits the weights are exact, and what is left is the rounding of the KV cache."""
    model = convert(tmp_path, variant, kind, **changes)
    with Server(model.path, *weights.FLAGS) as server, Client(server) as client:
        assert client.status().dtype == dtype
        check_against(model.oracle, client, random_ids(100), 3, tolerance)


def test_overrides_and_reloads(tmp_path):
    model = convert(tmp_path, "qwen3", "F32")
    tensors = weights.perturbed(weights.read_tensors(model.source), 1)
    newer = weights.write_folder(tmp_path / "newer", tensors, model.source)
    with_keys = {"edit": lambda writer: set_keys(writer, {"qwen3.rope.freq_base": 7.0})}
    files = [write_model(tmp_path / "b.gguf", newer, **with_keys)]
    with_keys = {"edit": lambda w: set_keys(w, {"qwen3.attention.layer_norm_rms_epsilon": 0.5})}
    files.append(write_model(tmp_path / "c.gguf", newer, **with_keys))

    override = '--hf-overrides={"rope_theta": 5e4}'
    with Server(model.path, *FLAGS, override) as server, Client(server) as client:
        check_against(model.oracle, client, random_ids(40), 3)
        message = client.refusal(pb.INVALID_ARGUMENT, "Reload", folder=str(files[1]))
        assert "c.gguf" in message and "rms_norm_eps" in message
        client.command("Reload", folder=str(files[0]))
        check_against(Oracle(newer), client, random_ids(40), 3)


def test_chat_with_its_own_tokenizer_or_another(tmp_path):
    source = save_scripted_model(tmp_path / "source")
    tokenizer = save_tokenizer(source, LLAMA3, ["Sunny.", "<think>"], ["<|eom_id|>"])

    def add_text(writer):
        set_keys(writer, {"tokenizer.ggml.eos_token_id": tokenizer.eos_token_id})
        add_tokenizer(writer, tokenizer.backend_tokenizer, "gpt-2", VOCAB)
        writer.add_bos_token_id(tokenizer.bos_token_id)
        writer.add_add_bos_token(True)
        templates = {"default": LLAMA3, "tool_use": HERMES}
        writer.add_chat_template([{"name": k, "template": v} for k, v in templates.items()])

    path = write_model(tmp_path / "m.gguf", source, edit=add_text)
    other = save_tokenizer(tmp_path, HERMES, ["Rainy."], ["<|eom_id|>"])  # not the file's own
    ask = [{"role": "user", "content": "Weather in Zürich?"}]
    tools = [{"type": "function", "function": {"name": "weather", "parameters": {}}}]

    def check(web, oracle, pieces, template, **request):
        saying = script(oracle.convert_tokens_to_ids(pieces))
        reply = web.openai.chat.completions.create(
            model="m", messages=ask, extra_body=saying, **request
        )
        (choice,) = reply.choices
        assert (choice.message.content, choice.finish_reason) == (pieces[0], "stop")
        ids = oracle.apply_chat_template(
            ask, chat_template=template, add_generation_prompt=True, return_dict=False, **request
        )
        assert web.json("/tokenize", {"messages": ask, **request})["tokens"] == ids

    flags = ["--served-model-name=m", "--enable-auto-tool-choice"]
    with Server(tmp_path, *flags) as server:
        web = Web(server)
        check(web, tokenizer, ["Sunny.", "<|im_end|>", "a"], LLAMA3)
        check(web, tokenizer, ["Sunny.", "<|eom_id|>", "a"], HERMES, tools=tools)
        text = "<think>Sunny. é"
        assert web.json("/tokenize", {"prompt": text})["tokens"] == tokenizer.encode(text)
        info = web.json("/tokenizer_info")
        assert [info[key] for key in ("bos_token", "eos_token")] == ["<s>", "<|im_end|>"]
        assert info["chat_template"] == LLAMA3
    with Server(path, *flags, "--tokenizer", tmp_path) as server:
        check(Web(server), other, ["Rainy.", "<|im_end|>", "a"], HERMES)
    assert "--tokenizer: " in refusal(path, "--tokenizer", tmp_path / "nowhere")


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"general.architecture": "gemma3"}, '"gemma3" is not one'),
        ({"general.type": "adapter"}, '"adapter", and not a model'),
        ({"llama.block_count": None}, "llama.block_count is missing"),
        ({"llama.attention.head_count_kv": [2, 2, 1]}, "llama.attention.head_count_kv is"),
        ({"llama.expert_count": 8}, "llama.expert_used_count is missing"),
        ({"llama.expert_shared_count": 1}, "llama.expert_shared_count is not supported"),
        ({"llama.attention.causal": False}, "llama.attention.causal is false"),
        ({"llama.rope.dimension_count": 8}, "llama.rope.dimension_count is 8, and only 16"),
        ({"llama.rope.scaling.type": "longrope"}, '"longrope" is not supported'),
        ({"llama.rope.scaling.factor": 2.0}, "rope_freqs.weight together with"),
        ({"llama.attention.key_length": 8, "llama.rope.dimension_count": 8}, "need 4 floats"),
        ({"general.sampling.top_p": 2.0}, "top_p is 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_setting_that_is_refused(tiny, tmp_path, keys, cause):
    path = write_model(tmp_path / "m.gguf", tiny, edit=lambda writer: set_keys(writer, keys))
    log = refusal(path)
    assert f"{path}: " in log and cause in log, log


def test_a_tensor_that_is_refused(tiny, tmp_path):
    def adding(name, kind):
        block = numpy.zeros((1, gguf.GGML_QUANT_SIZES[kind][1]), numpy.uint8)
        edit = {"edit": lambda writer: writer.add_tensor(name, block, raw_dtype=kind)}
        return refusal(write_model(tmp_path / "m.gguf", tiny, **edit))

    for kind in gguf.GGMLQuantizationType:
        if kind.name in ("IQ2_XS", "IQ4_XS", "TQ1_0", "MXFP4"):
            assert f"tensor extra: its type {kind.name} is not supported" in adding("extra", kind)
    log = adding("blk.0.attn_sinks.weight", gguf.GGMLQuantizationType.F32)
    assert "blk.0.attn_sinks.weight" in log and "not read" in log
    log = adding("blk.0.ffn_up_exps.weight", gguf.GGMLQuantizationType.F32)
    assert "blk.0.ffn_up_exps.weight of shape [1, 1] is not the matrices of 0 experts" in log
    assert "longrope" in adding("rope_factors_long.weight", gguf.GGMLQuantizationType.F32)


def test_quantized_weights_are_not_quantized_again(tiny, tmp_path):
    path = write_model(tmp_path / "m.gguf", tiny, lambda name: "Q8_0" if "_v" in name else "F16")
    assert "v_proj is quantized already" in refusal(path, "--quantization=fp8")


def test_a_damaged_file(tiny, tmp_path):
    path = write_model(tmp_path / "m.gguf", tiny)
    whole = path.read_bytes()
    last = gguf.GGUFReader(path).tensors[-1]
    offset_at = last.field.offset + sum(part.nbytes for part in last.field.parts) - 8
    for data, cause in [
        (whole[:-1], f"cut off: it ends before tensor {last.name} does"),
        (whole[:200], "cut off inside its header"),
        (whole + bytes(64), "64 bytes follow its last tensor"),
        (whole[:offset_at] + bytes(8) + whole[offset_at + 8 :], "overlap"),
        (whole[:4] + struct.pack("<I", 1) + whole[8:], "GGUF version 1 is not supported"),
        (whole[:8] + struct.pack("<Q", 1 << 60) + whole[16:], "the limit is"),
        (whole.replace(b"blk.1.ffn_up", b"blk.0.ffn_up"), "two tensors named blk.0.ffn_up.weight"),
        (whole.replace(b"llama.rope.freq_base", b"llama.context_length"), "has two of this name"),
        (b"version https://git-lfs.example/spec/v1", "git lfs pull"),
        (b"<!DOCTYPE html>", "not a GGUF file"),
    ]:
        path.write_bytes(data)
        assert cause in refusal(path)
    assert "big-endian" in refusal(write_model(path, tiny, endianess=gguf.GGUFEndian.BIG))


def test_parts_that_do_not_fit(tiny, tmp_path):
    first = write_model(tmp_path / "m.gguf", tiny, parts=3)
    _, second, third = sorted(tmp_path.iterdir())
    shutil.copy(first, tmp_path / "renamed.gguf")
    assert "part 1 of 3 by its split.no" in refusal(tmp_path / "renamed.gguf")
    assert f"2 GGUF models; name one of them: {first.name}, renamed.gguf" in refusal(tmp_path)

    key = b"split.tensors.count" + struct.pack("<I", gguf.GGUFValueType.INT32)
    first.write_bytes(first.read_bytes().replace(key + b"\x1f", key + b"\x20"))
    assert "split.tensors.count is 32, but the parts have 31" in refusal(first)
    third.replace(second)
    assert f"{second}: it is part 3 of 3" in refusal(first)
    second.unlink()
    assert f"{second}, part 2 of 3: No such file" in refusal(first)
