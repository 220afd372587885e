"""The byte-level tokenizers that kilnlm builds: plain bytes, ByT5's, and a BPE trained on the data."""

import sys
import unicodedata
from collections.abc import Iterator, Sequence

import numpy as np
import tokenizers

from kilnlm.tokenizers.base import BulkEncoder, Encoded
from kilnlm.tokenizers.json_tokenizer import JsonTokenizer

END_OF_TEXT = "<|endoftext|>"
MIN_BPE_VOCAB_SIZE = 257  # the 256 bytes, and EOS
BYTE_VOCAB_LIMIT = 512
"""A smaller vocabulary holds little but single bytes: `bytes` has 257 tokens, and `byt5` 384."""

MARK_AWARE_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
"""Qwen3.5's pre-tokenizer. GPT-2's ends a word at each combining mark, such as a vowel sign of Hindi."""

_BYT5_SENTINEL_TOKENS = 125
_MIN_PAIR_FREQUENCY = 2
# Marks are a quarter or more of Hindi, Tamil and Thai. Fewer than this would earn next to no merges.
_MIN_MARK_FRACTION = 0.001
# BPE training takes quadratic time in the length of a word. Cuts this far apart cost DNA 0.3% more tokens.
_LONG_RUN_CHARS = 256


def _make_backend(vocab: dict[str, int], *, mark_aware: bool = False) -> tokenizers.Tokenizer:
    """No normaliser, and rules that llama.cpp has built in: its `gpt-2` or `qwen35` pre-tokenizer."""
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, []))
    pre_tokenizers = tokenizers.pre_tokenizers
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not mark_aware)
    if mark_aware:
        words = pre_tokenizers.Split(tokenizers.Regex(MARK_AWARE_PATTERN), "isolated")
        backend.pre_tokenizer = pre_tokenizers.Sequence([words, byte_level])
    else:
        backend.pre_tokenizer = byte_level
    backend.decoder = tokenizers.decoders.ByteLevel()
    return backend


def _byte_tokens() -> list[str]:
    """The character that spells each byte in a byte-level vocabulary: GPT-2's `bytes_to_unicode`.

    A printable byte spells itself. The others take the characters from 256 on, in order.
    """
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    stand_ins = (character for character in alphabet if ord(character) > 255)
    return [chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(256)]


class ByteTokenizer(JsonTokenizer):
    """One token for each byte of UTF-8, numbered between two lists of special tokens."""

    def __init__(
        self,
        special_before: Sequence[str],
        special_after: Sequence[str],
        *,
        eos_id: int,
        bos_id: int | None,
        pad_id: int | None = None,
    ) -> None:
        tokens = [*special_before, *_byte_tokens(), *special_after]
        backend = _make_backend({token: token_id for token_id, token in enumerate(tokens)})
        backend.add_special_tokens([*special_before, *special_after])
        super().__init__(backend, eos_id=eos_id, bos_id=bos_id, pad_id=pad_id)
        self._first_byte_id = np.uint32(len(special_before))

    def bulk_encoder(self, *, parse_special: bool = False) -> BulkEncoder:
        if parse_special:
            return super().bulk_encoder(parse_special=True)

        def encode_all(texts: list[str]) -> Encoded:
            byte_values, offsets = encode_utf8(texts)
            return byte_values + self._first_byte_id, offsets

        return encode_all


def plain_bytes() -> ByteTokenizer:
    return ByteTokenizer([], [END_OF_TEXT], eos_id=256, bos_id=256)


def byt5() -> ByteTokenizer:
    sentinels = [f"<extra_id_{number}>" for number in range(_BYT5_SENTINEL_TOKENS)]
    return ByteTokenizer(["<pad>", "</s>", "<unk>"], sentinels, eos_id=1, bos_id=None, pad_id=0)


def encode_utf8(texts: list[str]) -> Encoded:
    encoded = [text.encode() for text in texts]
    byte_values = np.frombuffer(b"".join(encoded), np.uint8).astype(np.uint32)
    return byte_values, np.cumsum([0, *map(len, encoded)])


def has_combining_marks(texts: Sequence[str]) -> bool:
    """Enough of them to need `MARK_AWARE_PATTERN`."""
    counts = np.zeros(sys.maxunicode + 1, np.int64)
    for text in texts:
        if not text.isascii():
            np.add.at(counts, np.frombuffer(text.encode("utf-32-le"), "<u4"), 1)
    marks = [code for code in np.flatnonzero(counts) if unicodedata.category(chr(code)).startswith("M")]
    return bool(counts[marks].sum() > _MIN_MARK_FRACTION * sum(map(len, texts)))


def cut_long_runs(text: str) -> Iterator[str]:
    """The text in parts, cut inside each long run without white space, or of nothing else."""
    start = 0
    for stop in range(_LONG_RUN_CHARS, len(text), _LONG_RUN_CHARS):
        block = text[stop - _LONG_RUN_CHARS : stop]
        if block.isspace() or block.split(maxsplit=1) == [block]:
            yield text[start:stop]
            start = stop
    yield text[start:]


def train_bpe(texts: Sequence[str], vocab_size: int, *, mark_aware: bool | None = None) -> JsonTokenizer:
    """A byte-level BPE with `vocab_size` tokens in all, or fewer where no pair is left that occurs twice.

    By default the text decides whether it takes `MARK_AWARE_PATTERN` or GPT-2's pre-tokenizer.
    """
    if mark_aware is None:
        mark_aware = has_combining_marks(texts)
    # The trainer reserves memory for the size it is given, so that is capped by what the text can yield: a
    # character has at most 4 bytes, and a merge needs a pair that occurs twice.
    max_merges = 2 * sum(map(len, texts))
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=min(vocab_size, MIN_BPE_VOCAB_SIZE + max_merges),
        min_frequency=_MIN_PAIR_FREQUENCY,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend = _make_backend({}, mark_aware=mark_aware)
    backend.train_from_iterator(texts, trainer)
    return as_trained_bpe(backend)


def as_trained_bpe(backend: tokenizers.Tokenizer) -> JsonTokenizer:
    return JsonTokenizer(backend, eos_id=0, bos_id=0)  # the trainer numbers special tokens first
