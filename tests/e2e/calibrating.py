"""Runs `rouse calibrate` and `rouse compare`, and taps transformers' model in the same places."""

import contextlib
import json
import os
from unittest import mock

import torch
import transformers
from models import random_ids
from server import Server, rouse
from wire import Client

# Steps that cut the samples, and a cache that cannot hold them all at once.
FLAGS = ("--device=cpu", "--max-num-batched-tokens=50", "--num-gpu-blocks-override=12")
SAMPLES = [random_ids(length, seed) for seed, length in enumerate([120, 1, 33, 64, 7])]

# Rounding may go either way for a value between two levels, and then all later tokens differ. So
# models that round are compared on short prompts, by the median.
SHORT = [random_ids(4, seed) for seed in range(100, 116)]


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_ids(path, samples=SAMPLES):
    return write_records(path, [{"input_ids": ids} for ids in samples])


def run(command, model, data, *flags, env=None, **options):
    env = {**os.environ, "ROUSE_POISON_MEMORY": "1", **(env or {})}
    return rouse(command, model, "--data", data, *FLAGS, *flags, env=env, **options)


def calibrate(model, data, out, *flags, **options):
    done = run("calibrate", model, data, "--out", out, *flags, **options)
    assert done.returncode == 0, done.stderr
    return out


def compare(model, data, *flags):
    done = run("compare", model, data, "--json", *flags)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def served_scores(folder, *flags):
    with Server(folder, *FLAGS, *flags) as server, Client(server) as client:
        calls = [client.generate(ids, max_tokens=0, prompt_logprobs=0) for ids in SHORT]
    return torch.tensor([[score.logprob for score in call.prompt_logprobs] for call in calls])


@torch.no_grad()
def oracle_scores(oracle):
    ids = torch.tensor(SHORT)
    logprobs = oracle.model(ids[:, :-1]).logits.log_softmax(-1)
    return logprobs.gather(-1, ids[:, 1:, None])[..., 0]


def gap(a, b):
    return (a - b).abs().median()


def declaration(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


@contextlib.contextmanager
def tapped(model, on_input, on_cache):
    """on_input(module's name, x) and on_cache(layer, "k" or "v", x) return what is to go on.

    It leaves out what Rouse runs as experts, which in Nemotron-H is every MLP, and the head.
    """
    update = transformers.Cache.update

    def tapped_update(self, keys, values, layer, *rest, **more):
        keys, values = on_cache(layer, "k", keys), on_cache(layer, "v", values)
        return update(self, keys, values, layer, *rest, **more)

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(transformers.Cache, "update", tapped_update))
        for name, module in model.named_modules():
            left_out = ("lm_head", "expert", "mixer.up_proj", "mixer.down_proj")
            if isinstance(module, torch.nn.Linear) and not any(part in name for part in left_out):
                hook = module.register_forward_pre_hook(lambda _, x, n=name: on_input(n, x[0]))
                stack.callback(hook.remove)
        yield


def observed_maxima(oracle, samples):
    """By the name of each scale from its layer's number on; those of the cache for each head."""
    maxima = {}

    def note(name, x, largest):
        maxima[name] = torch.maximum(maxima.get(name, largest), largest)
        return x

    def on_input(name, x):
        return note(f"{name.partition('layers.')[2]}.input_scale", x, x.abs().max())

    def on_cache(layer, side, x):
        attention = "mixer" if oracle.model.config.model_type == "nemotron_h" else "self_attn"
        return note(f"{layer}.{attention}.{side}_scale", x, x.abs().amax((0, 2, 3)))

    with tapped(oracle.model, on_input, on_cache):
        for ids in samples:
            oracle.logits(ids)
    return maxima
