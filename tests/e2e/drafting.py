"""Servers whose ranks make drafts, and counts of what became of those."""

import json
from collections import namedtuple
from contextlib import contextmanager

from models import random_ids
from server import Server
from web import Web
from wire import Client

DRAFTS = 3
SMALL = ("--kv-cache-memory-bytes=16M", "--max-num-seqs=8", "--threads=1")
HOT = 2.5  # a temperature at which noise makes most drafts of a random model right

Counts = namedtuple("Counts", "spans drafted accepted")


def speculation(**config):
    return "--speculative-config=" + json.dumps({"num_speculative_tokens": DRAFTS, **config})


@contextmanager
def serving(folder, *flags, **options):
    with Server(folder, *SMALL, *flags, **options) as server, Client(server) as client:
        client.server = server
        yield client


def counted(client, work):
    """What `work` returns, and the drafts that were made meanwhile."""
    names = ["drafts", "draft_tokens", "accepted_tokens"]

    def read():
        values = {sample.name: sample.value for sample in Web(client.server).samples()}
        return [int(values[f"vllm:spec_decode_num_{name}_total"]) for name in names]

    before, outcome = read(), work()
    return outcome, Counts(*(now - then for now, then in zip(read(), before, strict=True)))


def first_drafts(client, prompt, seed):
    """The ids of a completion, and the counts of its first span of drafts alone; or no counts."""
    settings = {"seed": seed, "temperature": HOT, "max_tokens": DRAFTS + 4, "ignore_eos": True}
    ids = client.generate(prompt, **settings).sample.ids
    if ids[0] == ids[1]:
        return ids, None
    _, counts = counted(
        client, lambda: client.generate(prompt, **settings, stop_token_ids=[ids[1]])
    )
    assert counts.spans == 1
    return ids, counts


def compare_first_drafts(client, predictor, trials, longest=70):
    """Pairs of accepted drafts: the server's, and the reference's."""
    pairs = []
    for seed in range(trials):
        prompt = random_ids(1 + 13 * seed % longest, seed)
        ids, counts = first_drafts(client, prompt, seed)
        if counts:
            expected = predictor.accepted(prompt + ids, len(prompt) + 1, counts.drafted, seed, HOT)
            pairs.append((counts.accepted, expected))
    return pairs
