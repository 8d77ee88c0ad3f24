"""Files that llama.cpp's own programs quantize and split, against the gguf package's decoding."""

import shutil
import subprocess

import gguf
import pytest
import weights
from gguf_files import LARGE_BLOCKS, SMALL_BLOCKS, read_model, write_model
from models import VOCAB, Oracle, random_ids, save_model
from quantized import assert_decodes_to
from server import BUILD, PATIENCE, Server, refusal
from test_oracle import check_against
from wire import Client

FLAGS = (*weights.FLAGS, "--dtype=float32", "--threads=1")
SIZES = {"hidden_size": 256, "num_attention_heads": 8, "num_hidden_layers": 2}


@pytest.fixture(scope="module")
def llama_cpp():
    """Runs one of its programs: from PATH, or else from conda-forge's package."""
    folder = None
    if not shutil.which("llama-quantize"):
        if not shutil.which("micromamba"):
            pytest.skip("there is no llama-quantize, and no micromamba to install it with")
        folder = BUILD / "conda-llama.cpp/bin"
        if not (folder / "llama-quantize").exists():
            create = ["micromamba", "create", "-qy", "-p", folder.parent, "-c", "conda-forge"]
            subprocess.run([*create, "llama.cpp=*=cpu*"], check=True, timeout=10 * PATIENCE)

    def run(program, *words):
        command = [shutil.which(program, path=folder) or program, *words]
        done = subprocess.run(command, capture_output=True, timeout=PATIENCE)
        assert done.returncode == 0, done.stderr.decode(errors="replace")

    return run


@pytest.fixture(scope="module")
def quantize(llama_cpp, tmp_path_factory):
    """Gives a file of some recipe, and the folder that it stems from. 256 does not divide the
    inputs of `down_proj`, so the quantizer falls back to other types there."""
    root = tmp_path_factory.mktemp("recipes")
    source = save_model(root / "source", "llama", intermediate_size=288, **SIZES)

    def no_tokenizer(writer):
        writer.add_vocab_size(VOCAB)
        writer.add_tokenizer_model("none")

    whole = write_model(root / "m-F16.gguf", source, "F16", edit=no_tokenizer)

    def make(recipe):
        path = root / f"m-{recipe}.gguf"
        if not path.exists():
            llama_cpp("llama-quantize", whole, path, recipe, "1")
        return path, source

    return make


RECIPES = [*SMALL_BLOCKS, "Q2_K", "Q3_K_M", "Q4_K_M", "Q5_K_M", "Q6_K"]


@pytest.mark.parametrize("recipe", RECIPES)
def test_decoded_weights_are_the_gguf_package_s(quantize, recipe, tmp_path):
    path, source = quantize(recipe)
    types = {tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}
    assert recipe.removesuffix("_M") in types & {*SMALL_BLOCKS, *LARGE_BLOCKS}
    assert_decodes_to(read_model(path, source), path, tmp_path / "out")


def test_a_split_q4_k_m_file_on_one_and_three_ranks(llama_cpp, quantize, tmp_path):
    path, source = quantize("Q4_K_M")
    oracle = Oracle(weights.write_folder(tmp_path / "decoded", read_model(path, source), source))
    with Server(path, *FLAGS) as server, Client(server) as client:
        check_against(oracle, client, random_ids(40), 3)
        cold = weights.probe(client)
    llama_cpp("llama-gguf-split", "--split-max-tensors", "8", path, tmp_path / "m")
    assert len(list(tmp_path.glob("m-*.gguf"))) == 3
    assert weights.cold_start(tmp_path, *FLAGS, "-tp=3") == cold


@pytest.mark.parametrize(("recipe", "kind"), [("IQ4_XS", "IQ4_XS"), ("IQ3_M", "IQ3_S")])
def test_another_recipe_is_refused_by_its_type(quantize, recipe, kind):
    assert f"its type {kind} is not supported" in refusal(quantize(recipe)[0])
