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
NUMBERED = (None, "shared_head.norm", *JOIN)  # all in the layer after the target's last
# The block's config, and the names of its layers, its final norm and the parts of the join.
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
        NUMBERED,
    ),
    "glm5_next": (
        {
            "num_hidden_layers": 1,
            "layer_types": ["full_attention"],
            "indexer_types": ["full"],
            "mlp_layer_types": ["sparse"],
        },
        NUMBERED,
    ),
    "qwen4_exp": (
        {"num_hidden_layers": 1, "layer_types": ["full_attention"], "ple_layer_ids": []},
        (*QWEN[:-1], "mtp.fc_embedding", "mtp.fc_hidden"),
    ),
}


def text_of(model):
    return getattr(model.base_model, "language_model", model.base_model)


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

    def __init__(self, home, variant, dtype, sizes):
        changes, (layers, final_norm, *join) = FAMILIES[variant]
        self.bare = save_model(home / "bare", variant, dtype, **sizes)
        block = save_model(home / "block", variant, dtype, **sizes | changes)
        target = Oracle(self.bare).model
        self.head, self.target, self.block = (
            target.lm_head,
            text_of(target),
            text_of(Oracle(block).model),
        )
        self.offset = variant.startswith("qwen")  # its norms' weights are stored less 1

        root = "model.language_model." if variant == "glm5_next" else "model."
        prefix = "" if layers else f"{root}layers.{len(self.target.layers)}."
        self.tensors = {}
        for name, tensor in weights.read_tensors(block).items():
            if "visual" in name or ".hc_attn" in name or ".hc_ffn" in name:
                continue
            if rest := name.partition(".layers.")[2]:
                self.tensors[layers + rest if layers else prefix + rest.removeprefix("0.")] = tensor
            elif name.endswith((".norm.weight", ".norm_f.weight")):
                self.tensors[f"{prefix}{final_norm}.weight"] = tensor
            elif ".hyper_connection_mixer." in name:
                self.tensors[name.replace("model.", "mtp.")] = tensor
        generator = torch.Generator().manual_seed(7)
        parts = []
        for name, shape in zip(join, self.join_shapes(self.target.config.hidden_size), strict=True):
            noise = torch.randn(shape, generator=generator)
            part = noise * 0.3 + (not self.offset) if len(shape) == 1 else noise / shape[1] ** 0.5
            self.tensors[f"{prefix}{name}.weight"] = part.to(dtype)
            parts.append(part.to(dtype).float())
        self.embedding_norm, self.state_norm, *self.projections = parts
        everything = weights.read_tensors(self.bare) | self.tensors
        self.folder = weights.write_folder(home / "whole", everything, self.bare)

    def join_shapes(self, width):
        return (width,), (width,), (width, 2 * width)

    def normalize(self, rows, weight):
        scale = (rows.square().mean(-1, keepdim=True) + 1e-5).rsqrt()
        return rows * scale * (weight + self.offset)

    def target_states(self, ids):
        return self.target(torch.tensor([ids])).last_hidden_state[0]

    def predict(self, embeddings, states):
        """From normalized rows of both: the head's input for each, and the new states."""
        outputs = self.run_block(torch.cat([embeddings, states], -1)[None] @ self.projections[0].T)
        return outputs[0], outputs[0]

    def run_block(self, rows):
        return self.block(inputs_embeds=rows, use_cache=False).last_hidden_state

    @torch.no_grad()
    def accepted(self, ids, known, most, seed, temperature):
        """How many drafts are right after the first `known` of `ids`.

        Position i takes the target's last state at i and the token at i + 1. Further drafts take
        the layer's own state in place of the target's.
        """
        states = self.target_states(ids[: known - 1])
        for count in range(most):
            position = known + count
            embeddings = self.target.get_input_embeddings()(torch.tensor(ids[1:position]))
            outputs, own = self.predict(
                self.normalize(embeddings, self.embedding_norm),
                self.normalize(states, self.state_norm),
            )
            logits = self.head(outputs[-1])
            draft = (logits / temperature + noise(seed, position, len(logits))).argmax()
            if position == len(ids) or draft != ids[position]:
                return count
            states = torch.cat([states, own[-1:]])
        return most


class GlmPredictor(Predictor):
    """Its block has no hyper-connections."""

    def run_block(self, rows):
        (layer,), everything = self.block.layers, torch.ones(rows.shape[:2], dtype=torch.bool)
        rows = rows + layer.self_attn(layer.input_layernorm(rows), everything)[0]
        return self.block.norm(rows + layer.mlp(layer.post_attention_layernorm(rows)))


class StreamsPredictor(Predictor):
    """A state is all streams, before their last collapse."""

    def join_shapes(self, width):
        return (width,), (self.target.config.hc_count * width,), (width, width), (width, width)

    def run(self, model, **inputs):
        seen = []
        with model.hyper_connection_mixer.register_forward_pre_hook(lambda _, x: seen.extend(x)):
            return model(**inputs, use_cache=False).last_hidden_state[0], seen[0][0]

    def target_states(self, ids):
        return self.run(self.target, input_ids=torch.tensor([ids]))[1]

    def predict(self, embeddings, states):
        streams = states.unflatten(-1, (-1, embeddings.shape[-1])) @ self.projections[1].T
        joined = (streams + (embeddings @ self.projections[0].T)[:, None]).flatten(1)
        with self.block.layers[0].register_forward_pre_hook(lambda *_: joined[None]):
            return self.run(self.block, inputs_embeds=embeddings[None])


def make_predictor(home, variant, dtype=torch.float32, **sizes):
    kind = {"glm5_next": GlmPredictor, "qwen4_exp": StreamsPredictor}.get(variant, Predictor)
    return kind(home, variant, dtype, sizes)
