"""GGUF files, written by the gguf package from transformers' models and tokenizers' tokenizers."""

import json
import math
import re
import zlib

import gguf
import numpy
import torch
import transformers
from gguf import GGMLQuantizationType as Type
from gguf import TokenType
from weights import read_tensors, write_folder

ARCHITECTURES = {"mistral": "llama", "mixtral": "llama", "qwen3_moe": "qwen3moe"}
FLOATS = ["F32", "F16", "BF16"]
SMALL_BLOCKS = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL"]
LARGE_BLOCKS = ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"]
# The package decodes these, but cannot quantize to them. Each has its 16-bit scales at these bytes
# of a block, and any other bytes are valid.
SCALES_AT = {
    "IQ4_NL": [0],
    "Q2_K": [80, 82],
    "Q3_K": [108],
    "Q4_K": [0, 2],
    "Q5_K": [0, 2],
    "Q6_K": [208],
}


def random_blocks(like, kind, seed):
    """Blocks whose values have the shape and about the spread of `like`, and a mean near 0."""
    values, size = gguf.GGML_QUANT_SIZES[Type[kind]]
    rng = numpy.random.default_rng(seed)
    blocks = rng.integers(256, size=(like.size // values, size), dtype=numpy.uint8)
    halves = blocks.view("<f2")

    def decoded(*scales):
        for at, scale in zip(SCALES_AT[kind], scales, strict=False):
            halves[:, at // 2] = scale
        return gguf.dequantize(blocks, Type[kind])

    has_offsets = len(SCALES_AT[kind]) == 2
    balance = -decoded(1, 0).mean() / decoded(0, 1).mean() if has_offsets else 0
    scale = like.std() / decoded(1, balance).std() * rng.uniform(0.5, 1.5, len(blocks))
    scale *= rng.choice([-1, 1], len(blocks))
    decoded(scale, scale * balance * rng.uniform(0.8, 1.2, len(blocks)))
    return blocks.reshape(*like.shape[:-1], -1)


def encode(name, values, kind):
    if kind in SCALES_AT:
        return random_blocks(values, kind, zlib.crc32(name.encode()))
    return gguf.quantize(values, Type[kind])


def interleaving(rows, head_size):
    """For each row of a llama file's query or key tensor, the model's row."""
    return numpy.arange(rows).reshape(-1, 2, head_size // 2).swapaxes(1, 2).ravel()


def llama3_divisors(config):
    plain = config.rope_parameters["rope_theta"] ** -numpy.arange(0, 1, 2 / config.head_dim)
    scaled, _ = transformers.modeling_rope_utils.ROPE_INIT_FUNCTIONS["llama3"](config)
    return (plain / scaled.numpy()).astype(numpy.float32)


def add_config(writer, config, head_size):
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_eos_token_id(config.eos_token_id)
    if head_size * config.num_attention_heads != config.hidden_size:
        writer.add_key_length(head_size)
        writer.add_value_length(head_size)
    if config.model_type in ("mistral", "mixtral", "phi3"):
        writer.add_sliding_window(config.sliding_window or 0)
    if config.model_type in ("mixtral", "qwen3_moe"):
        writer.add_expert_count(config.num_local_experts)
        writer.add_expert_used_count(config.num_experts_per_tok)
    if config.model_type == "qwen3_moe":
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    rope = config.rope_parameters
    writer.add_rope_freq_base(rope["rope_theta"])
    writer.add_rope_dimension_count(head_size)
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn" or config.model_type == "phi3":
        writer.add_rope_scaling_orig_ctx_len(rope.get("original_max_position_embeddings", 4096))


def add_tokenizer(writer, tokenizer, pre=None, size=0):
    """`tokenizer` is the library's. With no `pre`, it is written as SentencePiece, whose scores
    rank each token as its first merge does. Unused tokens pad it to `size`."""
    added = tokenizer.get_added_tokens_decoder()
    merges = json.loads(tokenizer.to_str())["model"]["merges"]
    tokens, types = [], []
    for id in range(max(size, tokenizer.get_vocab_size())):
        token = added[id].content if id in added else tokenizer.id_to_token(id)
        tokens.append(token or f"[PAD{id}]")
        if id in added:
            types.append(TokenType.CONTROL if added[id].special else TokenType.USER_DEFINED)
        elif token is None:
            types.append(TokenType.UNUSED)
        else:
            is_byte = not pre and len(token) == 6 and token.startswith("<0x")
            types.append(TokenType.BYTE if is_byte else TokenType.NORMAL)
    writer.add_tokenizer_model("gpt2" if pre else "llama")
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    if pre:
        writer.add_tokenizer_pre(pre)
        writer.add_token_merges([" ".join(merge) for merge in merges])
    else:
        ranks = {"".join(merge): rank for rank, merge in reversed(list(enumerate(merges)))}
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])


def set_keys(writer, keys):
    """None takes a key away."""
    for key, value in keys.items():
        writer.kv_data[0].pop(key, None)
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))


