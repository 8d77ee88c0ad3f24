"""Small checkpoints that transformers makes and saves, and its logprobs for them."""

import json
import random

import torch
import transformers

VOCAB = 331  # a prime, so that no rank count divides it
SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": 96,
    "intermediate_size": 200,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "rms_norm_eps": 1e-5,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
STRETCH = {"rope_theta": 5e4, "factor": 8.0, "original_max_position_embeddings": 128}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **STRETCH}
YARN = {"rope_type": "yarn", **STRETCH}

# Each is a family, and what it changes in SIZES.
VARIANTS = {
    "llama": ("llama", {"rope_parameters": LLAMA3}),
    "llama-biased": (
        "llama",
        {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 6, "head_dim": 10},
    ),
    "mistral": ("mistral", {"sliding_window": 37, "num_key_value_heads": 1}),
    "qwen2": (
        "qwen2",
        {
            "tie_word_embeddings": True,
            "use_sliding_window": True,
            "sliding_window": 50,
            "max_window_layers": 1,
            "num_key_value_heads": 3,
        },
    ),
    "qwen3": ("qwen3", {"head_dim": 32, "rope_parameters": YARN}),
}

EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 80}
DELTA_NET = {
    "num_hidden_layers": 4,
    "head_dim": 32,
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "linear_attention"],
    "linear_num_key_heads": 3,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
SHARED = {**EXPERTS, "shared_expert_intermediate_size": 112}
MAMBA = {
    "layers_block_type": ["mamba", "moe", "attention", "mlp", "mamba", "moe"],
    "num_hidden_layers": 6,
    "head_dim": 16,
    "mamba_num_heads": 6,
    "mamba_head_dim": 16,
    "ssm_state_size": 24,
    "n_groups": 3,
    "chunk_size": 32,
    "n_routed_experts": 12,
    "n_group": 3,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 80,
    "moe_shared_expert_intermediate_size": 112,
    "routed_scaling_factor": 1.5,
}
# The families with experts or recurrent layers. Four ranks leave one without a slice or a group.
MIXED = {
    "mixtral": ("mixtral", {"num_local_experts": 3, "sliding_window": 90}),
    "qwen3_moe": ("qwen3_moe", {**EXPERTS, "head_dim": 32, "mlp_only_layers": [1]}),
    "nemotron_h": ("nemotron_h", MAMBA),
    "nemotron_h-latent": (
        "nemotron_h",
        {**MAMBA, "moe_latent_size": 32, "n_routed_experts": 30, "num_experts_per_tok": 17},
    ),
    "qwen3_next": ("qwen3_next", {**DELTA_NET, **SHARED, "mlp_only_layers": [2]}),
    "qwen3_5": ("qwen3_5_text", {**DELTA_NET, "tie_word_embeddings": True}),
    "qwen3_5_moe": ("qwen3_5_moe_text", {**DELTA_NET, **SHARED}),
}
DEEPSEEK = {
    "num_key_value_heads": 6,
    "kv_lora_rank": 48,
    "q_lora_rank": 80,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 48,
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "n_group": 3,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 80,
    "n_shared_experts": 2,
    "rope_parameters": {**YARN, "mscale": 0.7, "mscale_all_dim": 1.1},
}
MIXED["deepseek_v3"] = ("deepseek_v3", DEEPSEEK)
# With so many index heads no two pools tie at a score of 0, where transformers' choice is its own.
FLASH_NEXT = {
    **DELTA_NET,
    **SHARED,
    "layer_types": ["linear_attention", "full_attention", "linear_attention", "full_attention"],
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5},
    "output_gate_type": "sigmoid",
    "hc_lowrank": 24,
    "indexer_n_heads": 12,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 32,
    "indexer_budget": 24,
    "indexer_compress_ratio": 4,
    "ple_layer_ids": [1, 3],
    "ple_embed_dim": 48,
    "heads_per_ngram": 3,
    "ngram_vocab_size_base": 200,
    "split_ngram_parts": 8,
}
MIXED["qwen4_exp"] = ("qwen4_exp_text", FLASH_NEXT)
GLM = {
    **{key: value for key, value in DEEPSEEK.items() if "rope" not in key and "dense" not in key},
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "full_attention", "full_attention", "linear_attention"],
    "indexer_types": ["full", "full", "shared", "full"],
    "mlp_layer_types": ["dense", "sparse", "dense", "sparse"],
    "swiglu_limit": 1.5,
    "linear_num_heads": 3,
    "linear_head_dim": 32,
    "index_n_heads": 24,
    "index_head_dim": 16,
    "index_topk": 24,
    "index_kpool": 4,
    "pad_token_id": None,
}
MIXED["glm5_next"] = ("glm5_next", GLM)
HYBRIDS = ["nemotron_h", "qwen3_next", "qwen3_5", "qwen3_5_moe"]


