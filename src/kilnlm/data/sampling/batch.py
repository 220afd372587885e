"""What the data layer hands to training and evaluation."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

IGNORE_INDEX = -100


@dataclass(frozen=True)
class Batch:
    """Rows of equal length. `targets[b, t]` is the id that follows `inputs[b, t]`: nothing shifts again."""

    inputs: NDArray[np.int64]
    """[rows, length]; 0 past a row's length."""
    targets: NDArray[np.int64]
    """[rows, length]; IGNORE_INDEX where nothing is counted."""
    lengths: NDArray[np.int64]
    """[rows]: the inputs that are not padding. 0 for a row that only fills up a batch."""
    documents: NDArray[np.int64] | None = None
    """[rows, length]: the number of each input's document within its row, from 0, under document masking."""

    def trimmed(self) -> "Batch":
        """Without the columns that are padding in every row."""
        kept = np.s_[:, : self.lengths.max(initial=1)]
        documents = None if self.documents is None else self.documents[kept]
        return Batch(self.inputs[kept], self.targets[kept], self.lengths, documents)

    def split_sequences(self, length: int) -> "Batch":
        """The same inputs and targets, with each row cut into rows of `length`."""
        if length == self.inputs.shape[1]:
            return self
        starts = np.arange(0, self.inputs.shape[1], length)
        return Batch(
            self.inputs.reshape(-1, length),
            self.targets.reshape(-1, length),
            (self.lengths[:, None] - starts).clip(0, length).ravel(),
            None if self.documents is None else self.documents.reshape(-1, length),
        )


class Sampler(Protocol):
    """The endless sequence of training rows: a pure function of the data, the seed and the position."""

    @property
    def sequences_per_epoch(self) -> int | None:
        """None for a stream, however much of it has been read."""

    def batch(self, positions: range) -> Batch:
        """The rows at these positions, which may be none. Thread-safe. A stream waits for them."""

    def epochs_at(self, position: int) -> float:
        """Passes over the data made by the rows before `position`: rising, and whole at an epoch's end."""

    def source_epochs_at(self, position: int) -> dict[str, float]:
        """The same for each source, by name."""


class ValidationSet(Protocol):
    """One validation source, in windows that count each of its targets once."""

    def __len__(self) -> int:
        """The number of rows."""

    def batch(self, rows: range) -> Batch:
        """These rows, which may be none."""

    def text_bytes(self) -> float | None:
        """The UTF-8 bytes of text that all the counted targets stand for; None with no tokenizer."""


def split_range(rows: range, size: int) -> Iterator[range]:
    """`rows` in pieces of at most `size`."""
    return (rows[start : start + size] for start in range(0, len(rows), size))