def finish(writer):
    """Gives the path of the file, or of its first part."""
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(writer.path)[0]


def write_tokenizer(path, tokenizer, pre=None, architecture="llama", /, **keys):
    """A file with no model. The keys are those after "tokenizer.ggml."."""
    writer = gguf.GGUFWriter(path, architecture)
    add_tokenizer(writer, tokenizer, pre)
    set_keys(writer, {f"tokenizer.ggml.{key}": value for key, value in keys.items()})
    return finish(writer)


class Conversion:
    """How llama.cpp's converter names and arranges the tensors of the model in `folder`."""

    def __init__(self, folder):
        self.config = config = transformers.AutoConfig.from_pretrained(folder)
        self.head_size = (
            getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        )
        self.architecture = ARCHITECTURES.get(config.model_type, config.model_type)
        kind = gguf.MODEL_ARCH[self.architecture.upper()]
        names = gguf.get_tensor_name_map(kind, config.num_hidden_layers)
        self.tensors = read_tensors(folder)
        self.sources = {}  # for a GGUF name, the model's tensor or those of its experts, in order
        for name in sorted(self.tensors, key=lambda name: (len(name), name)):
            stack = re.sub(r"experts\.\d+", "experts", name)
            stack = re.sub(
                r"model\.(layers.\d+).block_sparse_moe(?=.experts)", r"\1.feed_forward", stack
            )
            self.sources.setdefault(names.get_name(stack, [".weight", ".bias"]), []).append(name)

    def rows(self, name, values):
        rotated = self.architecture == "llama" and (".attn_q." in name or ".attn_k." in name)
        return interleaving(len(values), self.head_size) if rotated else slice(None)

    def forth(self, name):
        parts = [self.tensors[source].float().numpy() for source in self.sources[name]]
        return numpy.stack(parts) if "_exps" in name else parts[0][self.rows(name, parts[0])]

    def back(self, name, data, kind):
        """The model's tensors, as the gguf package decodes them."""
        stored = gguf.dequantize(data, kind)
        values = numpy.empty_like(stored)
        values[self.rows(name, stored)] = stored
        parts = values if "_exps" in name else [values]
        return dict(zip(self.sources[name], map(torch.from_numpy, parts), strict=True))


def read_model(path, folder):
    """The tensors of a file that was made from the model in `folder`, under the model's names."""
    conversion = Conversion(folder)
    return {
        name: values
        for tensor in gguf.GGUFReader(path).tensors
        if tensor.name != "rope_freqs.weight"
        for name, values in conversion.back(tensor.name, tensor.data, tensor.tensor_type).items()
    }


def write_model(
    path, folder, type_of="F32", *, decoded=None, reverse=False, parts=1, edit=None, **options
):
    """Converts the model in `folder`. `type_of` is the type of all matrices but routers, or gives
    one for a GGUF name. `decoded` is a folder for the model whose weights the file then really
    holds. `edit(writer)` has the last word, and the options are the writer's."""
    conversion = Conversion(folder)
    config, sources = conversion.config, conversion.sources
    if parts > 1:
        options["split_max_tensors"] = math.ceil((len(sources) + 1) / parts)
    writer = gguf.GGUFWriter(path, conversion.architecture, **options)
    add_config(writer, config, conversion.head_size)
    if config.rope_parameters["rope_type"] == "llama3":
        writer.add_tensor("rope_freqs.weight", llama3_divisors(config))

    tensors = {}
    for name in sorted(sources, key=sources.get, reverse=reverse):
        values = conversion.forth(name)
        stays = values.ndim == 1 or "ffn_gate_inp" in name
        kind = "F32" if stays else type_of(name) if callable(type_of) else type_of
        data = encode(name, values, kind).copy()
        writer.add_tensor(name, data, raw_dtype=Type[kind])
        tensors |= conversion.back(name, data, Type[kind])
    if decoded:
        write_folder(decoded, tensors, folder)
    if edit:
        edit(writer)
    return finish(writer)
