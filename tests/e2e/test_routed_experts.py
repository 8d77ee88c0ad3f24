"""The experts that a request reports are those that transformers' routers choose."""

import base64
import io
import sys

import numpy
import pytest
from models import Oracle, random_ids, save_model
from server import ROOT, Server, refusal
from web import Web
from wire import Client, pb

sys.path.insert(0, str(ROOT / "proto/python"))
import rouse_client

PROMPT = random_ids(70)
SETTINGS = {"max_tokens": 30, "ignore_eos": True, "seed": 3, "return_routed_experts": True}
SMALL = ("--kv-cache-memory-bytes=16M", "--max-num-seqs=8", "--threads=1")


class Routers:
    """Watches what each layer's experts are called with."""

    def __init__(self, folder):
        self.oracle, self.seen = Oracle(folder), {}
        self.family = self.oracle.model.config.model_type
        for name, module in self.oracle.model.named_modules():
            if name.endswith(".experts"):
                layer = int(name.split(".")[2])
                module.register_forward_pre_hook(
                    lambda _, args, layer=layer: self.seen.update({layer: args[1].numpy()})
                )

    def check(self, routes, ids, start=0):
        """`routes` has the layers with a router alone."""
        self.oracle.logits(ids[:-1])
        expected = numpy.stack(list(self.seen.values()), 1)[start:]
        if self.family == "nemotron_h":  # whose router does not sort
            routes, expected = numpy.sort(routes), numpy.sort(expected)
        numpy.testing.assert_array_equal(routes, expected)
        assert routes.shape == expected.shape

    def check_call(self, client, call, prompt, start=0):
        joined = rouse_client.routed_experts(client.finish(call).replies, client.status())
        for routes, sample in zip(joined, call.samples, strict=True):
            self.check(routes, prompt + sample.ids, start)

    def check_choice(self, text, ids, start=0):
        routes = numpy.load(io.BytesIO(base64.b64decode(text, validate=True)))
        self.oracle.logits(ids[:1])
        layers = list(self.seen)
        assert routes.shape[1] == self.oracle.model.config.num_hidden_layers
        assert not numpy.delete(routes, layers, 1).any()
        self.check(routes[:, layers], ids, start)
        return routes


@pytest.fixture(scope="module", params=["qwen3_moe", "nemotron_h"])
def folder(request, small_model):
    return small_model(request.param)


@pytest.fixture(scope="module")
def routers(folder):
    return Routers(folder)


@pytest.fixture(scope="module")
def server(folder):
    flags = "--max-num-batched-tokens=27", "--num-gpu-blocks-override=13"
    with Server(folder, *SMALL, *flags, "--enable-return-routed-experts") as server:
        yield server


@pytest.fixture
def client(server):
    with Client(server) as client:
        client.command("ResetPrefixCache")
        yield client


def test_in_chunks_and_from_the_cache(client, routers):
    unasked = client.generate(PROMPT, max_tokens=2)
    assert not any(reply.prompt_routed_experts for reply in unasked.replies)
    assert not unasked.sample.last.routed_experts
    for cached, start in (0, 0), (64, 0), (64, 21), (64, 66), (64, 70):
        call = client.submit(PROMPT, **SETTINGS, n=2, routed_experts_prompt_start=start)
        routers.check_call(client, call, PROMPT, start)
        assert call.usage.cached_tokens == cached


def test_preempted_among_requests_that_do_not_ask(client, routers):
    before = client.status().preemptions
    client.command("Pause")
    other = client.submit(random_ids(40, seed=1), max_tokens=100, ignore_eos=True)
    call = client.submit(PROMPT, **SETTINGS | {"max_tokens": 50}, n=3)
    client.command("Resume")
    routers.check_call(client, call, PROMPT)
    client.finish(other)
    assert client.status().preemptions > before


