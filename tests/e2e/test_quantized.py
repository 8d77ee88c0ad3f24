"""Quantized safetensors. The oracles are the formats' own tools, and transformers on the weights
that those tools decode."""

import functools
import json
import shutil

import psutil
import pytest
import torch
import weights
from models import Oracle, edit_json, random_ids
from quantized import (
    WRITERS,
    Checkpoints,
    altered,
    assert_decodes_to,
    declaration_of,
    decode,
    projections,
    save_plain,
    save_tensors,
    source_model,
)
from server import Server, refusal
from test_oracle import check_against
from test_python_control import Client as Trainer
from weights import FLAGS, PROMPT, SETTINGS, probe, read_tensors
from wire import Client, pb

# ModelOpt's come last: it is slow to import, which goes on meanwhile.
FORMATS = ["fp8-tensor", "fp8-block", "fp8-fused", "compressed-8", "compressed-packed"]
FORMATS += ["gptq", "awq", "modelopt-fp8", "modelopt-nvfp4", "modelopt-fused", "modelopt-mixed"]
MORE = ["fp8-tensor-inv", "gptq-v2", "modelopt-channel", "modelopt-block"]
FULL_CACHE = (*FLAGS, "--kv-cache-dtype=none")  # some of the checkpoints declare a quantized one
EXACT = (*FULL_CACHE, "--dtype=float32", "--threads=1")
ATTENTION, DOWN = "model.layers.0.self_attn", "model.layers.0.mlp.down_proj"
SCATTERED = "model.layers.1.mlp.down_proj"  # GPTQ's is asymmetric, and in act-order


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory, request):
    checkpoints = Checkpoints(tmp_path_factory.mktemp("quantized"))
    if len(request.session.items) > 10:  # a few tests wait for their own tools alone
        for writer in WRITERS:
            checkpoints.start(writer)
    yield checkpoints
    for process in checkpoints.started.values():
        process.kill()


def scored(client):
    return client.generate(PROMPT, **SETTINGS, prompt_logprobs=0)


def digests(client):
    return {tensor.name: tensor.digest for tensor in client.command("Digest").tensors}


# Checkpoints that are quantized.


@pytest.mark.parametrize("name", [*FORMATS, *MORE])
def test_decoded_weights_are_the_tools_own(checkpoint, name, tmp_path):
    folder = checkpoint(name)
    assert_decodes_to(read_tensors(folder / "decoded"), folder, tmp_path / "out")


def test_the_checkpoints_hold_the_known_traps(checkpoint):
    tensors = read_tensors(checkpoint("compressed-packed"))
    gate, up = (tensors[f"model.layers.8.mlp.{p}_proj.weight_global_scale"] for p in ("gate", "up"))
    assert up > 1.5 * gate > 100
    assert read_tensors(checkpoint("fp8-fused"))[f"{ATTENTION}.qkv_proj.weight_scale"].dim() == 0
    tensors = read_tensors(checkpoint("compressed-8"))
    assert f"{ATTENTION}.k_scale" in tensors
    assert "model.layers.1.mlp.down_proj.input_scale" not in tensors
    assert tensors["model.layers.5.mlp.down_proj.input_zero_point"] != 0
    layers = declaration_of(checkpoint("modelopt-mixed"))["quantized_layers"]
    assert len({layer["quant_algo"] for layer in layers.values()}) == 5


def other_values(tensors):
    """The same format, with every tensor changed: moved by a row, or if it is a scale, enlarged."""

    def change(name, tensor):
        if name.endswith("weight_shape"):
            return tensor
        if tensor.numel() == 1:
            return tensor * 2 if tensor.is_floating_point() else tensor
        return tensor[torch.arange(len(tensor)) - 1]

    return {name: change(name, tensor) for name, tensor in tensors.items()}


