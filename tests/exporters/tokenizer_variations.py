"""Tokenizers that GGUF export accepts, with the options of a tokenizer.json that GGUF has no place for."""

import json
import random
from functools import cache

import tokenizers
from data.kit import llama_style, prose
from tokenizers import AddedToken, Regex, normalizers, pre_tokenizers

from kilnlm.tokenizers.byte_level import MARK_AWARE_PATTERN

LLAMA3_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
MARKED_TEXT = "किताबें पढ़ना अच्छा है। தமிழ் மொழி ภาษาไทยที่ดี cafe\u0301"
_PATTERNS = {
    "llama3": LLAMA3_PATTERN,
    "qwen2": LLAMA3_PATTERN.replace("{1,3}", ""),
    "qwen35": MARK_AWARE_PATTERN,
}
BYTE_LEVEL = ("gpt2", "smollm", *_PATTERNS)


@cache
def _trained(family, has_all_bytes):
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token=None if has_all_bytes else "<unk>"))
    steps = [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=family not in _PATTERNS)]
    if family == "smollm":
        steps.insert(0, pre_tokenizers.Digits(individual_digits=True))
    elif family in _PATTERNS:
        steps.insert(0, pre_tokenizers.Split(Regex(_PATTERNS[family]), "isolated"))
    backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=450,
        special_tokens=["<unk>", "<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet() if has_all_bytes else [],
        show_progress=False,
    )
    backend.train_from_iterator([prose(1000), f"{MARKED_TEXT} 12345 it's\n\n   x" * 30], trainer)
    return backend.to_str()


def make_tokenizer(
    family, *, added=(), unmerged=None, ignore_merges=False, has_all_bytes=True, **replaced_parts
):
    """`family` is one of BYTE_LEVEL, or `llama2`. `unmerged` is a token that no merge gives."""
    spec = json.loads(llama_style() if family == "llama2" else _trained(family, has_all_bytes))
    spec["model"]["ignore_merges"] = ignore_merges
    if unmerged:
        spec["model"]["vocab"].setdefault(unmerged, len(spec["model"]["vocab"]))
    backend = tokenizers.Tokenizer.from_str(json.dumps(spec | {"post_processor": None}))
    for part, value in replaced_parts.items():
        setattr(backend, part, value)
    backend.add_tokens(list(added))
    return backend


def random_tokenizer(seed):
    rng = random.Random(seed)

    def rarely():
        return rng.random() < 0.15

    family = rng.choice([*BYTE_LEVEL, "llama2", "llama2", "llama2"])
    parts = {}
    if family != "llama2" and rarely():
        parts["normalizer"] = normalizers.NFC()
    elif family == "llama2" and rng.random() < 0.5:
        parts["normalizer"] = rng.choice([None, normalizers.Replace(" ", "▁"), normalizers.Replace("q", "k")])
        scheme = rng.choice(["always", "first", "never"])
        metaspace = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=rng.random() < 0.5)
        parts["pre_tokenizer"] = rng.choice([None, metaspace, metaspace])
    options = ("lstrip", "rstrip", "single_word", "normalized", "special")
    added = [
        AddedToken(content, **{option: rarely() for option in options})
        for content in rng.sample(
            ["<mask>", "<|end|>", "cat", "attic", "   ", "naïve", "é中"], rng.randrange(3)
        )
    ]
    unmerged = rng.choice([None, None, "a1", "teat", "<PAD>"])
    return make_tokenizer(
        family, added=added, unmerged=unmerged, ignore_merges=rarely(), has_all_bytes=not rarely(), **parts
    )


def random_text(seed, pieces):
    words = [
        *prose(20).split(),
        *MARKED_TEXT.split(),
        "12345",
        "It'LL",
        "🙂",
        "q",
        "a1",
        "teat",
        "<PAD>",
        "<s>",
    ]
    words += ["</s>", "<mask>", "<|end|>", "cat", "cattic", "naïve", "é中", "\n", "\t", "\r\n", *[" "] * 25]
    return "".join(random.Random(seed).choices(words, k=pieces))
