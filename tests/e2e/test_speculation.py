"""Drafts change the speed and never a bit. Here they are n-grams."""

import json
import os
import random
import signal

import pytest
from models import random_ids
from server import Server, rouse, wait_until
from web import Web
from wire import Client

NGRAM = {"method": "ngram", "num_speculative_tokens": 5, "prompt_lookup_min": 1}
FLAGS = ("--threads=1", "--kv-cache-memory-bytes=8M", "--max-num-seqs=16")
# Random models never copy. Among few tokens, one of them favoured, about two drafts in three hit.
REPETITIVE = {
    "allowed_token_ids": [7, 8, 9],
    "logit_bias": [{"token_id": 7, "bias": 3}],
    "ignore_eos": True,
    "logprobs": 2,
}
WAYS = [
    {"temperature": 0},
    {"temperature": 1},
    {"temperature": 0.8, "top_p": 0.95, "logprobs_mode": "PROCESSED"},
    {"frequency_penalty": 0.03, "presence_penalty": 0.2, "repetition_penalty": 1.1},
    {"n": 3, "prompt_logprobs": 1},
    {"stop_token_ids": [9], "min_tokens": 17},
]


def speculating(**changes):
    return "--speculative-config=" + json.dumps({**NGRAM, **changes})


def draft_counts(server):
    web = Web(server)
    names = "accepted_tokens", "draft_tokens"
    return [web.metric(f"spec_decode_num_{name}_total") for name in names]


@pytest.mark.parametrize(
    ("variant", "ranks", "more"),
    [
        ("llama", 1, "--kv-cache-dtype=fp8"),
        ("mistral", 2, "--no-async-scheduling"),
        ("nemotron_h", 2, "--state-snapshot-interval=16"),
        ("qwen3_next", 1, "--enable-return-routed-experts"),
        ("qwen4_exp", 2, "--ngram-table=file"),
        ("glm5_next", 1, "--state-snapshot-interval=16"),
    ],
)
def test_the_bits_are_those_of_plain_decoding(small_model, variant, ranks, more):
    def run(server):
        routes = {"return_routed_experts": "routed" in more}
        with Client(server) as client:
            calls = [
                client.generate(
                    random_ids(30), max_tokens=60, seed=3, **REPETITIVE, **routes, **way
                )
                for way in WAYS
            ]
        deltas = [[d for reply in call.replies for d in reply.samples] for call in calls]
        routed = [b"".join(d.routed_experts for d in all if d.index == 0) for all in deltas]
        return [call.bits for call in calls], routed

    with Server(small_model(variant), *FLAGS, more) as server:
        expected = run(server)
    with Server(small_model(variant), *FLAGS, more, f"-tp={ranks}", speculating()) as server:
        assert run(server) == expected
        accepted, drafted = draft_counts(server)
        assert 50 < accepted < drafted - 10


@pytest.mark.parametrize("variant", ["nemotron_h", "qwen3_5"])
def test_amid_cache_hits_preemption_and_cancellation(small_model, variant):
    luck = random.Random(1)
    stems = [random_ids(40, seed) for seed in range(3)]
    asks = [
        (
            luck.choice(stems)[: luck.randint(17, 40)] + [7] * luck.randint(0, 20),
            {"max_tokens": luck.randint(20, 90), "seed": seed, "priority": luck.randint(0, 2)}
            | REPETITIVE
            | luck.choice(WAYS[:5]),
        )
        for seed in range(90)
    ]
    with Server(small_model(variant), *FLAGS) as server, Client(server) as client:
        calls = [client.submit(prompt, **settings) for prompt, settings in asks]
        expected = [client.finish(call).bits for call in calls]

    tight = ["--num-gpu-blocks-override=80", "--max-num-seqs=32", "--state-snapshot-interval=32"]
    config = speculating(num_speculative_tokens=16, disable_by_batch_size=1024)
    with Server(small_model(variant), *FLAGS, *tight, config) as server, Client(server) as client:
        client.command("Pause")
        calls = [client.submit(prompt, **settings) for prompt, settings in asks]
        wait_until(lambda: client.status().waiting >= len(calls))
        client.command("Resume")
        cancelled = set(luck.sample(range(len(calls)), 15))
        for index in sorted(cancelled):
            client.cancel(client.await_reply(calls[index]))
        for index, call in enumerate(calls):
            assert index in cancelled or client.finish(call).bits == expected[index]
        web = Web(server)
        assert web.metric("num_preemptions_total") > 0 < web.metric("prefix_cache_hits_total")
        assert draft_counts(server)[0] > 500


