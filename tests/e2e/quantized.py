"""Small quantized checkpoints that the formats' own tools write, and the same tools decode.

Each tool runs in a process of its own, since some of them patch torch and transformers.
"""

import copy
import functools
import json
import multiprocessing
import shutil
import subprocess
import sys
from importlib.machinery import ModuleSpec
from types import SimpleNamespace
from unittest import mock

import torch
import transformers
from models import SIZES, edit_json, random_ids, random_model
from safetensors.torch import save_file
from server import BUILD, PATIENCE, ROOT
from weights import read_tensors

sys.path.append(str(ROOT / "tests/bench"))

# Two ranks cut the MLP at 192 and the keys at 64, and three cut the heads at 192: within groups.
WIDTHS = {
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
RAGGED = {**WIDTHS, "hidden_size": 192, "intermediate_size": 336, "head_dim": 48}
CALIBRATION = random_ids(16)


def source_model(layers, dtype=torch.bfloat16, family="llama", **changes):
    sizes = {**SIZES, **WIDTHS, "num_hidden_layers": layers, "pad_token_id": 0, **changes}
    model = random_model(transformers.AutoConfig.for_model(family, **sizes)).to(dtype)
    model.config.architectures, model.config.dtype = [type(model).__name__], dtype
    return model.requires_grad_(False)


def projections(model):
    return {name: module for name, module in model.named_modules() if name.endswith("_proj")}


def layer_of(name):
    return int(name.split(".")[2])


def save_tensors(folder, tensors):
    folder.mkdir(exist_ok=True)
    save_file({k: v.contiguous().clone() for k, v in tensors.items()}, folder / "model.safetensors")


def save_plain(folder, model, changes=None):
    """`model`, with the weights of some modules replaced."""
    changes = {f"{name}.weight": weight for name, weight in (changes or {}).items()}
    save_tensors(folder, model.state_dict() | changes)
    model.config.save_pretrained(folder)
    return folder


def save_packed(folder, model, packed, decoded, declaration):
    """`packed` has each quantized module's tensors, which take the place of its weight."""
    tensors = {k: v for k, v in model.state_dict().items() if k[: -len(".weight")] not in packed}
    tensors |= {f"{name}.{k}": v for name, own in packed.items() for k, v in own.items()}
    save_tensors(folder, tensors)
    model.config.save_pretrained(folder)
    edit_json(folder / "config.json", quantization_config=declaration)
    save_plain(folder / "decoded", model, decoded)


def own_tensors(tensors, module):
    return {k[len(module) + 1 :]: v for k, v in tensors.items() if k.startswith(module + ".")}


# compressed-tensors


def decode_compressed(own, scheme):
    """The library decodes in the type of the scales, and FP4 in bfloat16. This asks for float32."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import dequantize

    compressor = BaseCompressor.get_value_from_registry(scheme.format)
    if "fp4" not in scheme.format:
        widened = own | {"weight_scale": own["weight_scale"].float()}
        return compressor.decompress(widened, scheme)["weight"]
    rows, pairs = own["weight_packed"].shape
    levels = unpack_fp4_from_uint8(own["weight_packed"], rows, 2 * pairs, torch.float32)
    scales = compressor.decompress(own, scheme)["weight_scale"].float()
    return dequantize(levels, scales, None, scheme.weights, None, own.get("weight_global_scale"))


def save_compressed(folder, model, schemes, **config):
    from harness.rounding import save_rounded

    packed = copy.deepcopy(model)
    save_rounded(packed, folder, schemes, CALIBRATION, **config)
    tensors = read_tensors(folder)
    decoded = {
        name: decode_compressed(own_tensors(tensors, name), module.quantization_scheme)
        for name, module in packed.named_modules()
        if hasattr(module, "weight_scale")
    }
    save_plain(folder / "decoded", model, decoded)


def save_by_layers(folder, schemes, head, **config):
    """A layer for each scheme, and then one whose fused parts all differ. `head` is an index."""
    model = source_model(len(schemes) + 1)
    for i, scheme in enumerate(schemes):
        scheme.targets = [rf"re:model\.layers\.{i}\..*_proj"]
    last = [name for name in projections(model) if layer_of(name) == len(schemes)]
    for i, name in enumerate(last[1:]):  # the first is left in 16 bits
        schemes[-1 - i].targets.append(name)
    schemes[head].targets.append("lm_head")
    for layer in model.model.layers:  # so that no two parts have one global scale by chance
        layer.mlp.up_proj.weight *= 0.5
    save_compressed(folder, model, schemes, ignore=last[:1], **config)


def scatter_columns(folder, layer):
    """Makes a layer `actorder: group`, which the library has ceased to write."""
    from compressed_tensors.compressors import pack_to_int32, unpack_from_int32

    tensors, decoded = read_tensors(folder), read_tensors(folder / "decoded")
    for key in [k for k in tensors if k.endswith("weight_packed") and f"layers.{layer}." in k]:
        name = key.removesuffix("_packed")
        shape = decoded[name].shape
        order = torch.randperm(shape[1], generator=torch.Generator().manual_seed(len(key)))
        tensors[key] = pack_to_int32(unpack_from_int32(tensors[key], 4, shape)[:, order], 4)
        tensors[name + "_g_idx"] = (order // 128).int()
        decoded[name] = decoded[name][:, order]
    save_tensors(folder, tensors)
    save_tensors(folder / "decoded", decoded)
    declared = declaration_of(folder)
    for group in declared["config_groups"].values():
        if any(rf"\.{layer}\." in target or f".{layer}." in target for target in group["targets"]):
            group["weights"]["actorder"] = "group"
    edit_json(folder / "config.json", quantization_config=declared)


def write_compressed(root):
    from harness.rounding import scheme

    static = {"strategy": "tensor", "dynamic": False, "observer": "minmax"}
    cache = {"num_bits": 8, "type": "float", "strategy": "tensor"}
    eight_bits = [
        scheme("FP8"),
        scheme("FP8_DYNAMIC"),
        scheme("FP8_BLOCK"),
        scheme("W8A8"),
        scheme("W8A8", static, strategy="tensor"),
        scheme("W8A8", static | {"symmetric": False}),
    ]
    save_by_layers(root / "compressed-8", eight_bits, head=1, kv_cache_scheme=cache)

    channels = {"strategy": "channel", "group_size": None}
    packed = [
        scheme("W4A16_ASYM", actorder="weight"),  # scattered below
        scheme("W4A16", **channels),
        scheme("W8A16", **channels, symmetric=False),
        scheme("W3A16", group_size=64, symmetric=False),
        scheme("NVFP4A16"),
        scheme("W4A16", actorder="weight"),
        scheme("W4A16_ASYM", group_size=32),
        scheme("W8A16"),
        scheme("NVFP4"),
        scheme("MXFP4"),
    ]
    save_by_layers(root / "compressed-packed", packed, head=5)
    scatter_columns(root / "compressed-packed", 0)


# quant_method: fp8


def write_fp8(root):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    def round_trip(weight, block):
        """transformers takes only whole blocks, so the weight is padded with zeros meanwhile."""
        config = transformers.FineGrainedFP8Config(weight_block_size=block)
        quantizer, (rows, columns) = SimpleNamespace(quantization_config=config), weight.shape
        if block:
            weight = torch.nn.functional.pad(weight, (0, -columns % 128, 0, -rows % 128))
        codes, scales = Fp8Quantize(quantizer).convert({"m.weight": weight}).values()
        both = {"weight$": codes, "weight_scale_inv": scales}
        decoded = Fp8Dequantize(quantizer).convert(both)["weight"]
        return codes[:rows, :columns], scales, decoded[:rows, :columns]

    def save(name, model, block, spell, **declaration):
        packed, decoded = {}, {}
        for key, module in projections(model).items():
            if not key.endswith(tuple(declaration.get("modules_to_not_convert", ()))):
                codes, scales, decoded[key] = round_trip(module.weight, block)
                packed[key] = {"weight": codes, **spell(scales)}
        declaration |= {"quant_method": "fp8"} | ({"weight_block_size": block} if block else {})
        save_packed(root / name, model, packed, decoded, declaration)

    def as_vllm(scale):
        return {"weight_scale": scale.reshape(()), "input_scale": torch.tensor(0.02)}

    def as_transformers(scale):
        return {"weight_scale_inv": scale.reshape(()), "activation_scale": torch.tensor(0.02)}

    model = source_model(2, **RAGGED)
    dynamic = {"activation_scheme": "dynamic", "modules_to_not_convert": ["1.self_attn.v_proj"]}
    save("fp8-block", model, [128, 128], lambda scales: {"weight_scale_inv": scales}, **dynamic)
    save("fp8-tensor", model, None, as_vllm, activation_scheme="static")
    save("fp8-tensor-inv", model, None, as_transformers, activation_scheme="static")
    save("fp8-fused", source_model(1, family="phi3"), None, as_vllm, activation_scheme="static")


# ModelOpt

QUANTIZERS = ("weight_quantizer", "input_quantizer")


def write_modelopt(root):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, NVFP4QTensor

    def decode(own, shape):
        if "weight_scale_2" in own:
            scales = {"scale": own["weight_scale"], "double_scale": own["weight_scale_2"]}
            packed = NVFP4QTensor(shape, torch.float32, own["weight"])
            return packed.dequantize(**scales, block_sizes={-1: 16})
        scale, packed = own["weight_scale"], FP8QTensor(shape, torch.float32, own["weight"])
        if scale.dim() == 4:
            return packed.dequantize(scale=scale[:, 0, :, 0], block_sizes={-1: 128, -2: 128})
        return packed.dequantize(scale=scale.reshape(-1, 1))

    def only(modules, recipe):
        """A recipe's rules for weights and inputs, held to these modules."""
        rules = [r for r in recipe["quant_cfg"][1:3] if r["quantizer_name"].endswith(QUANTIZERS)]
        return [rule | {"quantizer_name": modules + rule["quantizer_name"]} for rule in rules]

    mixed = [{"quantizer_name": "*", "enable": False}]
    mixed += only("*.0.self_attn", mtq.FP8_DEFAULT_CFG) + only("*.0.mlp", mtq.NVFP4_DEFAULT_CFG)
    mixed += only("*.1.self_attn", mtq.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG)
    mixed += only("*.1.mlp", mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG)
    mixed += only("*.2.mlp", mtq.W4A16_NVFP4_CFG)

    for name, model, recipe in [
        ("modelopt-fp8", source_model(2), mtq.FP8_DEFAULT_CFG),
        ("modelopt-channel", source_model(1), mtq.FP8_PER_CHANNEL_PER_TOKEN_CFG),
        ("modelopt-block", source_model(1), mtq.FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG),
        ("modelopt-nvfp4", source_model(2, **RAGGED), mtq.NVFP4_DEFAULT_CFG),
        ("modelopt-fused", source_model(1, family="phi3"), mtq.NVFP4_DEFAULT_CFG),
        ("modelopt-mixed", source_model(3), {"quant_cfg": mixed, "algorithm": "max"}),
    ]:
        recipe = {**recipe, "quant_cfg": recipe["quant_cfg"] + mtq.FP8_KV_CFG["quant_cfg"]}
        packed = mtq.quantize(
            copy.deepcopy(model), recipe, lambda m: m(torch.tensor([CALIBRATION]))
        )
        export_hf_checkpoint(packed, export_dir=root / name)
        tensors = read_tensors(root / name)
        decoded = {
            key: decode(own_tensors(tensors, key), module.weight.shape)
            for key, module in projections(model).items()
            if f"{key}.weight_scale" in tensors
        }
        save_plain(root / name / "decoded", model, decoded)

    # Floats, and below them the same as each format rounds them. Three ranks cut the heads within
    # blocks of 16, and no block divides the MLP.
    model = source_model(2, intermediate_size=200, head_dim=20)
    model.model.layers[0].mlp.up_proj.weight[5] = 0
    model.model.layers[0].mlp.up_proj.weight[6] *= 1e-6  # its scales are below FP8's smallest
    folder, fp8, nvfp4 = save_plain(root / "modelopt-floats", model), {}, {}
    for key, module in projections(model).items():
        if not key.endswith(("down_proj", "1.self_attn.q_proj")):
            packed, scale = FP8QTensor.quantize(module.weight.float())
            fp8[key] = packed.dequantize(scale=scale)
            packed, scale, double_scale = NVFP4QTensor.quantize(module.weight.float(), 16)
            nvfp4[key] = packed.dequantize(
                scale=scale, double_scale=double_scale, block_sizes={-1: 16}
            )
    save_plain(folder / "fp8", model, fp8)
    save_plain(folder / "nvfp4", model, nvfp4)


# GPTQ and AWQ, by AutoRound's packers. The scales and the declarations are ours.


def fit_groups(weight, bits, group_size, sym):
    """Scales and zeros, [rows][groups]."""
    groups = weight.float().view(len(weight), -1, group_size if group_size > 0 else weight.shape[1])
    low, high = groups.aminmax(dim=-1)
    if sym:
        low, high = -groups.abs().amax(-1), groups.abs().amax(-1)
    scales = ((high - low) / (2**bits - 1)).half()
    zeros = torch.full_like(low, 2 ** (bits - 1)) if sym else (-low / scales).round()
    return scales, zeros.int()


def write_gptq_and_awq(root):
    # It imports this for its calibration data, which packing does not need.
    spec = ModuleSpec("datasets", None)
    sys.modules["datasets"] = mock.MagicMock(__spec__=spec, __version__="5.0.0")
    from auto_round.export.export_to_awq.utils import WQLinear_GEMM, dequantize_gemm
    from auto_round_extension.torch import qlinear_torch, qlinear_torch_zp

    def pack(kind, weight, bits, group_size, scales, zeros):
        packed = kind(bits, group_size, weight.shape[1], len(weight), bias=False)
        packed.device = "cpu"
        packed.pack(SimpleNamespace(weight=weight, bias=None), scales, zeros, device="cpu")
        return packed

    def pack_gptq(linear, kind, bits, group_size, sym, desc_act):
        """Its packer knows no act-order. So it packs and decodes the columns in their groups'
        order, and then packs the codes in the layer's order, with a group for each column."""
        weight, columns = linear.weight, linear.in_features
        order = torch.randperm(columns) if desc_act else torch.arange(columns)
        scales, zeros = fit_groups(weight[:, order], bits, group_size, sym)
        packed = pack(kind, weight[:, order], bits, group_size, scales, zeros)
        groups = order.argsort() // packed.group_size
        own = packed.state_dict() | {"g_idx": groups.int()}
        if desc_act:
            own["qweight"] = pack(
                kind, weight, bits, 1, scales[:, groups], zeros[:, groups]
            ).qweight
        packed.scales = packed.scales.float()
        return own, packed(torch.eye(columns)).T[:, order.argsort()]

    def save_gptq(name, label, kind, *layers):
        """The first layer's settings are the checkpoint's, and `dynamic` has the others'."""
        keys = ("bits", "group_size", "sym", "desc_act")
        layers = [dict(zip(keys, layer, strict=True)) for layer in layers]
        model, packed, decoded = source_model(len(layers), torch.float16), {}, {}
        for key, linear in projections(model).items():
            packed[key], decoded[key] = pack_gptq(linear, kind, **layers[layer_of(key)])
            # AutoGPTQ saves a bias for a layer that has none.
            packed[key]["bias"] = torch.zeros(linear.out_features, dtype=torch.float16)
        dynamic = {rf"+:.*\.{i}\..*": layer for i, layer in enumerate(layers) if i}
        declaration = {"quant_method": "gptq", "checkpoint_format": label, **layers[0]}
        save_packed(root / name, model, packed, decoded, declaration | {"dynamic": dynamic})

    torch.manual_seed(0)
    layers = [
        (4, 128, True, False),
        (4, 128, False, True),
        (2, 32, False, False),
        (3, 64, False, True),
        (8, -1, False, False),
        (8, 128, True, True),
    ]
    save_gptq("gptq", "gptq", qlinear_torch_zp.QuantLinear, *layers)
    save_gptq("gptq-v2", "gptq_v2", qlinear_torch.QuantLinear, *layers[:4])

    model = source_model(2, torch.float16, "qwen2")  # for its biases
    packed, decoded = {}, {}
    for key, linear in projections(model).items():
        if "1.mlp.gate_proj" not in key:
            scales, zeros = fit_groups(linear.weight, 4, 128, sym=False)
            own = WQLinear_GEMM.from_linear(linear, 4, 128, False, scales.T, zeros.T, "cpu")
            packed[key] = own.state_dict()
            decoded[key] = dequantize_gemm(own.qweight, own.qzeros, own.scales.float(), 4, 128).T
    declaration = {"quant_method": "awq", "bits": 4, "group_size": 128, "version": "gemm"}
    declaration |= {"zero_point": True, "modules_to_not_convert": ["1.mlp.gate_proj"]}
    save_packed(root / "awq", model, packed, decoded, declaration)


WRITERS = {
    write_compressed: ("compressed",),
    write_fp8: ("fp8",),
    write_gptq_and_awq: ("gptq", "awq"),
    write_modelopt: ("modelopt",),
}


class Checkpoints:
    """Gives each by its name, as a folder. Its subfolder `decoded` is a checkpoint of floats."""

    def __init__(self, root):
        self.root, self.started = root, {}
        transformers.LlamaForCausalLM  # noqa: B018 (imported once, for all the processes)

    def start(self, writer):
        def write():
            torch.set_num_threads(1)  # the parent's threads are not here
            writer(self.root)

        if writer not in self.started:
            self.started[writer] = multiprocessing.get_context("fork").Process(target=write)
            self.started[writer].start()
        return self.started[writer]

    @functools.cache  # noqa: B019
    def __call__(self, name):
        process = self.start(next(w for w, names in WRITERS.items() if name.startswith(names)))
        process.join(2 * PATIENCE)
        assert process.exitcode == 0, f"{name} was not written"
        return self.root / name


def declaration_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def altered(source, folder, tensors=None, **declaration):
    """A copy with other values for these tensors and keys. A tensor of None is left out."""
    shutil.copytree(source, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("decoded"))
    tensors = read_tensors(source) | (tensors or {})
    save_tensors(folder, {name: tensor for name, tensor in tensors.items() if tensor is not None})
    if declaration:
        edit_json(folder / "config.json", quantization_config=declaration_of(source) | declaration)
    return folder


def decode(folder, out, *scheme):
    """Each matrix as Rouse holds it, flat."""
    out.mkdir()
    driver = BUILD / "tests/e2e/drivers/decode_driver"
    done = subprocess.run([driver, folder, out, *scheme], capture_output=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stderr.decode()
    return {
        file.name: torch.frombuffer(bytearray(file.read_bytes()), dtype=torch.float32)
        for file in out.iterdir()
    }


def assert_decodes_to(expected, folder, out, *scheme):
    ours, stored = decode(folder, out, *scheme), read_tensors(folder)
    matrices = {name: tensor for name, tensor in expected.items() if tensor.dim() == 2}
    assert ours.keys() == matrices.keys()
    for name, theirs in matrices.items():
        # compressed-tensors divides by this scale, and Rouse multiplies by its reciprocal.
        slack = 2 * 2**-23 if f"{name}_global_scale" in stored else 0
        torch.testing.assert_close(
            ours[name].view(theirs.shape), theirs.float(), rtol=slack, atol=0, msg=name
        )
