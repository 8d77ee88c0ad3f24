"""The real model that benchmarks use unless they are given another."""

from pathlib import Path

from huggingface_hub import hf_hub_download

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def fetch_real_model() -> Path:
    names = ["config", "generation_config", "tokenizer", "tokenizer_config", "special_tokens_map"]
    for name in names:
        hf_hub_download(REAL_MODEL, f"{name}.json")
    return Path(hf_hub_download(REAL_MODEL, "model.safetensors")).parent
