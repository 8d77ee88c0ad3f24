"""qwen4_exp's own blocks: its sparse attention, and its table of n-grams wherever that lies.

test_families.py and test_hybrids.py hold the family to all that the others promise.
"""

import json
import os
import re
import shutil

import pytest
import torch
import transformers
import weights
from models import Oracle, config_of, random_ids, random_model, save_model
from safetensors.torch import save_file
from server import Server, refusal, rouse
from test_oracle import check_against
from weights import FLAGS, PROMPT, SETTINGS, cold_start, probe, read_tensors, write_folder
from wire import Client, pb

EMBEDDING = "model.layers.0.ple.ple_embedding"
FILE = "--ngram-table=file"
EOS = 2


@pytest.fixture(scope="module")
def folder(small_model):
    return small_model("qwen4_exp")


@pytest.fixture(scope="module")
def bits(folder):
    return cold_start(folder)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        # More keys than one split of attention, in pools of one.
        {"indexer_budget": 270, "indexer_compress_ratio": 1, "num_key_value_heads": 1},
        {
            "indexer_budget": 32,
            "indexer_compress_ratio": 16,
            "hc_count": 3,
            "ngram_size": 4,
            "heads_per_ngram": 2,
            "ple_conv_kernel_size": 3,
            "split_ngram_parts": 7,
            "output_gate_type": "silu",
            "attention_bias": True,
            "seed": 7,
        },
    ],
)
def test_logprobs_with_ends_of_text_inside(changes, tmp_path):
    oracle = Oracle(save_model(tmp_path, "qwen4_exp", **changes))
    prompt = [EOS, 5, EOS, EOS, 6, 7, EOS, *random_ids(290), EOS]
    with Server(tmp_path, *FLAGS, "-tp=2", FILE) as server, Client(server) as client:
        check_against(oracle, client, prompt, 14)


def test_keys_are_dropped_from_the_budget_on(folder):
    """Six pools of four and three more tokens are all that a token sees."""

    def scores(*flags):
        with Server(folder, *FLAGS, *flags) as server, Client(server) as client:
            call = client.generate(PROMPT, max_tokens=1, prompt_logprobs=0)
            return [score.logprob for score in call.prompt_logprobs]

    sparse, dense = scores(), scores('--hf-overrides={"indexer_budget": 1024}')
    assert sparse[:27] == dense[:27]
    assert all(a != b for a, b in zip(sparse[27:], dense[27:], strict=True))


@pytest.mark.parametrize(("kind", "tolerance"), [("int8", 0.1), ("nvfp4", 1)])
def test_selecting_from_a_quantized_cache(folder, kind, tolerance):
    def scores(*flags):
        with Server(folder, *FLAGS, *flags) as server, Client(server) as client:
            call = client.generate(PROMPT, max_tokens=1, prompt_logprobs=0)
            return torch.tensor([score.logprob for score in call.prompt_logprobs])

    coded = scores(f"--kv-cache-dtype={kind}")
    assert coded.equal(scores(f"--kv-cache-dtype={kind}", "--max-num-batched-tokens=16", "-tp=3"))
    assert 0 < (coded - scores())[27:].abs().median() < tolerance / 4


@pytest.mark.parametrize("flags", ["--ngram-table=device", FILE, f"{FILE} -tp=3"])
def test_the_same_bits_wherever_the_table_lies(folder, bits, flags):
    with Server(folder, *FLAGS, *flags.split()) as server, Client(server) as client:
        assert probe(client) == bits
        client.command("Sleep", level=2)
        client.command("Wake")
        client.command("Reload")
        assert probe(client) == bits


def test_a_table_in_its_file_is_replaced_only_by_a_folder(folder, bits, tmp_path):
    tensors = read_tensors(folder)
    shards = {name: 2 * tensor for name, tensor in tensors.items() if ".shard_" in name}
    rest = {name: tensor for name, tensor in tensors.items() if name not in shards}
    other = write_folder(tmp_path / "other", tensors | shards, folder)
    lacking = write_folder(tmp_path / "lacking", rest, folder)
    expected = cold_start(other)
    with Server(folder, *FLAGS, FILE, "-tp=2") as server, Client(server) as client:
        assert "only from a folder" in client.refusal(
            pb.FAILED_PRECONDITION, "BeginUpdate", tensors=weights.manifest(shards)
        )
        assert "lacks 16 tensors" in client.refusal(
            pb.INVALID_ARGUMENT, "Reload", folder=str(lacking)
        )
        client.command("Sleep", level=2)
        client.command("Wake")
        weights.update(client, rest)
        assert probe(client) == bits
        client.command("Reload", folder=str(other))
        shutil.rmtree(other)
        assert probe(client) == expected != bits


