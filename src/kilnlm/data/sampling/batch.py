"""What the data layer hands to training and evaluation."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from kilnlm.runtime.arithmetic import round_up

IGNORE_INDEX = -100
"""The target that is left out of the loss, as in torch's cross-entropy and in transformers."""
CANDIDATE_MULTIPLE = 16  # whole tiles of a matmul


class Candidates(NamedTuple):
    """The ids that a sampled softmax scores. Both are [batch, candidates]."""

    ids: NDArray[np.int64]
    """Ascending, with each of the sequence's targets among them."""
    corrections: NDArray[np.float32]
    """Added to the logits. -inf where `ids` is padded, on the right."""

    def trimmed(self) -> "Candidates":
        width = round_up(int(np.isfinite(self.corrections).sum(1).max(initial=1)), CANDIDATE_MULTIPLE)
        return Candidates(self.ids[:, :width], self.corrections[:, :width])

    def repeated(self, times: int) -> "Candidates":
        return Candidates(self.ids.repeat(times, 0), self.corrections.repeat(times, 0))


@dataclass(frozen=True)
class Batch:
    """Sequences of equal length, with labels already shifted: `targets[b, t]` follows `inputs[b, t]`."""

    inputs: NDArray[np.int64]
    """[batch, seq_len]: token ids, padded on the right with 0."""
    targets: NDArray[np.int64]
    """[batch, seq_len]: IGNORE_INDEX where the loss is masked."""
    lengths: NDArray[np.int64]
    """[batch]: the inputs that are not padding. 0 for a sequence that only fills up a batch."""
    documents: NDArray[np.int64] | None = None
    """[batch, seq_len], under document masking: the number of each token's document in its sequence."""
    candidates: Candidates | None = None
    """For training with a sampled softmax."""

    def trimmed(self) -> "Batch":
        """Without the positions that are padding in every sequence."""
        seq_len = self.lengths.max(initial=1)
        documents = None if self.documents is None else self.documents[:, :seq_len]
        candidates = self.candidates and self.candidates.trimmed()
        return Batch(self.inputs[:, :seq_len], self.targets[:, :seq_len], self.lengths, documents, candidates)

    def split_sequences(self, length: int) -> "Batch":
        """For sequence-length warm-up: the same tokens in sequences of `length`, a divisor of seq_len."""
        seq_len = self.inputs.shape[1]
        if length == seq_len:
            return self
        starts = np.arange(0, seq_len, length)
        lengths = (self.lengths[:, None] - starts).clip(0, length).ravel()
        documents = None if self.documents is None else self.documents.reshape(-1, length)
        candidates = self.candidates and self.candidates.repeated(len(starts))
        inputs, targets = self.inputs.reshape(-1, length), self.targets.reshape(-1, length)
        return Batch(inputs, targets, lengths, documents, candidates)


class Sampler(Protocol):
    """The endless series of training sequences: a pure function of the data, the seed and the position.

    A position counts the sequences consumed by all ranks. It is the whole state of data loading, so a resume
    is a seek.
    """

    @property
    def sequences_per_epoch(self) -> int | None:
        """None for a stream, however much of it has been read."""

    def batch(self, positions: range, /) -> Batch:
        """The sequences at these positions, which may be none. Thread-safe. A stream waits for them."""

    def epochs_at(self, position: int) -> float:
        """The epochs that the sequences before `position` make up: rising, and whole at an epoch's end."""

    def source_epochs_at(self, position: int) -> dict[str, float]:
        """The same for each source, by name."""


class ValidationSet(Protocol):
    """The validation data of one source, in sequences that score each target once."""

    has_conversations: bool

    def __len__(self) -> int:
        """The number of sequences."""

    def batch(self, indices: range, /) -> Batch:
        """These sequences, which may be none."""

    def text_bytes(self) -> float | None:
        """The UTF-8 bytes of text behind the scored targets, for bits per byte. None with no tokenizer."""


def split_range(indices: range, size: int) -> Iterator[range]:
    """Consecutive ranges of at most `size` indices."""
    return (indices[start : start + size] for start in range(0, len(indices), size))
