"""What every tokenizer offers."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Encoded = tuple[NDArray[np.uint32], NDArray[np.int64]]
"""The ids of several texts end to end, and the offsets between the texts: one more than there are texts."""
BulkEncoder = Callable[[list[str]], Encoded]


class Tokenizer(Protocol):
    vocab_size: int
    """The highest id plus one, added tokens included."""
    bos_id: int | None
    eos_id: int | None
    pad_id: int | None
    ids_per_symbol: int
    """Generation stops only at a multiple of this many ids: 9 for bits, else 1."""

    @property
    def fingerprint(self) -> str:
        """Equal for tokenizers that give the same ids, wherever they were loaded from or saved to."""

    def encode(self, text: str) -> list[int]:
        """The ids of the text alone. No marks are added, and special-token strings stay text."""

    def bulk_encoder(self, *, parse_special: bool = False) -> BulkEncoder:
        """A thread-safe `encode` for many texts. `parse_special` gives special-token strings their ids."""

    def decode(self, ids: Sequence[int], *, special: bool = False) -> str:
        """Never fails: unknown ids are dropped and broken UTF-8 is replaced. `special` shows the marks."""

    def byte_lengths(self) -> NDArray[np.float64]:
        """The UTF-8 bytes of text that each id stands for; 0 for a special id."""

    def save(self, folder: Path, *, add_bos: bool = False) -> None:
        """Write files that transformers 4.57 and 5 load. With `add_bos` they put BOS before a prompt."""
