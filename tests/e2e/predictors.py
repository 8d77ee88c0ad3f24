"""Checkpoints with a prediction layer, and what that layer drafts by the published description.

transformers has no such layer for most families. Its block is taken from a model of just one layer.
"""

import numpy as np
import torch
import weights
from models import Oracle, save_model

ATTENTION = {"num_hidden_layers": 1, "layer_types": ["full_attention"], "mlp_only_layers": []}
QWEN = ("mtp.layers.", "mtp.norm", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.fc")
JOIN = ("enorm", "hnorm", "eh_proj")
# The block's config, and the names of its layers, its final norm and the three parts of the join.
FAMILIES = {
    "qwen3_next": (ATTENTION, QWEN),
    "qwen3_5": (ATTENTION, QWEN),
    "qwen3_5_moe": (ATTENTION, QWEN),
    "nemotron_h": (
        {"num_hidden_layers": 2, "layers_block_type": ["attention", "moe"]},
        ("mtp.layers.", "mtp.layers.1.final_layernorm", *(f"mtp.layers.0.{name}" for name in JOIN)),
    ),
    "deepseek_v3": (
        {"num_hidden_layers": 1, "first_k_dense_replace": 0},
        (None, *(f"model.layers.3.{name}" for name in ("shared_head.norm", *JOIN))),
    ),
}


def mix(x):
    x = (x ^ x >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ x >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return x ^ x >> np.uint64(31)


def noise(seed, position, vocab):
    """As kernels/sampling.h lays it down."""
    step = np.uint64(0x9E3779B97F4A7C15)
    key = mix(mix(np.array([seed], np.uint64) + step) + np.uint64(position))
    bits = mix(key + np.arange(vocab, dtype=np.uint64) * step) >> np.uint64(32)
    return torch.from_numpy(-np.log(-np.log1p(-(bits + 0.5) / 2**32)))


class Predictor:
    """`folder` has the target with the layer, and `bare` the target alone."""

    def __init__(self, home, variant, dtype=torch.float32, **sizes):
        changes, (layers, final_norm, *join) = FAMILIES[variant]
        self.bare = save_model(home / "bare", variant, dtype, **sizes)
        block = save_model(home / "block", variant, dtype, **sizes | changes)
        self.target, self.block = Oracle(self.bare).model, Oracle(block).model.base_model
        self.offset = variant.startswith("qwen")  # its norms' weights are stored less 1

        self.tensors = {}
        for name, tensor in weights.read_tensors(block).items():
            if ".layers." in name:
                rest = name.split(".layers.")[1]
                self.tensors[layers + rest if layers else "model.layers.3" + rest[1:]] = tensor
            elif name.endswith((".norm.weight", ".norm_f.weight")):
                self.tensors[final_norm + ".weight"] = tensor
        width, generator = self.target.config.hidden_size, torch.Generator().manual_seed(7)
        norms = torch.randn(2, width, generator=generator) * 0.3 + (not self.offset)
        projection = torch.randn(width, 2 * width, generator=generator) / (2 * width) ** 0.5
        self.join = [tensor.to(dtype) for tensor in (*norms, projection)]
        self.tensors |= {f"{name}.weight": t for name, t in zip(join, self.join, strict=True)}
        everything = weights.read_tensors(self.bare) | self.tensors
        self.folder = weights.write_folder(home / "whole", everything, self.bare)

    def normalize(self, rows, weight):
        scale = (rows.square().mean(-1, keepdim=True) + 1e-5).rsqrt()
        return rows * scale * (weight.float() + self.offset)

    @torch.no_grad()
    def accepted(self, ids, known, most, seed, temperature):
        """How many drafts are right after the first `known` of `ids`.

        Position i takes the target's normalized last state at i and the token at i + 1. Further
        drafts take the layer's own output in place of the target's.
        """
        states = self.target.base_model(torch.tensor([ids[: known - 1]])).last_hidden_state[0]
        for count in range(most):
            position = known + count
            embeddings = self.target.get_input_embeddings()(torch.tensor(ids[1:position]))
            halves = self.normalize(embeddings, self.join[0]), self.normalize(states, self.join[1])
            joined = torch.cat(halves, -1) @ self.join[2].float().T
            last = self.block(inputs_embeds=joined[None], use_cache=False).last_hidden_state[0, -1]
            logits = self.target.lm_head(last)
            draft = (logits / temperature + noise(seed, position, len(logits))).argmax()
            if position == len(ids) or draft != ids[position]:
                return count
            states = torch.cat([states, last[None]])
        return most
