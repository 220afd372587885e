"""How a run's length turns into steps: which rows come next, and how far they take it."""

import bisect
import math
from collections.abc import Callable

from kilnlm.config.tree import TrainConfig
from kilnlm.data.batch import Sampler
from kilnlm.training.state import State, Stride

Pace = Callable[[State], Stride]


def fixed_pace(train: TrainConfig, sampler: Sampler) -> Pace:
    """A known number of steps. A run in epochs ends on a short batch, so that no row is seen once too often."""
    steps, batch = train.steps or 1, train.batch_size or 1
    rows = (
        math.ceil(train.epochs * sampler.rows_per_epoch)
        if train.epochs and sampler.rows_per_epoch
        else steps * batch
    )

    def pace(state: State) -> Stride:
        size = max(1, min(batch, rows - state.step * batch))
        return Stride(range(state.position, state.position + size), (state.step + 1) / steps)

    return pace


def stream_pace(train: TrainConfig, sampler: Sampler) -> Pace:
    """Epochs over a stream, whose tokens nobody has counted: progress is the share of the source consumed."""
    epochs, batch = train.epochs or 1, train.batch_size or 1

    def pace(state: State) -> Stride:
        ends = range(state.position + 1, state.position + batch + 1)
        if sampler.epochs_at(ends[-1]) < epochs:
            return Stride(range(state.position, ends[-1]), sampler.epochs_at(ends[-1]) / epochs)
        return Stride(
            range(state.position, ends[bisect.bisect_left(ends, epochs, key=sampler.epochs_at)]), 1.0
        )

    return pace
