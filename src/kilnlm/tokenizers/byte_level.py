"""The byte-level tokenizers that kilnlm builds: plain bytes, ByT5's, and a BPE trained on the data."""

from collections.abc import Sequence

import numpy as np
import tokenizers

from kilnlm.tokenizers.base import BulkEncoder, Encoded
from kilnlm.tokenizers.json_tokenizer import JsonTokenizer

END_OF_TEXT = "<|endoftext|>"
MIN_BPE_VOCAB_SIZE = 257  # the 256 bytes, and EOS
BYTE_VOCAB_LIMIT = 512
"""A smaller vocabulary holds little but single bytes: `bytes` has 257 tokens, and `byt5` 384."""

_BYT5_SENTINEL_TOKENS = 125
_MIN_PAIR_FREQUENCY = 2


def _make_backend(vocab: dict[str, int]) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, []))
    # GPT-2's rules and no normaliser: what llama.cpp knows as the `gpt-2` pre-tokenizer.
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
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


def train_bpe(texts: Sequence[str], vocab_size: int) -> JsonTokenizer:
    """A byte-level BPE with `vocab_size` tokens in all, or fewer where no pair is left that occurs twice."""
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
    backend = _make_backend({})
    backend.train_from_iterator(texts, trainer)
    return JsonTokenizer(backend, eos_id=0, bos_id=0)  # the trainer numbers special tokens first