@pytest.mark.parametrize("name", FORMATS)
def test_logprobs_on_any_ranks_and_after_sleep_and_reload(checkpoint, name, tmp_path):
    folder = checkpoint(name)
    with Server(folder, *EXACT) as server, Client(server) as client:
        cold = probe(client)
        check_against(Oracle(folder / "decoded"), client, random_ids(40), 6)
    with Server(folder, *EXACT, "-tp=3") as server, Client(server) as client:
        assert probe(client) == cold

    other = altered(folder, tmp_path, other_values(read_tensors(folder)))
    with Server(other, *EXACT, "-tp=2") as server, Client(server) as client:
        first = probe(client)
        assert first != cold
        client.command("Reload", folder=str(folder))
        assert probe(client) == cold
        client.command("Sleep", level=1)
        client.command("Wake")
        assert probe(client) == cold
        client.command("Sleep", level=2)
        assert client.command("Wake").lifecycle.missing_tensors > 0
        client.command("Reload")
        assert probe(client) == first


@pytest.mark.parametrize("name", [*FORMATS, *MORE[1:]])
def test_dummy_weights_have_the_declared_format_and_take_a_trainer_s(checkpoint, name, tmp_path):
    folder = checkpoint(name)
    shutil.copy(folder / "config.json", tmp_path)
    dummy = (tmp_path, *EXACT, "--load-format=dummy")
    with Server(*dummy) as server, Client(server) as client:
        made_up = probe(client)
        assert all(-20 < score.logprob < -0.1 for score in scored(client).prompt_logprobs)
        client.command("Reload", folder=str(folder))
        real = probe(client)
    assert real == weights.cold_start(folder, *EXACT)
    with Server(*dummy, "-tp=2") as server, Client(server) as client:
        assert probe(client) == made_up
        Trainer(server).update_weights(read_tensors(folder))
        assert probe(client) == real


def test_a_stream_s_zeros_are_checked_though_they_fill_nothing(checkpoint):
    folder, name = checkpoint("gptq-v2"), f"{DOWN}.qzeros"  # they are symmetric
    tensors = {k: v for k, v in read_tensors(folder).items() if k.startswith(DOWN)}
    with Server(folder, *EXACT) as server, Client(server) as client:
        cold = probe(client)
        update = weights.Update(client, tensors | {name: tensors[name] - 1})
        call = update.write(tensors.keys() - {name}).start_piece(name)
        assert f"{name} is asymmetric" in client.finish(call, pb.INVALID_ARGUMENT).message
        refused = client.finish(client.submit(PROMPT), pb.FAILED_PRECONDITION)
        assert f"{DOWN}.qweight" in refused.message
        weights.update(client, tensors, piece_bytes=1000)
        assert probe(client) == cold


@pytest.mark.parametrize("name", ["compressed-8", "compressed-packed", "gptq", "modelopt-nvfp4"])
def test_with_rounded_activations(checkpoint, name):
    """Under 16 bits, inputs of integer and FP4 weights are rounded to 8 bits in blocks of 32."""
    folder, flags = checkpoint(name), (*FULL_CACHE, "--dtype=bfloat16")
    with Server(folder, *flags, "--threads=2") as server, Client(server) as client:
        alone = scored(client)
    crowded = ("-tp=3", "--max-num-batched-tokens=17")
    with Server(folder, *flags, *crowded) as server, Client(server) as client:
        crowd = [client.submit(random_ids(9 * i, i), max_tokens=20) for i in range(1, 4)]
        assert scored(client).bits == alone.bits
        for call in crowd:
            client.finish(call)
    portable = {"ROUSE_CPU_ISA": "portable"}
    with Server(folder, *flags, env=portable) as server, Client(server) as client:
        assert scored(client).bits == alone.bits

    ids, oracle = PROMPT + alone.sample.ids, Oracle(folder / "decoded")
    chosen = range(len(ids) - 1), ids[1:]
    exact = oracle.logprobs(ids[:-1])[chosen]
    oracle.model.bfloat16()
    theirs = oracle.logits(ids[:-1]).float().log_softmax(-1)[chosen]
    ours = torch.tensor([score.logprob for score in alone.prompt_logprobs + alone.sample.logprobs])
    assert (ours - exact).norm() < 2 * (theirs - exact).norm()


