"""Drafts that the ranks make: by a draft model, and by the checkpoint's prediction layer."""

import functools
import shutil
from contextlib import closing

import pytest
import torch
import weights
from drafting import HOT, compare_first_drafts, counted, serving, speculation
from hub_mock import REPO, MockHub
from models import VOCAB, random_ids, save_model
from predictors import FAMILIES, make_predictor
from server import refusal, rouse
from test_restarts import restart
from tokenizers import Tokenizer, decoders
from tokenizers.models import BPE
from tokenizers.pre_tokenizers import ByteLevel

PROMPT = random_ids(64)  # whole blocks, so that its samples share the last one
BASE = {"max_tokens": 40, "ignore_eos": True, "seed": 3, "logprobs": 2}
REQUESTS = [
    (PROMPT, {"temperature": 0}),
    (PROMPT, {"temperature": HOT, "n": 3}),
    (PROMPT[:1], {"temperature": 1.5, "top_k": 40, "top_p": 0.9}),
    (PROMPT[:37], {"temperature": HOT, "repetition_penalty": 1.7, "frequency_penalty": 0.5}),
    (PROMPT[5:], {"allowed_token_ids": [5, 6, 7, 330], "min_tokens": 30, "stop_token_ids": [7]}),
]


def in_turn(client):
    return [client.generate(prompt, **BASE, **more).bits for prompt, more in REQUESTS]


def at_once(client):
    calls = [client.submit(prompt, **BASE, **more) for prompt, more in REQUESTS]
    return [client.finish(call).bits for call in calls]


@functools.cache
def plain_bits(folder, *flags):
    with serving(folder, *flags) as client:
        return in_turn(client)


def drafted_by(folder, **more):
    return speculation(model=str(folder), disable_by_batch_size=8, **more)


def check_all_accepted(client, expected):
    for work in at_once, in_turn:
        bits, counts = counted(client, functools.partial(work, client))
        assert bits == expected
        assert counts.accepted == counts.drafted > 100


def check_some_accepted(client, expected):
    for work in at_once, in_turn:
        bits, counts = counted(client, functools.partial(work, client))
        assert bits == expected
        assert 0 < counts.accepted < counts.drafted


# ---- A draft model


@pytest.mark.parametrize(
    ("variant", "flags"),
    [
        ("llama", "--threads=2"),
        ("mistral", "-tp=2 --max-num-batched-tokens=24 --num-gpu-blocks-override=14"),
        ("qwen3_moe", "-tp=3 --no-async-scheduling --block-size=32"),
    ],
)
def test_a_model_accepts_all_of_its_own_drafts(small_model, variant, flags):
    folder = small_model(variant)
    with serving(folder, drafted_by(folder), *flags.split()) as client:
        check_all_accepted(client, plain_bits(folder))


def test_drafts_catch_up_after_a_batch_that_was_too_large(tiny):
    with serving(tiny, speculation(model=str(tiny), disable_by_batch_size=1)) as client:
        expected = client.generate(PROMPT, **BASE | {"max_tokens": 200}).bits
        client.command("ResetPrefixCache")

        def work():
            crowd = [client.submit(random_ids(9, i), **BASE) for i in range(2)]
            call = client.submit(PROMPT, **BASE | {"max_tokens": 200})
            return [client.finish(each).bits for each in (call, *crowd)][0]

        bits, counts = counted(client, work)
        assert bits == expected
        assert counts.accepted == counts.drafted > 100


@pytest.mark.parametrize(
    ("variant", "vocab", "ranks"), [("qwen3_next", VOCAB - 11, 2), ("qwen2", VOCAB + 20, 1)]
)
def test_another_family_with_other_padding(small_model, tmp_path, variant, vocab, ranks):
    draft = save_model(tmp_path, "qwen3", torch.bfloat16, vocab_size=vocab, hidden_size=48)
    with serving(small_model(variant), drafted_by(draft), f"-tp={ranks}") as client:
        check_some_accepted(client, plain_bits(small_model(variant)))


