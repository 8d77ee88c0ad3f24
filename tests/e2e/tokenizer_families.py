"""Tokenizers in the shape of each model family, made by the tokenizers library, and hard texts."""

import functools
import json
import random
import re
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, processors, trainers
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

REAL = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "gpt2": "openai-community/gpt2"}

# The patterns are those in each family's published tokenizer.json.
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|" + SPACES
)
QWEN = LLAMA3.replace("{1,3}", "")
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + SPACES
)
DEEPSEEK = [
    r"\p{N}{1,3}",
    "[一-龥\u3040-ゟ゠-ヿ]+",
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*|" + SPACES,
]

WORDS = "the quick Brown FOX jumps overLazy dogs aaaaaaa abababab x y_z and then there"
FRAGMENTS = [
    *WORDS.split(),
    *["'s", "'S", "'t", "'re", "'LL", "'ve", "'ſ", "’s", "don't", "'", '"', "...", "!?", "//", "-"],
    *[" "] * 14,
    *["  ", "     ", "\n", "\n\n", "\r\n", "\t", "\x0b", "\x1c", "\x85", "\xa0", "\u3000"],
    *["\0", "\x7f", "\xad", "\u180e", "\u200b", "\u2028", "\ufeff", "\ufffd", "▁", "▁▁", "Ġ"],
    *["1", "23", "4567", "3.14", "٣٤", "²", "Ⅻ", "½", "\U00011de0", "\U00010d40"],
    *["é", "e\u0301", "\u0323\u0307", "\u0307\u0323", "\u0344", "\u212b", "ﬁ", "ß", "İ", "ǅ"],
    *["日本語", "中文", "カタカナ", "か\u3099", "한국어", "\u1100\u1161", "\u11a8", "가\u11a7"],
    *["привет", "مرحبا", "नमस्ते", "क़", "ไทย", "😀", "👩‍👩‍👧", "🇫🇷", "❤️", "\U0010ffff"],
    *["\u1c89", "\U0001e030", "\U0002ebf0", "\U0001fae9", "\u0897", "\u1df6", "\u088f"],
]
ADDED = ["<s>", "</s>", "<unk>", "<|endoftext|>", "<|im_end|>", "<tool>", "<s", "<0x41>"]


def random_text(rng, extra=ADDED, longest=24):
    def fragment():
        kind = rng.random()
        if kind < 0.1 and extra:
            return rng.choice(extra)
        if kind < 0.15:
            return chr(rng.choice([rng.randrange(0x3400), rng.randrange(0xE000, 0x20000)]))
        return rng.choice(FRAGMENTS) * rng.choice([1, 1, 1, 1, 1, 1, 2, 9])

    return "".join(fragment() for _ in range(rng.randrange(longest)))