def test_through_sleep_and_a_restart(small_model):
    ask = {"max_tokens": 700, "seed": 1, **REPETITIVE}
    with Server(small_model("qwen3_5"), *FLAGS) as server, Client(server) as client:
        expected = client.generate([5, 6], **ask).bits
    with Server(small_model("qwen3_5"), *FLAGS, speculating()) as server, Client(server) as client:
        victim = client.status().ranks[0].pid
        call = client.await_reply(client.submit([5, 6], **ask))
        client.command("Sleep", level=1, mode="PAUSE_KEEP")
        client.command("Wake")
        os.kill(victim, signal.SIGKILL)
        assert client.finish(call).bits == expected


def test_a_real_model_copies_a_passage_up_to_a_stop_string(real_model):
    passage = (
        "The lighthouse keeper counted the ships that passed the northern reef, wrote their names"
        " in a green ledger, and sent it to the harbour office every spring."
    )
    prompt = f"Original: {passage}\nCopy: {passage}\nCopy:"
    ask = {"temperature": 0, "max_tokens": 60, "logprobs": 1, "stop": ["harbour off"]}
    flags = "--threads=1", "--max-model-len=256", "--kv-cache-memory-bytes=16M"
    with Server(real_model, *flags) as server:
        expected = Web(server).complete(prompt, **ask)
    with Server(real_model, *flags, "-sc", '{"model": "ngram"}') as server:
        web = Web(server)
        assert web.complete(prompt, **ask) == expected
        assert expected["text"] == " " + passage.partition("harbour")[0]
        places = [
            web.metric("spec_decode_num_accepted_tokens_per_pos_total", position=str(place))
            for place in range(4)
        ]
        assert web.metric("spec_decode_num_drafts_total") >= places[0] >= places[3] > 0
        assert sum(places) == draft_counts(server)[0] > 15


@pytest.mark.parametrize(
    ("config", "fault"),
    [
        ({}, "needs a method or a model"),
        ({"method": "eagle3", "model": "m"}, '"eagle3", but must be ngram, draft_model or mtp'),
        ({"method": "draft_model"}, "draft_model needs a model"),
        ({"method": 3}, "method must be a string"),
        ({**NGRAM, "num_speculative_tokens": 17}, "an integer from 1 to 16"),
        ({**NGRAM, "num_speculative_tokens": "3"}, "an integer from 1 to 16"),
        ({**NGRAM, "prompt_lookup_min": 4, "prompt_lookup_max": 3}, "is above prompt_lookup_max"),
        ({**NGRAM, "num_speculative_token": 3}, 'has no setting "num_speculative_token"'),
    ],
)
def test_a_bad_config_is_refused(config, fault):
    done = rouse("serve", "m", "--speculative-config", json.dumps(config))
    assert done.returncode == 2 and fault in done.stderr


def test_drafts_near_the_end_of_the_cpus_block_of_rows(small_model):
    """Steps here have several hundred rows, and a recurrent layer takes 192 at a time."""
    ask = {**REPETITIVE, "logit_bias": [{"token_id": 7, "bias": 6}], "max_tokens": 150, "n": 24}
    flags = small_model("qwen3_5"), *FLAGS, "--max-num-seqs=32", "--max-num-batched-tokens=2048"
    config = speculating(num_speculative_tokens=16, disable_by_batch_size=1024)
    with Server(*flags) as server, Client(server) as client:
        expected = client.generate([5, 7, 7], seed=1, **ask).bits
    with Server(*flags, config) as server, Client(server) as client:
        assert client.generate([5, 7, 7], seed=1, **ask).bits == expected
        web = Web(server)
        small = web.metric("iteration_tokens_total_bucket", le="256.0")
        assert web.metric("iteration_tokens_total_count") > small
