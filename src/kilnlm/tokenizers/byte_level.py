"""Our own tokenizers: plain bytes, and a BPE over bytes trained on the user's text."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tokenizers

from kilnlm.tokenizers.base import BulkEncoder, Encoded
from kilnlm.tokenizers.json_tokenizer import JsonTokenizer

END_OF_TEXT = "<|endoftext|>"
SMALLEST_VOCABULARY = 257


def _backend(vocab: dict[str, int]) -> tokenizers.Tokenizer:
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, []))
    # GPT-2's rules and no normaliser: what llama.cpp knows as the `gpt-2` pre-tokeniser.
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return backend


class ByteTokenizer(JsonTokenizer):
    """An id for each byte of UTF-8, between the special tokens `before` and `after`."""

    def __init__(self, before: Sequence[str], after: Sequence[str], **marks: Any) -> None:
        # The byte-level alphabet keeps the printable bytes, and numbers the others from 256 in order.
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        stand_ins = (letter for letter in alphabet if ord(letter) > 255)
        letters = [chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(256)]
        backend = _backend({token: index for index, token in enumerate([*before, *letters, *after])})
        backend.add_special_tokens([*before, *after])
        super().__init__(backend, **marks)
        self._first_byte = np.uint32(len(before))

    def bulk_encoder(self, *, parse_special: bool = False) -> BulkEncoder:
        def encode(texts: list[str]) -> Encoded:
            ids, offsets = utf8_bytes(texts)
            return ids + self._first_byte, offsets

        return super().bulk_encoder(parse_special=True) if parse_special else encode


def plain_bytes() -> ByteTokenizer:
    return ByteTokenizer([], [END_OF_TEXT], eos_id=256, bos_id=256)


def byt5() -> ByteTokenizer:
    spare = [f"<extra_id_{number}>" for number in range(125)]
    return ByteTokenizer(["<pad>", "</s>", "<unk>"], spare, eos_id=1, bos_id=None, pad_id=0)


def utf8_bytes(texts: list[str]) -> Encoded:
    encoded = [text.encode() for text in texts]
    return np.frombuffer(b"".join(encoded), np.uint8).astype(np.uint32), np.cumsum([0, *map(len, encoded)])


def train_bpe(texts: Sequence[str], vocab_size: int) -> JsonTokenizer:
    """A BPE of `vocab_size` ids in all, or fewer where no pair is left that occurs twice."""
    backend = _backend({})
    trainer = tokenizers.trainers.BpeTrainer(
        # The trainer reserves memory for the size it is given.
        vocab_size=min(vocab_size, SMALLEST_VOCABULARY + 2 * sum(map(len, texts))),
        min_frequency=2,
        special_tokens=[END_OF_TEXT],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(texts, trainer)
    return JsonTokenizer(backend, eos_id=0, bos_id=0)  # the trainer numbers special tokens first
