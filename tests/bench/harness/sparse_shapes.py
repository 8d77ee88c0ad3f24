"""The sizes of the models with experts that benchmarks serve, in bfloat16."""

from dataclasses import dataclass

from .shapes import VALUE_BYTES, Shape


@dataclass(frozen=True)
class Qwen3Moe(Shape):
    """`mlp` is the width of an expert. It has no list of tensors, so its weights are dummies."""

    experts: int = 128
    per_token: int = 8

    def config(self) -> dict[str, object]:
        return super().config() | {
            "architectures": ["Qwen3MoeForCausalLM"],
            "model_type": "qwen3_moe",
            "num_experts": self.experts,
            "num_experts_per_tok": self.per_token,
            "moe_intermediate_size": self.mlp,
            "norm_topk_prob": True,
        }

    @property
    def expert_weights(self) -> int:
        return 3 * self.hidden * self.mlp

    @property
    def expert_layers(self) -> int:
        return self.layers

    @property
    def dense_weights(self) -> int:
        """Of all layers: the values in the matrices that every token goes through."""
        attention = 2 * self.hidden * (self.heads + self.kv_heads) * self.head_size
        return self.layers * attention + self.expert_layers * self.experts * self.hidden

    def bytes_read(self, rows: int) -> float:
        """If each row chooses its experts at random."""
        chosen = self.experts * (1 - (1 - self.per_token / self.experts) ** rows)
        routed = self.expert_layers * chosen * self.expert_weights
        return VALUE_BYTES * (self.dense_weights + routed + self.vocab * self.hidden)

    def flops(self, new: int, cached: int = 0, sampled: int = 1) -> int:
        weights = self.dense_weights + self.expert_layers * self.per_token * self.expert_weights
        attention = self.layers * self.attention_flops(new, cached)
        return 2 * new * weights + attention + 2 * sampled * self.vocab * self.hidden


@dataclass(frozen=True)
class Nemotron(Qwen3Moe):
    """`layers` counts those of attention. The shared expert is twice as wide as the others."""

    pattern: str = ""  # M is Mamba2, E experts, and * attention
    mamba_heads: int = 64  # of 64 channels, in groups of 8 with a state of 128

    def config(self) -> dict[str, object]:
        return Shape.config(self) | {
            "architectures": ["NemotronHForCausalLM"],
            "model_type": "nemotron_h",
            "num_hidden_layers": len(self.pattern),
            "hybrid_override_pattern": self.pattern,
            "layer_norm_epsilon": 1e-5,
            "mlp_hidden_act": "relu2",
            "n_routed_experts": self.experts,
            "n_shared_experts": 1,
            "num_experts_per_tok": self.per_token,
            "moe_intermediate_size": self.mlp,
            "moe_shared_expert_intermediate_size": 2 * self.mlp,
            "norm_topk_prob": True,
            "routed_scaling_factor": 2.5,
            "mamba_num_heads": self.mamba_heads,
            "mamba_head_dim": 64,
            "n_groups": self.mamba_heads // 8,
            "ssm_state_size": 128,
            "conv_kernel": 4,
        }

    @property
    def expert_weights(self) -> int:
        return 2 * self.hidden * self.mlp

    @property
    def expert_layers(self) -> int:
        return self.pattern.count("E")

    @property
    def dense_weights(self) -> int:
        mamba = self.hidden * self.mamba_heads * (3 * 64 + 2 * 128 // 8 + 1)
        shared = self.expert_layers * 2 * self.expert_weights
        return super().dense_weights + self.pattern.count("M") * mamba + shared

    def bytes_read(self, rows: int) -> float:
        """Each row also reads its state, in float32."""
        state = self.pattern.count("M") * self.mamba_heads * 64 * 128 * 4
        return super().bytes_read(rows) + rows * state


_NANO = "MEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEM*EMEMEMEM*EMEMEMEME"

QWEN = Qwen3Moe("Qwen3-30B-A3B", 48, 2048, 768, 32, 4, 128, 151936)
NEMOTRON = Nemotron(
    "Nemotron-3-Nano", 6, 2688, 1856, 32, 2, 128, 131072, per_token=6, pattern=_NANO
)
SPARSE_SHAPES = {"qwen": QWEN, "nemotron": NEMOTRON}

# What stands in for each in small runs.
TINY_SPARSE_SHAPES = {
    "qwen": Qwen3Moe(
        "a tiny Qwen3-MoE", 1, 128, 64, 2, 1, 64, 512, context=512, experts=4, per_token=2
    ),
    "nemotron": Nemotron(
        "a tiny Nemotron",
        1,
        128,
        64,
        2,
        1,
        64,
        512,
        context=512,
        experts=4,
        per_token=2,
        pattern="ME*",
        mamba_heads=8,
    ),
}
