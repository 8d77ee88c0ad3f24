"""A wrong draft whose row is NaN, as after a failed read, fails no request."""

import math

import pytest
import torch
import weights
from cuda_servers import emulator_env, gpu_env
from drafting import counted, serving, speculation
from models import VOCAB, random_ids, save_model
from test_gpu_drafts import CUDA, PREDICTING, SIZES
from wire import pb

PROMPT = random_ids(20)
SETTINGS = {"max_tokens": 16, "ignore_eos": True, "seed": 2, "logprobs": 1, "temperature": 1}
MODELS = {"qwen2": SIZES | {"num_hidden_layers": 2}, **PREDICTING}


@pytest.mark.parametrize("variant", MODELS)
@pytest.mark.parametrize("device", ["cpu", "gpu", "emulator"])
def test_only_the_tokens_of_plain_decoding_need_be_sound(device, variant, tmp_path):
    env = {"cpu": dict, "gpu": gpu_env, "emulator": emulator_env}[device]()
    flags = ("--device=cpu",) if device == "cpu" else CUDA
    sizes = MODELS[variant] | {"tie_word_embeddings": False}
    sound = save_model(tmp_path / "sound", variant, torch.float16, **sizes)
    draft = save_model(tmp_path / "draft", "qwen3", torch.float16, num_hidden_layers=1, **SIZES)
    with serving(sound, *flags, env=env) as client:
        expected = client.generate(PROMPT, **SETTINGS)

    tensors = weights.read_tensors(sound)
    (table,) = [tensor for name, tensor in tensors.items() if "embed_tokens" in name]
    table[list(set(range(VOCAB)) - {*PROMPT, *expected.sample.ids})] = math.nan
    spoilt = weights.write_folder(tmp_path / "spoilt", tensors, sound)
    with serving(spoilt, *flags, speculation(model=str(draft)), env=env) as client:
        for _ in "computed", "cached":
            call, counts = counted(client, lambda: client.generate(PROMPT, **SETTINGS))
            assert call.bits == expected.bits
            assert counts.accepted < counts.drafted
        doomed = client.finish(client.submit(PROMPT, **SETTINGS | {"seed": 3}), pb.INTERNAL)
        assert "not finite" in doomed.message