@pytest.mark.parametrize("name", ["compressed-8", "fp8-block"])
def test_scales_of_eight_bits_outlive_level_two(checkpoint, name, tmp_path):
    folder = checkpoint(name)
    scales = [key for key in read_tensors(folder) if "_scale" in key or "zero_point" in key]
    with Server(folder, *EXACT, "-tp=2") as server, Client(server) as client:
        cold = probe(client)
        client.command("Sleep", level=2)
        client.command("Wake")
        client.command("Reload", folder=str(altered(folder, tmp_path, dict.fromkeys(scales))))
        assert probe(client) == cold


def test_a_folder_must_have_the_served_format_and_its_groups_scales(checkpoint, tmp_path):
    folder = checkpoint("gptq")
    with Server(folder, *EXACT) as server, Client(server) as client:
        cold = probe(client)

        def refused(source):
            call = client.start_command("Reload", folder=str(source))
            while call.code is None:
                client.receive()
            assert call.code in (pb.INVALID_ARGUMENT, pb.UNIMPLEMENTED), call.message
            assert probe(client) == cold
            return call.message

        for part in (f"{SCATTERED}.{part}" for part in ("scales", "qzeros", "g_idx")):
            assert part in refused(altered(folder, tmp_path, {part: None}))
        # The same names and shapes, with zeros that mean something else.
        refused(altered(folder, tmp_path, checkpoint_format="gptq_v2"))
        assert "_proj" in refused(folder / "decoded")

        client.command("Sleep", level=2)
        client.command("Wake")
        missing = {name for name, digest in digests(client).items() if not digest}
        assert {f"{SCATTERED}.{part}" for part in ("qweight", "scales", "qzeros")} <= missing


def test_gptq_v2_codes_at_their_zeros_are_zero(checkpoint, tmp_path):
    source = checkpoint("gptq-v2")
    tensors, eights = read_tensors(source), 0x88888888 - 2**32
    flat = {k: torch.full_like(tensors[k], eights) for k in (f"{DOWN}.qweight", f"{DOWN}.qzeros")}
    ours = decode(altered(source, tmp_path / "model", flat), tmp_path / "out")
    assert not ours[f"{DOWN}.weight"].any()


def test_gptq_v2_zeros_under_the_label_of_v1(checkpoint, tmp_path):
    """Symmetric zeros give the wrong label away. The first layer is the symmetric one."""
    source = checkpoint("gptq-v2")
    ours = decode(altered(source, tmp_path / "model", checkpoint_format="gptq"), tmp_path / "out")
    name = f"{DOWN}.weight"
    assert ours[name].equal(read_tensors(source / "decoded")[name].flatten())


@pytest.mark.parametrize(
    "names",
    [
        ["k_scale", "v_proj.v_scale", "q_scale", "prob_output_scale"],
        ["k_proj.k_scale", "v_scale"],
        ["qkv_proj.k_scale", "kv_scale"],
        [f"{p}_proj.output_scale" for p in "qkv"],
    ],
    ids=lambda names: names[0],
)
def test_every_spelling_of_a_kv_scale_leaves_a_full_cache_alone(checkpoint, names, tmp_path):
    source = checkpoint("fp8-tensor")
    extra = {f"{ATTENTION}.{name}": torch.tensor(8.0) for name in names}
    extra |= {f"{ATTENTION}.{p}_zero_point": torch.zeros(1).to(torch.int8) for p in "qkv"}
    with Server(altered(source, tmp_path, extra), *EXACT) as server, Client(server) as client:
        check_against(Oracle(source / "decoded"), client, random_ids(20), 2)


def test_the_tensors_outweigh_an_ignore_list(checkpoint, tmp_path):
    """As a substring, the list would take in layer 10 too. And it does not name the last layer."""
    source = checkpoint("compressed-packed")
    ignoring = altered(source, tmp_path / "model", ignore=["model.layers.1", "mlp.gate"])
    assert_decodes_to(read_tensors(source / "decoded"), ignoring, tmp_path / "out")