def model_class(config):
    """GLM has a head only in its multimodal form."""
    if config.model_type == "glm5_next":
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def random_model(config):
    """Every tensor is random, norms and biases too."""
    model = model_class(config).from_config(config)
    generator = torch.Generator().manual_seed(0)
    adds_one = config.model_type.startswith(("qwen3_next", "qwen3_5", "qwen4_exp"))
    biases = [item for item in model.named_buffers() if item[0].endswith("correction_bias")]
    with torch.no_grad():
        for name, tensor in [*model.named_parameters(), *biases]:
            noise = torch.randn(tensor.shape, generator=generator)
            if tensor.dim() > 1:
                tensor.copy_(noise * 1.5 / tensor.shape[-1] ** 0.5)
            elif name.endswith("A_log"):  # from heads that forget at once to some that hardly do
                tensor.copy_(noise * 2 - 2)
            else:
                near_one = "norm" in name and (not adds_one or "linear_attn" in name)
                tensor.copy_(noise * 0.3 + near_one)
    return model


def config_of(variant, **changes):
    family, settings = (VARIANTS | MIXED)[variant]
    settings = {**SIZES, **settings, **changes}
    if family == "glm5_next":
        vision = {"depth": 1, "num_heads": 1, "patch_size": 2, "out_hidden_size": 16}
        widths = {"hidden_size": 16, "intermediate_size": 16, "projection_intermediate_size": 16}
        settings = {"text_config": settings, "vision_config": vision | widths}
    return transformers.AutoConfig.for_model(family, **settings)


def save_model(folder, variant, dtype=torch.float32, **changes):
    """A random model, in several files."""
    model = random_model(config_of(variant, **changes)).to(dtype)
    model.save_pretrained(folder, max_shard_size="400KB")
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def use_older_spelling(folder):
    """Rewrites config.json as transformers 4 wrote it."""
    config = json.loads((folder / "config.json").read_text())
    rope = config.pop("rope_parameters")
    config["rope_theta"] = rope.pop("rope_theta")
    config["rope_scaling"] = None if rope["rope_type"] == "default" else rope
    config["torch_dtype"] = config.pop("dtype")
    config.pop("layer_types", None)
    (folder / "config.json").write_text(json.dumps(config))


def random_ids(count, seed=0, vocab=VOCAB):
    return random.Random(seed).choices(range(3, vocab), k=count)


class Oracle:
    def __init__(self, folder):
        self.model = model_class(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(
            folder, dtype=torch.float32, attn_implementation="eager"
        )
        # transformers puts a floor under Mamba's step in prefill. The model's own code has none.
        for module in self.model.modules():
            if hasattr(module, "time_step_limit"):
                module.time_step_limit = (0.0, float("inf"))

    @torch.no_grad()
    def logits(self, ids):
        """[len(ids)][vocab]: row i is for the token that follows ids[i]."""
        return self.model(torch.tensor([ids])).logits[0]

    def logprobs(self, ids):
        return self.logits(ids).log_softmax(-1)