@functools.cache
def trained(byte_level):
    """A vocabulary and merges learnt with no cuts, so that a wrong cut changes the ids."""
    rng = random.Random(1)
    tokenizer = Tokenizer(models.BPE())
    if byte_level:
        tokenizer.pre_tokenizer = pre.ByteLevel(add_prefix_space=False, use_regex=False)
        options = {"initial_alphabet": pre.ByteLevel.alphabet()}
    else:
        tokenizer.normalizer = norm.Sequence([norm.Replace(" ", "▁"), norm.Replace("\0", "")])
        options = {"limit_alphabet": 90}
    trainer = trainers.BpeTrainer(vocab_size=2000, show_progress=False, **options)
    tokenizer.train_from_iterator([random_text(rng, []) for _ in range(1500)], trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return list(model["vocab"]), [tuple(merge) for merge in model["merges"]]


def numbered(tokens):
    return {token: i for i, token in enumerate(dict.fromkeys(tokens))}


def byte_level(*patterns, normalizer=None, bos=False, cut=None, **options):
    tokens, merges = trained(True)
    # No merge makes these two, so only ignore_merges finds them.
    tokenizer = Tokenizer(models.BPE(numbered([*tokens, "Ġzebra", "zebra"]), merges, **options))
    splits = [pre.Split(Regex(pattern), "isolated") for pattern in patterns]
    last = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = cut or pre.Sequence([*splits, last])
    tokenizer.normalizer = normalizer
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", "<|endoftext|>"])
    tokenizer.add_tokens([AddedToken("<tool>", normalized=False), "é 日本"])
    steps = [processors.ByteLevel()]
    if bos:
        specials = [("<s>", tokenizer.token_to_id("<s>"))]
        steps.append(processors.TemplateProcessing(single="<s> $A", special_tokens=specials))
    tokenizer.post_processor = processors.Sequence(steps)
    return tokenizer


def sentencepiece(scheme=None, split=False, fallback=range(256), fuse_unk=True, decoder=None):
    """Without a scheme, a normalizer marks the spaces, as in Llama 2 and TinyLlama."""
    tokens, merges = trained(False)
    specials = ["<unk>", "<s>", "</s>"]
    vocab = numbered([*specials, *(f"<0x{byte:02X}>" for byte in fallback), *tokens])
    model = models.BPE(
        vocab, merges, unk_token="<unk>", fuse_unk=fuse_unk, byte_fallback=bool(fallback)
    )
    tokenizer = Tokenizer(model)
    if scheme:
        tokenizer.pre_tokenizer = pre.Metaspace(prepend_scheme=scheme, split=split)
    else:
        tokenizer.normalizer = norm.Sequence([norm.Prepend("▁"), norm.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    strip = [] if scheme == "never" else [decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoder or decoders.Sequence(steps + strip)
    tokenizer.add_special_tokens(specials)
    tokenizer.add_tokens(["<tool>"])
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>" if split else "<s> $A", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    return tokenizer


FAMILIES = {
    "llama3": lambda: byte_level(LLAMA3, bos=True, ignore_merges=True),
    "qwen": lambda: byte_level(QWEN, normalizer=norm.NFC()),
    "tekken": lambda: byte_level(TEKKEN, bos=True, ignore_merges=True),
    "deepseek": lambda: byte_level(*DEEPSEEK, normalizer=norm.Sequence([])),
    "prefix-space": lambda: byte_level(
        cut=pre.Sequence([pre.Digits(False), pre.ByteLevel(add_prefix_space=True)]),
        normalizer=norm.Sequence([norm.NFKC(), norm.Strip(), norm.Replace(Regex(" {2,}"), " ")]),
    ),
    "llama2": sentencepiece,
    "mistral": lambda: sentencepiece("first"),
    "always": lambda: sentencepiece("always"),
    "never": lambda: sentencepiece("never"),
    "first-split": lambda: sentencepiece("first", True, fallback=range(0xE8)),
    "always-split": lambda: sentencepiece("always", True, [], decoder=decoders.Metaspace()),
    "never-split": lambda: sentencepiece(
        "never", True, [], fuse_unk=False, decoder=decoders.Metaspace(prepend_scheme="never")
    ),
}


@functools.cache
def real_folder(name):
    from huggingface_hub import hf_hub_download

    files = ["config.json", "tokenizer_config.json"]
    for file in files + ["special_tokens_map.json"] * (name == "smollm2"):
        hf_hub_download(REAL[name], file)
    return Path(hf_hub_download(REAL[name], "tokenizer.json")).parent


def install(driver, tokenizer, folder):
    """Loads one file into the driver and into the library, and returns the library's."""
    if isinstance(tokenizer, str) and tokenizer in REAL:
        folder = real_folder(tokenizer)
    else:
        tokenizer = FAMILIES[tokenizer]() if isinstance(tokenizer, str) else tokenizer
        tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    oracle = Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert driver.load(folder)["size"] == max(oracle.get_vocab().values()) + 1
    return oracle


def expected_text(oracle, ids, skip):
    """The library's text, but for one thing: where a run of fallback bytes is not all UTF-8, the
    library blanks the whole run, and Rouse keeps the characters in it."""
    if not oracle.model.byte_fallback:
        return oracle.decode(ids, skip_special_tokens=skip)
    hidden = {i for i, t in oracle.get_added_tokens_decoder().items() if t.special and skip}
    tokens, run = [], bytearray()
    for token in [*(oracle.id_to_token(i) for i in ids if i not in hidden), ""]:
        if token and re.fullmatch("<0x[0-9A-F]{2}>", token):
            run.append(int(token[3:5], 16))
        elif token is not None:
            text = run.decode(errors="surrogateescape")
            tokens += [re.sub("[\udc80-\udcff]", "\ufffd", text), token]
            run.clear()
    return oracle.decoder.decode(tokens)
