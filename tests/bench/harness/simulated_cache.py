"""Other projects' ways to round a KV cache, simulated inside a transformers model."""

from collections.abc import Callable
from typing import Any

import torch
import transformers
from transformers.integrations.sdpa_attention import sdpa_attention_forward

# From keys or values [batch][head][token][channel], and their calibrated largest magnitude.
Rounding = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def to_e4m3(values: torch.Tensor) -> torch.Tensor:
    return values.clamp(-448, 448).to(torch.float8_e4m3fn).float()


def plain_fp8(rows: torch.Tensor, largest: torch.Tensor) -> torch.Tensor:
    """vLLM's, with a calibrated scale for each layer."""
    return to_e4m3(rows / (largest / 448)) * (largest / 448)


def plain_int8(rows: torch.Tensor, _: torch.Tensor) -> torch.Tensor:
    """llama.cpp's q8_0, without its rotation."""
    blocks = torch.unflatten(rows, -1, (-1, 32))
    step = blocks.abs().amax(-1, keepdim=True) / 127
    return ((blocks / step).round() * step).flatten(-2)


def modelopt_nvfp4(rows: torch.Tensor, largest: torch.Tensor) -> torch.Tensor:
    """ModelOpt's NVFP4_KV_CFG: one scale for a layer, and an E4M3 factor for 16 channels."""
    levels = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    blocks, scale = torch.unflatten(rows, -1, (-1, 16)), largest / (6 * 448)
    step = to_e4m3(blocks.abs().amax(-1, keepdim=True) / (6 * scale)) * scale
    step = torch.where(step < 1e-5, 1, step)
    nearest = torch.bucketize((blocks / step).abs().contiguous(), (levels[1:] + levels[:-1]) / 2)
    return (levels[nearest] * blocks.sign() * step).flatten(-2)


@torch.no_grad()
def simulated_logprobs(model: Any, rounding: Rounding, prompts: list[list[int]]) -> list[float]:
    """Of every token but each prompt's first. The scales are calibrated on these very prompts."""
    largest: dict[tuple[int, int], torch.Tensor] = {}
    calibrating = True

    def cached(place: tuple[int, int], rows: torch.Tensor) -> torch.Tensor:
        if not calibrating:
            return rounding(rows, largest[place])
        largest[place] = rows.abs().max().maximum(largest.get(place, torch.tensor(0.0)))
        return rows

    def attend(layer: Any, query: Any, key: Any, value: Any, mask: Any, **options: Any) -> Any:
        key, value = cached((layer.layer_idx, 0), key), cached((layer.layer_idx, 1), value)
        return sdpa_attention_forward(layer, query, key, value, mask, **options)

    def score(ids: list[int]) -> list[float]:
        rows = model(torch.tensor([ids])).logits[0, :-1].log_softmax(-1)
        return list(rows[range(len(ids) - 1), ids[1:]].tolist())

    transformers.AttentionInterface.register("simulated", attend)
    model.set_attn_implementation("simulated")
    for ids in prompts:
        score(ids)
    calibrating = False
    return [logprob for ids in prompts for logprob in score(ids)]
