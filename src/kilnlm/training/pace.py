"""How a run's length turns into steps: which rows come next, and how far they take it."""

import bisect
import math
from typing import Protocol

from kilnlm.config.schema import TrainConfig
from kilnlm.data.sampling.batch import Sampler
from kilnlm.training.state import State, Stride

_SHORTEST_PIECE = 32
_MOST_HALVINGS = 3


class Pace(Protocol):
    def stride(self, state: State) -> Stride:
        """The next step."""


class FixedPace:
    """A known number of steps. A run in epochs ends on a short batch, so that no row is seen once too often."""

    def __init__(self, train: TrainConfig, sampler: Sampler) -> None:
        self._steps, self._batch = train.steps or 1, train.batch_size or 1
        self._rows = self._steps * self._batch
        if train.epochs and sampler.sequences_per_epoch:
            self._rows = math.ceil(train.epochs * sampler.sequences_per_epoch)

    def stride(self, state: State) -> Stride:
        size = max(1, min(self._batch, self._rows - state.step * self._batch))
        return Stride(range(state.position, state.position + size), (state.step + 1) / self._steps)


class StreamPace:
    """Epochs over a stream, whose tokens nobody has counted: progress is the share of the source consumed."""

    def __init__(self, train: TrainConfig, sampler: Sampler) -> None:
        self._epochs, self._batch, self._epochs_at = (
            train.epochs or 1,
            train.batch_size or 1,
            sampler.epochs_at,
        )

    def stride(self, state: State) -> Stride:
        ends = range(state.position + 1, state.position + self._batch + 1)
        if (reached := self._epochs_at(ends[-1])) < self._epochs:
            return Stride(range(state.position, ends[-1]), reached / self._epochs)
        return Stride(
            range(state.position, ends[bisect.bisect_left(ends, self._epochs, key=self._epochs_at)]), 1.0
        )


def context_at(train: TrainConfig, progress: float) -> int:
    """The length of the pieces that rows are cut into. It doubles at even intervals of the warm-up."""
    length, halvings = train.seq_len or 1, 0
    if progress >= (train.context_warmup or 0):
        return length
    while (
        halvings < _MOST_HALVINGS
        and length % 2 ** (halvings + 1) == 0
        and length >> halvings + 1 >= _SHORTEST_PIECE
    ):
        halvings += 1
    return length >> halvings - int(halvings * progress / (train.context_warmup or 1))
