"""The tokenizers of GGUF files, against the tokenizers library on what each was written from."""

import json
import random

import pytest
import tokenizer_families as families
from gguf_files import write_tokenizer
from tokenizer_driver import TextDriver
from tokenizer_families import FAMILIES, expected_text, random_text, real_folder
from tokenizers import AddedToken, Tokenizer, models
from tokenizers import pre_tokenizers as pre

ENDING = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
GPT4O = families.TEKKEN.replace("]+|", f"]+{ENDING}|", 1).replace(
    r"]*|\p{N}|", rf"]*{ENDING}|\p{{N}}{{1,3}}|", 1
)
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
BYTE_LEVEL = {
    "llama-bpe": FAMILIES["llama3"],
    "qwen2": FAMILIES["qwen"],
    "tekken": FAMILIES["tekken"],
    "deepseek-v3": FAMILIES["deepseek"],
    "gpt-4o": lambda: families.byte_level(GPT4O, ignore_merges=True),
    "gpt-2": lambda: families.byte_level(cut=pre.ByteLevel(add_prefix_space=False)),
    "default": lambda: families.byte_level(r"[\p{P}\$\+<=>\^~\|]+", GPT2, r"\p{N}+", "[0-9]{3}"),
    "smollm": lambda: Tokenizer.from_file(str(real_folder("smollm2") / "tokenizer.json")),
}


@pytest.fixture(scope="module")
def driver(build_dir):
    with TextDriver(build_dir) as running:
        yield running


def check(driver, oracle, path):
    assert driver.load(path)["size"] == oracle.get_vocab_size()
    rng = random.Random(0)
    for text in ["", " ", "zebra zebra", "a\n\n1", *(random_text(rng) for _ in range(200))]:
        special, skip = rng.random() < 0.5, rng.random() < 0.5
        ids = oracle.encode(text, add_special_tokens=special).ids
        assert driver.encode(text, special) == ids, text
        assert driver.decode(ids, skip) == expected_text(oracle, ids, skip)


@pytest.mark.parametrize("name", BYTE_LEVEL)
def test_byte_level(driver, tmp_path, name):
    oracle = BYTE_LEVEL[name]()
    bos = oracle.token_to_id("<s>")
    check(driver, oracle, write_tokenizer(tmp_path / "t.gguf", oracle, name, bos_token_id=bos))


def as_scored(tokenizer):
    """Scores rank tokens and not merges, so every cut of a token merges, as in the tokenizer.json
    of a real SentencePiece model. GGUF has no normalized tokens."""
    model = json.loads(tokenizer.to_str())["model"]
    vocab = model["vocab"]
    tokens = dict.fromkeys("".join(merge) for merge in model["merges"])
    cuts = [(token[:at], token[at:]) for token in tokens for at in range(1, len(token))]
    merges = [cut for cut in cuts if cut[0] in vocab and cut[1] in vocab]
    tokenizer.model = models.BPE(
        vocab, merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True
    )
    tokenizer.add_tokens([AddedToken("<tool>", normalized=False)])
    return Tokenizer.from_str(tokenizer.to_str())


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("llama2", {}),
        ("never", {"add_space_prefix": False}),
        ("mistral", {"metaspace.prepend_scheme": "first"}),
    ],
)
def test_sentencepiece(driver, tmp_path, family, keys):
    oracle = as_scored(FAMILIES[family]())
    check(driver, oracle, write_tokenizer(tmp_path / "t.gguf", oracle, **keys))


def test_phi3_s_added_tokens_take_the_space_after_them(driver, tmp_path):
    oracle = as_scored(FAMILIES["llama2"]())
    oracle.add_special_tokens(["<|endoftext|>", AddedToken("<|user|>", rstrip=True, special=True)])
    driver.load(write_tokenizer(tmp_path / "t.gguf", oracle, None, "phi3"))
    text = "<|user|>\n zebra<|endoftext|>\n a<s> b"
    assert driver.encode(text, False) == oracle.encode(text, add_special_tokens=False).ids


def test_scores_decide_and_then_the_place(driver, tmp_path):
    tokens = ["<unk>", "<s>", "</s>", "a", "b", "c", "bc", "ab"]
    oracle = Tokenizer(models.BPE(families.numbered(tokens), []))

    def pieces(bc, ab, **keys):
        scores = [0.0] * 6 + [bc, ab]
        path = tmp_path / "t.gguf"
        driver.load(write_tokenizer(path, oracle, scores=scores, add_space_prefix=False, **keys))
        return [tokens[id] for id in driver.encode("abc", special=True)]

    assert pieces(-1.0, -2.0) == ["<s>", "a", "bc"]
    assert pieces(-2.0, -1.0, add_bos_token=False) == ["ab", "c"]
    assert pieces(-1.0, -1.0, add_eos_token=True) == ["<s>", "ab", "c", "</s>"]
    assert pieces(0.0, 0.0) == ["<s>", "a", "bc"]  # with no scores at all, the ids decide


@pytest.mark.parametrize(
    ("keys", "code", "cause"),
    [
        ({"pre": "poro-chat"}, "UNIMPLEMENTED", '"poro-chat" is not supported; --tokenizer'),
        ({"pre": "qwen"}, "UNIMPLEMENTED", '"qwen" is not supported'),
        ({"pre": None}, "INVALID_ARGUMENT", "tokenizer.ggml.pre is missing"),
        ({"model": "bert"}, "UNIMPLEMENTED", '"bert" is not supported'),
        ({"model": "none"}, "NOT_FOUND", "no tokenizer"),
        ({"remove_extra_whitespaces": True}, "UNIMPLEMENTED", "remove_extra_whitespaces"),
        ({"tokens": ["a", "b", "a"]}, "INVALID_ARGUMENT", "[2]: it is the same as token 0"),
        ({"tokens": [b"a", b"b", b"\xff"]}, "INVALID_ARGUMENT", "[2]: it is not text in UTF-8"),
        ({"tokens": "a"}, "INVALID_ARGUMENT", "tokens: expected a list"),
        ({"token_type": [1, 1]}, "INVALID_ARGUMENT", "2 items for 3 tokens"),
        ({"merges": ["b a"]}, "INVALID_ARGUMENT", "merges[0]: 'ba' is not in the vocabulary"),
        ({"merges": None}, "INVALID_ARGUMENT", "merges is missing, but token 2 needs one"),
        ({"eos_token_id": 3}, "INVALID_ARGUMENT", "eos_token_id is 3"),
        ({"add_bos_token": True}, "INVALID_ARGUMENT", "bos_token_id names no token"),
    ],
    ids=lambda value: "" if isinstance(value, dict) else value,
)
def test_refusals(driver, tmp_path, keys, code, cause):
    tokenizer = Tokenizer(models.BPE({"a": 0, "b": 1, "ab": 2}, [("a", "b")]))
    path = write_tokenizer(tmp_path / "t.gguf", tokenizer, "gpt-2", **keys)
    reply = driver.ask(load=str(path))
    assert reply["code"] == code and cause in reply["error"] and str(path) in reply["error"]
