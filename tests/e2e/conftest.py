import functools
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
from server import BUILD, Server

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

# A shell's background jobs ignore Ctrl-C, and so would the tests that press it.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def build_dir():
    return BUILD


@pytest.fixture(scope="session")
def real_model():
    """The real checkpoint's folder, fetched by Hugging Face's own client."""
    from huggingface_hub import hf_hub_download

    names = ["config", "generation_config", "tokenizer", "tokenizer_config", "special_tokens_map"]
    for name in names:
        hf_hub_download(REAL_MODEL, f"{name}.json")
    return Path(hf_hub_download(REAL_MODEL, "model.safetensors")).parent


@pytest.fixture(scope="session")
def small_model(tmp_path_factory):
    """Gives the folder of one of models.VARIANTS. A test that changes it must copy it first."""
    from models import save_model

    return functools.cache(lambda variant: save_model(tmp_path_factory.mktemp(variant), variant))


@pytest.fixture(scope="session")
def tiny(small_model):
    return small_model("llama")


@pytest.fixture(scope="session")
def versions(tiny, tmp_path_factory):
    """Two sets of weights for `tiny`, each with its folder, its tensors and a cold start's bits."""
    import weights

    def describe(folder):
        tensors, bits = weights.read_tensors(folder), weights.cold_start(folder)
        return SimpleNamespace(folder=str(folder), tensors=tensors, bits=bits)

    a = describe(tiny)
    b = weights.write_folder(tmp_path_factory.mktemp("b"), weights.perturbed(a.tensors, 1), tiny)
    b = describe(b)
    assert a.bits != b.bits
    return a, b


@pytest.fixture(scope="module", params=[1, 2], ids="tp{}".format)
def controlled_server(request, tiny):
    import weights

    with Server(tiny, *weights.FLAGS, f"-tp={request.param}") as server:
        yield server


@pytest.fixture
def controlled(controlled_server, versions):
    """A client of a server on `tiny`, on 1 and on 2 ranks. Whatever state a test leaves it in, a
    wake and a reload must bring back the bits of a cold start."""
    import weights
    from wire import Client

    with Client(controlled_server) as client:
        yield client
        client.command("Abort")
        client.command("Wake")
        client.command("Reload")
        assert weights.probe(client) == versions[0].bits
        client.command("ResetPrefixCache")
