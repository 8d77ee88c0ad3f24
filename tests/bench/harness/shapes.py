"""The sizes of the models that benchmarks run, all of them Llamas in bfloat16."""

import math
from dataclasses import dataclass

VALUE_BYTES = 2
SCALE_BYTES = 2  # of each row of a quantized cache


@dataclass(frozen=True)
class Shape:
    name: str
    layers: int
    hidden: int
    mlp: int
    heads: int
    kv_heads: int
    head_size: int
    vocab: int
    tied: bool = False  # the head is the embedding
    context: int = 8192
    cache: str = "auto"  # as --kv-cache-dtype has it

    def config(self) -> dict[str, object]:
        """Its config.json."""
        return {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "dtype": "bfloat16",
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "intermediate_size": self.mlp,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "head_dim": self.head_size,
            "vocab_size": self.vocab,
            "tie_word_embeddings": self.tied,
            "max_position_embeddings": self.context,
            "rms_norm_eps": 1e-5,
            "rope_theta": 5e5,
        }

    def tensors(self) -> dict[str, tuple[int, ...]]:
        """The sizes of its checkpoint's tensors, by name."""
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        layer: dict[str, tuple[int, ...]] = {
            "input_layernorm": (self.hidden,),
            "self_attn.q_proj": (queries, self.hidden),
            "self_attn.k_proj": (keys, self.hidden),
            "self_attn.v_proj": (keys, self.hidden),
            "self_attn.o_proj": (self.hidden, queries),
            "post_attention_layernorm": (self.hidden,),
            "mlp.gate_proj": (self.mlp, self.hidden),
            "mlp.up_proj": (self.mlp, self.hidden),
            "mlp.down_proj": (self.hidden, self.mlp),
        }
        sizes: dict[str, tuple[int, ...]] = {"model.embed_tokens": (self.vocab, self.hidden)}
        sizes |= {f"model.layers.{i}.{k}": v for i in range(self.layers) for k, v in layer.items()}
        sizes["model.norm"] = (self.hidden,)
        if not self.tied:
            sizes["lm_head"] = (self.vocab, self.hidden)
        return {f"{name}.weight": size for name, size in sizes.items()}

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.tensors().values()))

    @property
    def layer_weights(self) -> int:
        """Values in one layer's matrices."""
        return self.hidden * (2 * (self.heads + self.kv_heads) * self.head_size + 3 * self.mlp)

    @property
    def step_bytes(self) -> int:
        """Of the matrices that every step reads: all but an embedding that is not the head."""
        return VALUE_BYTES * (self.layers * self.layer_weights + self.vocab * self.hidden)

    def bytes_read(self, rows: int) -> float:
        """By a step that decodes so many rows, apart from their keys and values."""
        return self.step_bytes

    @property
    def key_bytes(self) -> int:
        """Of one token's keys and values, in one layer."""
        codes = {"auto": VALUE_BYTES, "fp8": 1, "nvfp4": 9 / 16}[self.cache] * self.head_size
        return 2 * self.kv_heads * int(codes + (0 if self.cache == "auto" else SCALE_BYTES))

    def attention_flops(self, new: int, cached: int) -> int:
        """Of one layer's causal attention, for `new` tokens that follow `cached` ones."""
        return 4 * self.heads * self.head_size * (new * cached + new * (new + 1) // 2)

    def flops(self, new: int, cached: int = 0, sampled: int = 1) -> int:
        """Of running `new` tokens of a sequence, with logits for `sampled` of them."""
        layer = 2 * new * self.layer_weights + self.attention_flops(new, cached)
        return self.layers * layer + 2 * sampled * self.vocab * self.hidden


SHAPES = {
    "speck": Shape("a model that costs next to nothing", 1, 32, 32, 1, 1, 32, 512),
    "tiny": Shape("a tiny Llama", 2, 128, 256, 2, 1, 64, 512, context=512),
    "135m": Shape("SmolLM2-135M", 30, 576, 1536, 9, 3, 64, 49152, tied=True),
    "1b": Shape("Llama-3.2-1B", 16, 2048, 8192, 32, 8, 64, 128256, tied=True),
    "8b": Shape("Llama-3.1-8B", 32, 4096, 14336, 32, 8, 128, 128256),
}