@pytest.mark.parametrize(
    ("name", "file"),
    [("gptq-v2", "quantize_config.json"), ("awq", "quant_config.json"), ("modelopt-nvfp4", None)],
)
def test_a_declaration_in_a_file_of_its_own(checkpoint, name, file, tmp_path):
    source = checkpoint(name)
    folder = altered(source, tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    declared = config.pop("quantization_config")
    (folder / "config.json").write_text(json.dumps(config))
    del declared["quant_method"]
    if name == "awq":
        declared |= {"w_bit": declared.pop("bits"), "q_group_size": declared.pop("group_size")}
        declared["version"] = "GEMM"
    if file:
        (folder / file).write_text(json.dumps(declared))
    assert_decodes_to(read_tensors(source / "decoded"), folder, tmp_path / "out")


def test_phi3_in_floats(tmp_path):
    folder = save_plain(tmp_path, source_model(2, torch.float32, "phi3", sliding_window=30))
    with Server(folder, *FLAGS, "-tp=3") as server, Client(server) as client:
        check_against(Oracle(folder), client, random_ids(70), 6)


# Refusals.

ROTATION = {"config_groups": {"R1": {"type": "hadamard", "apply": [{"targets": ["Linear"]}]}}}
SPARSITY = {"format": "sparse-24-bitmask", "sparsity_structure": "2:4", "targets": ["Linear"]}


@pytest.mark.parametrize(
    ("name", "declared", "words"),
    [
        ("compressed-8", {"transform_config": ROTATION}, "transform_config"),
        ("compressed-8", {"sparsity_config": SPARSITY}, "sparsity_config"),
        ("compressed-packed", {"format": "marlin-24"}, "marlin-24"),
        ("gptq", {"checkpoint_format": "marlin"}, "marlin"),
        ("gptq", {"is_marlin_format": True}, "marlin"),
        ("gptq", {"quant_method": "exl3"}, "exl3"),
        ("gptq", {"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ("awq", {"version": "gemv"}, "gemv"),
        ("modelopt-fp8", {"quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        ("modelopt-mixed", {"quantized_layers": {DOWN: {"quant_algo": "MXFP8"}}}, "MXFP8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_format_that_rouse_lacks_is_refused_by_name(checkpoint, name, declared, words, tmp_path):
    folder = altered(checkpoint(name), tmp_path, **declared)
    assert words in refusal(folder, *FLAGS).replace(str(folder), "")


def ending_in(value):
    def change(tensor):
        wide = tensor.float() if tensor.is_floating_point() else tensor.clone()
        wide.view(-1)[-1] = value
        return wide.to(tensor.dtype)

    return change


NAN, INFINITY = float("nan"), float("inf")
HARMS = {
    "no scale": ("fp8-tensor", f"{DOWN}.weight_scale", lambda _: None),
    "no block scales": ("fp8-block", f"{DOWN}.weight_scale_inv", lambda _: None),
    "turned blocks": ("fp8-block", f"{DOWN}.weight_scale_inv", lambda t: t.T),
    "an infinite scale": ("fp8-tensor", f"{DOWN}.weight_scale", ending_in(INFINITY)),
    "a NaN code": ("fp8-block", f"{DOWN}.weight", ending_in(NAN)),
    "no zeros": ("compressed-packed", f"{DOWN}.weight_zero_point", lambda _: None),
    "no columns' groups": ("compressed-packed", f"{DOWN}.weight_g_idx", lambda _: None),
    "a row of scales short": ("compressed-packed", f"{DOWN}.weight_scale", lambda t: t[1:]),
    "a global scale of 0": (
        "compressed-packed",
        "model.layers.8.mlp.up_proj.weight_global_scale",
        ending_in(0),
    ),
    "a NaN exponent": (
        "compressed-packed",
        "model.layers.9.mlp.up_proj.weight_scale",
        ending_in(255),
    ),
    "a NaN scale": ("gptq", f"{DOWN}.scales", ending_in(NAN)),
    "a group too few": ("gptq", f"{DOWN}.scales", lambda t: t[1:]),
    "no such group": ("gptq", f"{SCATTERED}.g_idx", ending_in(3)),
    "no order": ("gptq", f"{SCATTERED}.g_idx", lambda _: None),
    "a bias that is not zero": ("gptq", f"{DOWN}.bias", ending_in(1)),
    "a NaN block scale": ("modelopt-nvfp4", f"{DOWN}.weight_scale", ending_in(NAN)),
    "no global scale": ("modelopt-nvfp4", f"{DOWN}.weight_scale_2", lambda _: None),
    "scaled inputs": ("modelopt-nvfp4", f"{DOWN}.pre_quant_scale", lambda _: torch.ones(336)),
}


@pytest.mark.parametrize("harm", HARMS)
def test_a_bad_tensor_is_refused_by_name(checkpoint, harm, tmp_path):
    name, tensor, change = HARMS[harm]
    source = checkpoint(name)
    folder = altered(source, tmp_path, {tensor: change(read_tensors(source).get(tensor))})
    assert tensor in refusal(folder, *FLAGS)


def test_mxfp8_is_refused_by_name_under_any_declaration(checkpoint, tmp_path):
    scales = {f"{DOWN}.weight_scale": torch.full((256, 12), 120, dtype=torch.uint8)}
    assert "MXFP8" in refusal(altered(checkpoint("compressed-8"), tmp_path, scales), *FLAGS)


# Online quantization.


def rounded_fp8(weight, rows, columns):
    result = torch.empty_like(weight)
    for top in range(0, weight.shape[0], rows):
        for left in range(0, weight.shape[1], columns):
            block = weight[top : top + rows, left : left + columns]
            scale = block.abs().max() / 448 if block.any() else 1
            codes = (block / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
            result[top : top + rows, left : left + columns] = codes.float() * scale
    return result


def rounded_int8(weight):
    scales = weight.abs().amax(1, keepdim=True) / 127
    return (weight / scales).nan_to_num().round() * scales


def rounded_mxfp4(weight):
    from compressed_tensors.quantization import fake_quantize, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams

    if weight.shape[1] % 32:
        return weight
    args = preset_name_to_scheme("MXFP4", ["Linear"]).weights
    scales, zeros = calculate_qparams(*weight.unflatten(1, (-1, 32)).aminmax(dim=-1), args)
    return fake_quantize(weight, scales, zeros, args)


ONLINE = {
    "fp8": lambda weight: rounded_fp8(weight, *weight.shape),
    "fp8_per_tensor": lambda weight: rounded_fp8(weight, *weight.shape),
    "fp8_per_channel": lambda weight: rounded_fp8(weight, 1, weight.shape[1]),
    "fp8_per_block": lambda weight: (
        weight if weight.shape[1] % 128 else rounded_fp8(weight, 128, 128)
    ),
    "int8_per_channel_weight_only": rounded_int8,
    "mxfp4": rounded_mxfp4,
}


@pytest.fixture(scope="module")
def floats(tmp_path_factory):
    """A 16-bit model and its folder. No block divides the width of its MLP, and a row is zero."""
    model = source_model(2, intermediate_size=400)
    model.model.layers[0].mlp.up_proj.weight[5] = 0
    return model, save_plain(tmp_path_factory.mktemp("floats"), model)


def save_rounded(folder, model, scheme, ignored=()):
    modules = {k: module for k, module in projections(model).items() if k not in ignored}
    return save_plain(
        folder, model, {k: ONLINE[scheme](m.weight.float()) for k, m in modules.items()}
    )


@pytest.mark.parametrize("scheme", ONLINE)
def test_online_weights_are_rounded_as_torch_rounds_them(floats, scheme, tmp_path):
    model, folder = floats
    expected = read_tensors(save_rounded(tmp_path / "rounded", model, scheme))
    assert_decodes_to(expected, folder, tmp_path / "out", scheme)


@pytest.mark.parametrize("scheme", list(ONLINE)[1:])
def test_an_update_is_quantized_in_place(floats, scheme, tmp_path):
    model, folder = floats
    flags, tensors = (*EXACT, f"--quantization={scheme}"), read_tensors(folder)
    with Server(folder, *flags) as server, Client(server) as client:
        cold = probe(client)
        check_against(Oracle(save_rounded(tmp_path / "rounded", model, scheme)), client, PROMPT, 2)

    # Larger, so that a scale left over from them would show.
    other = altered(
        folder, tmp_path / "other", {k: 2 * v for k, v in other_values(tensors).items()}
    )
    with Server(other, *flags, "-tp=3") as server, Client(server) as client:
        first, before = probe(client), client.command("Digest")
        weights.update(client, tensors, piece_bytes=50002)
        assert probe(client) == cold != first
        client.command("Sleep", level=1)
        client.command("Wake")
        assert probe(client) == cold
        client.command("Sleep", level=2)
        client.command("Wake")
        client.command("Reload")
        after = client.command("Digest")
        assert (probe(client), after.digest) == (first, before.digest)
        assert [rank.addresses for rank in after.ranks] == [r.addresses for r in before.ranks]


def test_a_weight_that_is_not_finite_is_not_quantized(floats, tmp_path):
    folder, name = floats[1], f"{DOWN}.weight"
    tensors = read_tensors(folder)
    bad = {name: ending_in(NAN)(tensors[name])}  # which only the last rank holds
    with Server(folder, *FLAGS, "--quantization=fp8", "-tp=2") as server, Client(server) as client:
        cold = probe(client)
        call = weights.Update(client, bad).start_piece(name)
        assert name in client.finish(call, pb.INVALID_ARGUMENT).message
        assert name in client.finish(client.submit(PROMPT), pb.FAILED_PRECONDITION).message
        weights.update(client, {name: tensors[name]})
        assert probe(client) == cold


PATTERNS = ["model.layers.1.mlp.up_proj", r"re:model\.layers\.1\.self_attn\.[qk]", "*.2.*o_proj"]
PATTERNS += ["model.layers.3.mlp.gate", "re:layers"]  # no substring counts, so these match nothing


@pytest.mark.parametrize(
    "flags",
    [
        ["--quantization-config", json.dumps({"ignore": PATTERNS})],
        ["--quantization-config.ignore", json.dumps(PATTERNS)],
    ],
    ids=["json", "dotted"],
)
def test_ignored_layers_stay_as_they_are(flags, tmp_path):
    model = source_model(11, hidden_size=64, intermediate_size=64)
    ignored = ["1.mlp.up_proj", "1.self_attn.q_proj", "1.self_attn.k_proj", "2.self_attn.o_proj"]
    ignored = [f"model.layers.{name}" for name in ignored]
    oracle = Oracle(save_rounded(tmp_path / "rounded", model, "mxfp4", ignored))
    folder = save_plain(tmp_path / "model", model)
    with Server(folder, *EXACT, "--quantization=mxfp4", *flags) as server, Client(server) as client:
        check_against(oracle, client, PROMPT, 2)


@pytest.mark.parametrize(
    "declared",
    [
        {"quant_method": "compressed-tensors", "kv_cache_scheme": {"num_bits": 8, "type": "float"}},
        {"quant_method": "modelopt", "quant_algo": None, "kv_cache_quant_algo": "FP8"},
    ],
    ids=lambda declared: declared["quant_method"],
)
def test_a_checkpoint_with_only_kv_scales_can_be_quantized(floats, declared, tmp_path):
    model, folder = floats
    expected = read_tensors(save_rounded(tmp_path / "rounded", model, "fp8"))
    folder = altered(folder, tmp_path / "model")
    edit_json(folder / "config.json", quantization_config=declared)
    assert_decodes_to(expected, folder, tmp_path / "out", "fp8")


def test_one_line_says_which_layers_stay(floats):
    ignore = json.dumps({"ignore": ["*.1.self_attn.v_proj"]})
    flags = ["--quantization=mxfp4", "--quantization-config", ignore, "-tp=2"]
    with Server(floats[1], *FLAGS, *flags) as server:
        (line,) = [line for line in server.log.splitlines() if "down_proj" in line]
    staying = "".join(part for part in line.split(";") if "bfloat16" in part)
    assert all(
        name in staying for name in ("embed_tokens", "lm_head", "down_proj", "1.self_attn.v")
    )
    assert "q_proj" not in staying and "0.self_attn.v" not in staying


# Fake quantization.


@pytest.mark.parametrize("scheme", ["fp8", "nvfp4"])
def test_fake_weights_are_rounded_as_modelopt_rounds_them(checkpoint, scheme, tmp_path):
    folder = checkpoint("modelopt-floats")
    flags = (*EXACT, f"--fake-quant=weights={scheme}", "-tp=3")
    flags += "--quantization-config.ignore+", "*.1.self_attn.q_proj"
    with Server(folder / scheme, *EXACT, "-tp=3") as server, Client(server) as client:
        expected = probe(client), digests(client)
    tensors = read_tensors(folder)
    other = altered(folder, tmp_path, {k: 2 * v for k, v in other_values(tensors).items()})
    with Server(other, *flags) as server, Client(server) as client:
        assert f"float32, rounded as {scheme.upper()}: model.layers.0.self_attn.q" in server.log
        weights.update(client, tensors, piece_bytes=50002)
        assert probe(client) == expected[0]
        client.command("Sleep", level=2)
        client.command("Wake")
        client.command("Reload", folder=str(folder))
        assert (probe(client), digests(client)) == expected
        name = f"{ATTENTION}.o_proj.weight"
        call = weights.Update(client, {name: ending_in(NAN)(tensors[name])}).start_piece(name)
        assert name in client.finish(call, pb.INVALID_ARGUMENT).message


def test_quantized_weights_are_not_faked(checkpoint):
    log = refusal(checkpoint("fp8-block"), *FLAGS, "--fake-quant=weights=nvfp4")
    assert "--fake-quant of weights is for 16-bit checkpoints" in log


# Memory.


def test_weights_stay_packed_in_memory(checkpoint, tmp_path):
    """Beside a model of almost no weights, whose memory is the cache and the fixed overhead."""
    source, width, inner, layers = checkpoint("gptq-v2"), 1024, 4096, 8
    shapes = {f"self_attn.{p}_proj": (width, width) for p in "qkvo"}
    shapes |= {"mlp.gate_proj": (inner, width), "mlp.up_proj": (inner, width)}
    shapes |= {"mlp.down_proj": (width, inner)}
    words = functools.partial(torch.randint, -(2**31), 2**31, dtype=torch.int32)
    layer = {f"{n}_layernorm.weight": torch.ones(width) for n in ("input", "post_attention")}
    for name, (rows, columns) in shapes.items():
        layer[f"{name}.qweight"] = words((columns // 8, rows))
        layer[f"{name}.qzeros"] = words((columns // 128, rows // 8))
        layer[f"{name}.scales"] = torch.full((columns // 128, rows), 0.005).half()
    tensors = {f"model.layers.{i}.{k}": v for i in range(layers) for k, v in layer.items()}
    tensors["model.norm.weight"] = torch.ones(width)
    tensors["model.embed_tokens.weight"] = torch.randn(331, width).half()
    save_tensors(tmp_path, tensors)
    shutil.copy(source / "config.json", tmp_path)
    edit_json(
        tmp_path / "config.json",
        hidden_size=width,
        intermediate_size=inner,
        num_hidden_layers=layers,
        num_attention_heads=16,
        num_key_value_heads=16,
        tie_word_embeddings=True,
        quantization_config=declaration_of(source) | {"sym": False, "dynamic": {}},
    )

    def resident(folder):
        flags = (*FLAGS, "--max-model-len=64", "--threads=2")
        with Server(folder, *flags, poison=False) as server, Client(server) as client:
            client.generate(PROMPT[:4], max_tokens=2)
            pids = [server.process.pid, *server.rank_pids()]
            return sum(psutil.Process(pid).memory_info().rss for pid in pids)

    packed = (tmp_path / "model.safetensors").stat().st_size
    assert 0.9 * packed < resident(tmp_path) - resident(source) < 1.1 * packed