def test_a_sample_that_stops_or_only_scores(client, routers):
    ids = client.generate(PROMPT, **SETTINGS).sample.ids
    call = client.submit(PROMPT, **SETTINGS, stop_token_ids=[ids[4]])
    routers.check_call(client, call, PROMPT)
    assert len(call.sample.ids) <= 5
    call = client.submit(PROMPT, **SETTINGS | {"max_tokens": 0}, prompt_logprobs=0, n=2)
    routers.check_call(client, call, PROMPT)


def test_the_python_client(server, routers):
    with rouse_client.Channel(server.rpc) as channel:
        stub = rouse_client.InferenceStub(channel)
        request = rouse_client.pb.GenerateRequest(prompt_token_ids=PROMPT, sampling=SETTINGS)
        replies = list(stub.Generate(request))
        (routes,) = rouse_client.routed_experts(
            replies, stub.Status(rouse_client.pb.StatusRequest())
        )
    ids = [token for reply in replies for delta in reply.samples for token in delta.token_ids]
    routers.check(routes, PROMPT + ids)


def test_over_http(server, routers):
    web, prompts = Web(server), [PROMPT, PROMPT[:5]]
    body = {"prompt": prompts, "n": 2, "max_tokens": 6, "seed": 1, "return_token_ids": True}
    choices = web.json("/v1/completions", body)["choices"]
    for choice in choices:
        ids = prompts[choice["index"] // 2] + choice["token_ids"]
        assert routers.check_choice(choice["routed_experts"], ids).dtype == numpy.uint8
    assert web.complete(PROMPT, return_routed_experts=False)["routed_experts"] is None

    events = web.events("/v1/completions", body)
    assert not any("routed_experts" in event["choices"][0] for event in events)
    events = web.events("/v1/completions", body | {"return_routed_experts": True})
    streamed = [c for event in events for c in event["choices"] if "routed_experts" in c]
    assert all(choice["finish_reason"] for choice in streamed)
    assert sorted((c["index"], c["routed_experts"]) for c in streamed) == [
        (c["index"], c["routed_experts"]) for c in choices
    ]

    sampling = {"max_tokens": 3, "seed": 1, "routed_experts_prompt_start": 9}
    reply = web.json("/inference/v1/generate", {"token_ids": PROMPT, "sampling_params": sampling})
    (choice,) = reply["choices"]
    routers.check_choice(choice["routed_experts"], PROMPT + choice["token_ids"], 9)
    choice = web.complete(PROMPT, max_tokens=1, return_token_ids=True, routed_experts_start_len=70)
    assert (
        len(routers.check_choice(choice["routed_experts"], PROMPT + choice["token_ids"], 70)) == 0
    )
    error = web.error(400, "/v1/completions", {"prompt": [5], "routed_experts_prompt_start": 2})
    assert "routed_experts_prompt_start is 2" in error["message"]


@pytest.mark.parametrize("flags", ["-tp=2", "-tp=2 --enable-expert-parallel"])
def test_more_experts_than_a_byte_can_number(flags, tmp_path):
    sizes = {"num_experts": 300, "moe_intermediate_size": 32, "num_hidden_layers": 2}
    folder = save_model(tmp_path, "qwen3_moe", **sizes)
    with Server(folder, *SMALL, *flags.split()) as server:
        choice = Web(server).complete(PROMPT, **SETTINGS, return_token_ids=True)
    routes = Routers(folder).check_choice(choice["routed_experts"], PROMPT + choice["token_ids"])
    assert routes.dtype == numpy.uint16 and routes.max() > 255


def test_a_model_without_experts_refuses(tiny):
    assert "this model has none" in refusal(tiny, *SMALL, "--enable-return-routed-experts")
    with Server(tiny, *SMALL) as server, Client(server) as client:
        call = client.finish(client.submit(PROMPT, **SETTINGS), pb.INVALID_ARGUMENT)
        assert "return_routed_experts needs a mixture of experts" in call.message
        error = Web(server).error(400, "/v1/completions", {"prompt": PROMPT, **SETTINGS})
        assert error["message"] == call.message
