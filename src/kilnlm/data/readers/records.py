"""What a reader yields."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

PIECE_CHARS = 1 << 20


@dataclass(frozen=True, slots=True)
class LongText:
    """A document of over PIECE_CHARS characters, cut anywhere into pieces of at most that many.

    The pieces can be read once, and only before the next record is asked for; what is left unread is
    passed over.
    """

    pieces: Iterator[str]


@dataclass(frozen=True, slots=True)
class TokenRow:
    """A document that is tokenised already, and takes no marks."""

    ids: NDArray[np.int64]
    counted: NDArray[np.bool_] | None
    """Whether each id counts as a target, where the data has labels."""


@dataclass(frozen=True, slots=True)
class Skipped:
    """A record that was passed over."""

    reason: str
    """A few fixed words, to count by."""
    where: str
    """The file, and the line or row."""
    bad: bool
    """Unreadable, as opposed to filtered out (empty, too short)."""


Record = str | LongText | TokenRow | Skipped
