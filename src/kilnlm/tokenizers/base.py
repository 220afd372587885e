"""The protocol that every tokenizer implements."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

Encoded = tuple[NDArray[np.uint32], NDArray[np.int64]]
"""The token ids of several texts end to end, and offsets: text i has ids[offsets[i] : offsets[i + 1]]."""
BulkEncoder = Callable[[list[str]], Encoded]


class Tokenizer(Protocol):
    vocab_size: int
    """The highest id plus one, added tokens included."""
    bos_id: int | None
    eos_id: int | None
    pad_id: int | None
    ids_per_symbol: int
    """Packing cuts, and generation stops, only at a multiple of this many tokens: 9 for bits, else 1."""
    adds_bos: bool
    adds_eos: bool
    """Whether transformers, given this tokenizer's files, puts BOS before a text, and EOS after it."""
    chat_templates: Mapping[str, str]
    """Jinja templates by name. The usual one is `default`."""
    settings: Mapping[str, Any]
    """The other entries of its tokenizer_config.json that `save` keeps, such as further special tokens."""

    @property
    def fingerprint(self) -> str:
        """Equal for tokenizers that give the same ids, wherever they were loaded from or saved to."""

    def encode(self, text: str, *, parse_special: bool = False) -> list[int]:
        """The ids of the text alone, with no BOS or EOS. Special-token strings stay text unless `parse_special`."""

    def bulk_encoder(self, *, parse_special: bool = False) -> BulkEncoder:
        """A thread-safe `encode` for many texts. `parse_special` gives special-token strings their ids."""

    def decode(self, ids: Sequence[int], *, special: bool = False) -> str:
        """Never fails: it drops unknown ids and replaces broken UTF-8. `special` keeps special tokens."""

    def byte_lengths(self) -> NDArray[np.float64]:
        """The UTF-8 bytes of text that each id stands for, for bits per byte; 0 for a special token."""

    def save(self, folder: Path, *, add_bos: bool = False, add_eos: bool = False) -> None:
        """Write files that transformers 4.57 and 5 load, and with which it adds BOS and EOS as asked here."""
