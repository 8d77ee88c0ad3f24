"""Ways in which servers of hybrid models have mixed up their recurrent state, on each back end."""

import math
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cuda_servers import emulator_env, gpu_env, serve
from models import config_of, random_ids, random_model
from trainer import post

BAD = 300  # the token whose embedding is NaN
PROMPT = random_ids(35, vocab=BAD)
BUDGET, RECORDS, BLOCKS = 24, 7, 12  # so few that every request gets what another has left
SIZES = {
    "nemotron_h": {
        "layers_block_type": ["mamba", "moe", "attention"],
        "num_hidden_layers": 3,
        "ssm_state_size": 64,
        "n_groups": 1,
        "mamba_num_heads": 2,
    },
    "qwen3_5": {
        "num_hidden_layers": 2,
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 64,
        "linear_value_head_dim": 16,
        "tie_word_embeddings": False,
    },
}


@pytest.fixture(scope="module", params=SIZES)
def folder(request, tmp_path_factory):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1, "head_dim": 64}
    config = config_of(request.param, **sizes, num_key_value_heads=1, **SIZES[request.param])
    model, folder = random_model(config).bfloat16(), tmp_path_factory.mktemp(request.param)
    with torch.no_grad():
        model.get_input_embeddings().weight[BAD] = math.nan
    model.save_pretrained(folder)
    return folder


def complete(server, prompts, count=3, salt=None):
    """The tokens and logprobs of each prompt. With no salt, the cache has nothing for them."""
    ask = {"prompt": prompts, "max_tokens": count, "seed": 1, "logprobs": 2, "ignore_eos": True}
    ask |= {"logit_bias": {BAD: -100}, "return_tokens_as_token_ids": True}
    reply = post(server, "/v1/completions", ask | {"cache_salt": salt or uuid.uuid4().hex})
    return [choice["logprobs"] for choice in reply["choices"]]


@pytest.fixture(scope="module", params=["cpu", "gpu", "emulator"])
def server(request, folder):
    env = {"cpu": dict, "gpu": gpu_env, "emulator": emulator_env}[request.param]()
    flags = ["--device=cpu", "--threads=1"] if request.param == "cpu" else ["--deterministic"]
    flags += [f"--max-num-batched-tokens={BUDGET}", "--max-num-seqs=5"]
    flags += [f"--num-state-records={RECORDS}", f"--num-gpu-blocks-override={BLOCKS}"]
    with serve(folder, env, *flags) as server:
        yield server


@pytest.fixture(scope="module")
def alone(server):
    """By the prompt's length. The first comes from a server that has seen nothing else."""
    return {n: complete(server, [PROMPT[:n]])[0] for n in (1, 7, 17, 32, 33, 35)}


def spoil(server, length):
    """Leaves NaN in the records and blocks that are given out next."""
    post(server, "/reset_prefix_cache")
    ask = {"prompt": [[BAD] * length] * 5, "max_tokens": 1}
    assert "not finite" in post(server, "/v1/completions", ask, status=500)


def test_a_first_chunk_of_one_token_inherits_no_state(server, alone):
    spoil(server, 4)
    assert complete(server, [PROMPT[:1]]) == [alone[1]]
    spoil(server, 4)
    assert complete(server, [random_ids(BUDGET - 1, 1, BAD), PROMPT[:7]])[1] == alone[7]


def test_nan_in_the_rest_of_a_block_stays_out(server, alone):
    for length in 7, 17:
        spoil(server, 32)
        assert complete(server, [PROMPT[:length]]) == [alone[length]]


def test_padding_rows_change_no_record(server, alone):
    """Five requests end one by one, so that the same graphs have more and more padding."""
    counts = [2, 4, 6, 9, 18]
    expected = [complete(server, [PROMPT[:3]], count) for count in counts]
    complete(server, [PROMPT[:17]], salt="kept")
    before = server.status()["cached_tokens"]
    with ThreadPoolExecutor(len(counts)) as pool:
        assert list(pool.map(lambda n: complete(server, [PROMPT[:3]], n), counts)) == expected
    assert complete(server, [PROMPT[:17]], salt="kept") == [alone[17]]
    assert server.status()["cached_tokens"] == before + 16


def test_the_same_prompt_twice_then_shorter_then_longer(server, alone):
    post(server, "/reset_prefix_cache")
    for length, cached in [(33, 0), (33, 32), (32, 0), (32, 16), (35, 32)]:
        before = server.status()["cached_tokens"]
        assert complete(server, [PROMPT[:length]], salt="again") == [alone[length]]
        assert server.status()["cached_tokens"] == before + cached