def test_a_draft_model_sleeps_reloads_and_restarts_with_the_target(tiny, versions, tmp_path):
    draft, new = shutil.copytree(tiny, tmp_path / "draft"), versions[1].folder
    with serving(tiny, drafted_by(draft), "-tp=2") as client:
        for level in 1, 2:
            client.command("Sleep", level=level)
            client.command("Wake")
            if level == 2:
                weights.update(client, versions[0].tensors)
            check_all_accepted(client, plain_bits(tiny))

        client.command("Reload", folder=new)
        check_some_accepted(client, plain_bits(new))
        shutil.rmtree(draft)
        client.command("Reload", folder=new)
        assert "the draft model was not reloaded" in client.server.log
        shutil.copytree(new, draft)
        client.command("Reload", folder=new)
        check_all_accepted(client, plain_bits(new))

        client.command("Sleep", level=1)
        restart(client)
        client.command("Wake")
        check_all_accepted(client, plain_bits(new))


def test_a_draft_model_of_nan_only_costs_speed(tiny, versions, tmp_path):
    tensors = dict(versions[0].tensors)
    tensors["model.layers.1.mlp.up_proj.weight"] = torch.full((200, 96), torch.nan)
    with serving(tiny, drafted_by(weights.write_folder(tmp_path, tensors, tiny))) as client:
        bits, counts = counted(client, lambda: at_once(client))
        assert bits == plain_bits(tiny)
        assert counts.drafted > 0


def test_a_draft_model_follows_quantization_and_its_ignore_list(tiny):
    flags = [
        "--quantization=fp8",
        '--quantization-config={"ignore": ["*.mlp.*"]}',
        "--kv-cache-dtype=int8",
    ]
    with serving(tiny, drafted_by(tiny), *flags) as client:
        check_all_accepted(client, plain_bits(tiny, *flags))
    report = rouse("inspect", tiny, drafted_by(tiny, quantization="mxfp4"), *flags).stdout
    (line,) = [line for line in report.splitlines() if line.startswith("drafts")]
    assert "MXFP4" in line and "ignored" in line and "FP8" not in line


def test_inspect_counts_a_draft_model(tiny):
    def tokens(*flags):
        report = rouse("inspect", tiny, "--kv-cache-memory-bytes=12M", *flags).stdout
        return int(report.split("KV cache")[1].split()[0])

    assert tokens(drafted_by(tiny)) == pytest.approx(tokens() / 2, abs=16)


def test_a_draft_model_is_downloaded(tiny, tmp_path):
    with closing(MockHub()) as hub:
        hub.push({file.name: file.read_bytes() for file in tiny.iterdir()}, ref="small")
        env = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "0"}
        with serving(tiny, drafted_by(REPO, revision="small"), env=env) as client:
            check_all_accepted(client, plain_bits(tiny))


def test_draft_models_that_are_refused(tiny, small_model, versions, tmp_path):
    lacking = {k: v for k, v in versions[0].tensors.items() if k != "model.norm.weight"}
    for draft, cause in [
        (tmp_path / "nowhere", "there is no folder"),
        (small_model("qwen3_next"), "recurrent layers cannot draft"),
        (save_model(tmp_path / "few", "llama", vocab_size=200), "must share a vocabulary"),
        (weights.write_folder(tmp_path / "lacking", lacking, tiny), "model.norm.weight"),
    ]:
        for log in (
            refusal(tiny, drafted_by(draft)),
            rouse("inspect", tiny, drafted_by(draft)).stderr,
        ):
            assert "the draft model" in log and cause in log


def test_a_draft_model_with_another_tokenizer_is_refused(tiny, tmp_path):
    def with_tokens(name, tokens):
        folder = shutil.copytree(tiny, tmp_path / name)
        tokenizer = Tokenizer(BPE({token: i for i, token in enumerate(tokens)}, []))
        tokenizer.pre_tokenizer, tokenizer.decoder = ByteLevel(), decoders.ByteLevel()
        tokenizer.save(str(folder / "tokenizer.json"))
        return folder

    alphabet = sorted(ByteLevel.alphabet())
    target = with_tokens("target", [*alphabet, "<a>"])
    later = with_tokens("later", [*alphabet, "<b>", "<c>"])
    assert rouse("inspect", target, drafted_by(later)).returncode == 0
    other = with_tokens("other", alphabet[::-1])
    assert "256 ids stand for other text" in refusal(target, drafted_by(other))


# ---- A prediction layer

MTP = speculation(method="mtp", disable_by_batch_size=8)


@pytest.fixture(scope="module")
def predictor(tmp_path_factory):
    return functools.cache(
        lambda variant: make_predictor(tmp_path_factory.mktemp(variant), variant)
    )


