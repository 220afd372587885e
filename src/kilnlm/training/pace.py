"""How a run's length turns into steps: which sequences come next, and how far they take the run."""

import bisect
import math
from abc import ABC, abstractmethod
from typing import NamedTuple

from kilnlm.data.sampling.batch import Sampler
from kilnlm.training.state import State


class NextStep(NamedTuple):
    positions: range
    """Of the global batch's sequences."""
    progress: float
    """Once the step is done."""


class Pace(ABC):
    @abstractmethod
    def next_step(self, state: State) -> NextStep: ...

    def after_step(self, state: State, now: float) -> None:  # noqa: B027
        """For a pace that follows the clock."""

    def before_evaluation(self) -> None:  # noqa: B027
        """For a pace that follows the clock."""


class FixedPace(Pace):
    """A known number of steps. A run in epochs ends on a short batch, so that no sequence is seen too often."""

    def __init__(self, steps: int, batch_size: int, epochs: float | None, sampler: Sampler) -> None:
        self._steps = steps
        self._batch_size = batch_size
        self._sequences = steps * batch_size
        if epochs and sampler.sequences_per_epoch:
            self._sequences = math.ceil(epochs * sampler.sequences_per_epoch)

    def next_step(self, state: State) -> NextStep:
        left = self._sequences - state.step * self._batch_size
        size = max(1, min(self._batch_size, left))
        return NextStep(range(state.position, state.position + size), (state.step + 1) / self._steps)


class StreamPace(Pace):
    """Epochs over a stream, whose tokens nobody has counted. Progress is the fraction of the source consumed."""

    def __init__(self, epochs: float, batch_size: int, sampler: Sampler) -> None:
        self._epochs = epochs
        self._batch_size = batch_size
        self._sampler = sampler

    def next_step(self, state: State) -> NextStep:
        start, stop = state.position, state.position + self._batch_size
        epochs = self._sampler.epochs_at(stop)
        if epochs < self._epochs:
            return NextStep(range(start, stop), epochs / self._epochs)
        # The run ends inside this batch, at the first position that completes the epochs.
        stops = range(start + 1, stop + 1)
        stop = stops[bisect.bisect_left(stops, self._epochs, key=self._sampler.epochs_at)]
        return NextStep(range(start, stop), 1.0)