def rows_read(oracle, ids):
    """The rows of the first table, as transformers hashes them."""
    seen = []
    table = oracle.model.model.layers[0].ple.ple_embedding.ngram_embedding
    with table.register_forward_hook(lambda _, inputs, __: seen.append(inputs[0])):
        oracle.logits(ids)
    return set(seen[0].flatten().tolist())


@pytest.mark.parametrize("damage", ["cut", "overwritten"])
def test_a_failed_read_fails_only_the_requests_that_needed_the_row(damage, tmp_path):
    source = save_model(tmp_path / "source", "qwen4_exp", split_ngram_parts=64)
    oracle, tensors, served = Oracle(source), read_tensors(source), tmp_path / "served"
    name = f"{EMBEDDING}.ngram_embedding.shard_40.weight"
    lost = set(range(40 * len(tensors[name]), 41 * len(tensors[name])))
    served.mkdir()
    shutil.copy(source / "config.json", served)
    files = {key: "lone.safetensors" if key == name else "rest.safetensors" for key in tensors}
    for file in set(files.values()):
        save_file({key: tensors[key] for key in files if files[key] == file}, served / file)
    (served / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    lone = served / "lone.safetensors"
    saved = lone.read_bytes()

    prompts = [random_ids(5, seed) for seed in range(10)] + [PROMPT]
    doomed = [bool(rows_read(oracle, prompt) & lost) for prompt in prompts]
    assert 2 < sum(doomed) < 9 and doomed[-1]
    settings = SETTINGS | {"max_tokens": 1}
    flags = "-tp=2", FILE, "--max-num-batched-tokens=32"
    with Server(served, *FLAGS, *flags) as server, Client(server) as client:
        expected = [client.generate(prompt, **settings).bits for prompt in prompts]
        client.command("ResetPrefixCache")
        if damage == "cut":
            os.truncate(lone, 100)
        else:
            lone.write_bytes(saved[:-4] + bytes(4))
        client.command("Pause")
        calls = [client.submit(prompt, **settings) for prompt in prompts]
        client.command("Resume")
        for call, fails, before in zip(calls, doomed, expected, strict=True):
            client.finish(call, pb.INTERNAL if fails else pb.OK)
            assert ("not finite" in call.message) if fails else (call.bits == before)
        assert "table of n-grams" in server.log and str(lone) in server.log

        lone.write_bytes(saved)
        client.command("Reload")
        assert [client.generate(prompt, **settings).bits for prompt in prompts] == expected


@pytest.mark.parametrize(
    "scheme",
    [
        "fp8",
        "fp8_per_tensor",
        "fp8_per_channel",
        "fp8_per_block",
        "int8_per_channel_weight_only",
        "mxfp4",
    ],
)
def test_the_table_is_not_quantized_online(scheme, sixteen_bits):
    folder, plain = sixteen_bits
    with Server(folder, *FLAGS, f"--quantization={scheme}") as server, Client(server) as client:
        assert len(client.generate(PROMPT, **SETTINGS).sample.ids) == 12
        own = digests(client)
    changed = {name for name in plain if plain[name] != own[name]}
    assert any(".experts." in name for name in changed)
    assert not any(".ple." in name for name in changed)


def digests(client):
    return {item.name: item.digest for item in client.command("Digest").tensors}


@pytest.fixture(scope="module")
def sixteen_bits(tmp_path_factory):
    blocks = {"hidden_size": 128, "moe_intermediate_size": 128}
    folder = save_model(tmp_path_factory.mktemp("sixteen"), "qwen4_exp", torch.bfloat16, **blocks)
    with Server(folder, *FLAGS, FILE) as server, Client(server) as client:
        return folder, digests(client)


def test_the_checkpoints_hash_counts(folder, bits, tmp_path):
    tensors, name = read_tensors(folder), f"{EMBEDDING}.layer_multipliers"
    other = write_folder(tmp_path / "other", tensors | {name: tensors[name] - 2}, folder)
    with Server(other, *FLAGS) as server, Client(server) as client:
        check_against(Oracle(other), client, random_ids(20), 4)
        assert "layer_multipliers: it differs" in client.refusal(
            pb.INVALID_ARGUMENT, "Reload", folder=str(folder)
        )
    drawn = {key: tensor for key, tensor in tensors.items() if tensor.is_floating_point()}
    assert cold_start(write_folder(tmp_path / "drawn", drawn, folder)) == bits

    name = f"{EMBEDDING}.ngram_heads_offsets"
    beyond = write_folder(tmp_path / "beyond", tensors | {name: tensors[name] + 999}, folder)
    assert "do not fit its table" in refusal(beyond)


def test_the_text_of_a_multimodal_checkpoint(bits, tmp_path):
    text = config_of("qwen4_exp")
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = transformers.AutoConfig.for_model(
        "qwen4_exp",
        text_config=text.to_dict(),
        vision_config={**vision, "out_hidden_size": 96, "num_position_embeddings": 4},
    )
    whole, alone = transformers.AutoModelForImageTextToText.from_config(config), random_model(text)
    whole.model.language_model.load_state_dict(alone.model.state_dict())
    whole.lm_head.load_state_dict(alone.lm_head.state_dict())
    whole.save_pretrained(tmp_path)
    tensors = {**read_tensors(tmp_path), "mtp.fc_hidden.weight": torch.ones(2, 2)}
    assert any(name.startswith("model.visual.") for name in tensors)
    assert (
        "model.language_model.layers.2.ple.ple_embedding.ngram_embedding.shard_7.weight" in tensors
    )
    assert cold_start(write_folder(tmp_path / "both", tensors, tmp_path), FILE) == bits


def test_dummy_weights(folder):
    dummy = "--load-format=dummy"
    assert cold_start(folder, dummy) == cold_start(folder, dummy, "-tp=3")
    assert "only from a folder" in refusal(folder, dummy, FILE)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"indexer_compress_ratio": 3}, "indexer_compress_ratio must be 1, 2, 4, 8 or 16"),
        ({"indexer_kv_heads": 2}, "indexer_kv_heads"),
        ({"indexer_head_dim": 8}, "less than the 16 channels that rotate"),
        ({"hc_count": 5}, "hc_count"),
        ({"ple_layer_ids": [2]}, "ple_layer_ids[0] must be a layer of linear attention"),
        ({"ple_embed_dim": 50}, "not a multiple of the 6 heads"),
        ({"eos_token_id": None}, "needs an eos_token_id"),
        ({"split_ngram_parts": 4}, "shard_0.weight has shape"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused_by_name(folder, changes, words):
    assert words in refusal(folder, "--hf-overrides", json.dumps(changes))


def test_inspect_plans_the_real_sizes(tmp_path):
    config = transformers.AutoConfig.for_model(
        "qwen4_exp_text",
        **{"hidden_size": 2560, "num_hidden_layers": 48, "num_attention_heads": 24},
        **{"moe_intermediate_size": 640, "shared_expert_intermediate_size": 640},
        **{"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_head_dim": 128},
        **{"indexer_budget": 2048, "indexer_compress_ratio": 4, "linear_num_value_heads": 48},
        **{"ple_layer_ids": [2], "split_ngram_parts": 128, "eos_token_id": 248044},
        rope_parameters={"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
        dtype="bfloat16",
    )
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    total = 2 * model.num_parameters() / 2**30

    def plan(*flags):
        done = rouse("inspect", tmp_path, "--device-memory=512G", "--skip-tokenizer-init", *flags)
        assert done.returncode == 0, done.stderr
        kinds = "weights", "n-grams"
        return [sum(map(float, re.findall(rf"([\d.]+) GiB of {k}", done.stdout))) for k in kinds]

    assert plan("--ngram-table=device") == pytest.approx([total, 95.4], abs=0.2)
    assert plan() == pytest.approx([total - 95.4, 95.4], abs=0.2)
    assert plan("-tp=4", FILE, "--quantization=fp8")[1] == pytest.approx(4 * round(95.37 / 4, 1))