def check_first_drafts(client, reference, trials):
    accepted, expected = zip(*compare_first_drafts(client, reference, trials), strict=True)
    assert accepted == expected
    return set(accepted)


def check_a_long_run(client, reference):
    """Each reply is one step. None accepts a draft that the reference would have got wrong."""
    settings = {"seed": 1, "temperature": HOT, "max_tokens": 90, "ignore_eos": True}
    call = client.generate(PROMPT[:20], **settings)
    ids, known, accepted = PROMPT[:20] + call.sample.ids, 20, 0
    for count in (len(reply.samples[0].token_ids) - 1 for reply in call.replies if reply.samples):
        assert count == 0 or reference.accepted(ids, known, count, 1, HOT) == count
        known, accepted = known + count + 1, accepted + count
    assert accepted > 15


@pytest.mark.parametrize(
    ("variant", "ranks"), list(zip(FAMILIES, [2, 1, 3, 1, 2, 2, 3], strict=True))
)
def test_a_prediction_layer_drafts_as_published(predictor, variant, ranks):
    reference = predictor(variant)
    with serving(reference.folder, MTP, f"-tp={ranks}", "--max-num-batched-tokens=24") as client:
        assert check_first_drafts(client, reference, 24) >= {0, 1, 2}
        check_a_long_run(client, reference)
        check_some_accepted(client, plain_bits(reference.bare))


def test_updates_may_lack_the_prediction_layer(predictor):
    reference = predictor("qwen3_5")
    bare = weights.read_tensors(reference.bare)
    noise = {name: torch.full_like(t, torch.nan) for name, t in reference.tensors.items()}
    with serving(reference.folder, MTP, "--num-gpu-blocks-override=14") as client:
        client.command("Sleep", level=2)
        client.command("Wake")
        assert weights.update(client, bare).tensors_kept == len(noise)
        check_first_drafts(client, reference, 6)

        broken = weights.Update(client, noise).write(list(noise)[::2])
        client.cancel(broken.lease)
        assert weights.probe(client)
        assert client.status().lifecycle.missing_tensors == 0
        weights.update(client, noise)
        bits, counts = counted(client, lambda: at_once(client))
        assert bits == plain_bits(reference.bare)
        assert counts.accepted < 3 < counts.drafted
        client.command("Reload", folder=str(reference.bare))
        assert restart(client).missing_tensors == 0  # with the layer that it started with
        check_first_drafts(client, reference, 6)
        check_some_accepted(client, plain_bits(reference.bare))


@pytest.mark.parametrize("variant", ["qwen4_exp", "glm5_next"])
def test_a_sparse_prediction_layer_sleeps_and_restarts(predictor, variant):
    reference = predictor(variant)
    as_for_vllm = speculation(
        method="mtp", index_share_for_mtp_iteration=True, use_local_argmax_reduction=True
    )
    with serving(reference.folder, as_for_vllm, "-tp=2") as client:
        client.command("Sleep", level=2)
        client.command("Wake")
        weights.update(client, weights.read_tensors(reference.bare))
        check_first_drafts(client, reference, 5)
        client.command("Reload", folder=str(reference.bare))
        restart(client)
        check_first_drafts(client, reference, 5)


def test_a_prediction_layer_follows_quantization(predictor):
    reference = predictor("qwen3_5_moe")
    flags = [
        "--quantization=fp8",
        '--quantization-config={"ignore": ["mtp.fc"]}',
        "--kv-cache-dtype=fp8",
    ]
    with serving(reference.folder, MTP, "-tp=2", *flags) as client:
        check_some_accepted(client, plain_bits(reference.bare, *flags))
        (line,) = [line for line in client.server.log.splitlines() if "drafts' weights" in line]
        assert "FP8" in line and "ignored" in line


def test_made_up_weights_have_a_prediction_layer_too(small_model):
    folder = small_model("qwen3_next")
    with serving(folder, MTP, "--load-format=dummy") as client:
        check_some_accepted(client, plain_bits(folder, "--load-format=dummy"))


def test_models_without_a_prediction_layer(tiny, small_model):
    assert "no prediction layer of this llama model" in refusal(tiny, MTP)
    assert "the checkpoint has no prediction layer" in refusal(small_model("qwen3_next"), MTP)
