"""A run that ends on time: the steps that are left are planned again from the speed of the latest ones."""

import math
from collections.abc import Callable

from kilnlm.config.schema import Config
from kilnlm.config.values import seconds
from kilnlm.data.sampling.batch import Sampler
from kilnlm.training.state import State, Stride

MOST_EPOCHS = 40
_AIM = 0.99  # of the allowance, as ending late is worse than ending early
_LONGEST_WINDOW_SECONDS = 30
_WORTH_A_CHANGE = 0.01


class BudgetPace:
    """All times are on rank 0's clock, so every rank comes to the same plan."""

    def __init__(
        self,
        config: Config,
        sampler: Sampler,
        state: State,
        *,
        steps: int,
        held_out_rows: int,
        closing: float,
        record: Callable[..., None],
    ) -> None:
        self._batch, self._record = config.train.batch_size or 1, record
        self._spent_before = state.spent
        self._end = _AIM * seconds(config.budget or "") - state.spent - closing
        self._every = config.eval.every
        self._evaluation_in_steps = held_out_rows / self._batch / 3.5
        self._evaluation: float | None = None
        self._sampler = sampler
        self._previous: float | None = None
        self._paused = False
        self._steps = 0
        self._seconds = self._a_step = 0.0
        # Generous until the speed is known, as a plan that is too short would end before it is mended.
        state.planned_steps = state.planned_steps or state.step + self._within_epochs(state, 2 * steps + 3)

    def _within_epochs(self, state: State, steps: float) -> int:
        rows: float | None = self._sampler.sequences_per_epoch
        if rows is None and state.position:  # a stream's length shows as it is read
            rows = state.position / max(self._sampler.epochs_at(state.position), 1e-12)
        return max(1, int(min(steps, (MOST_EPOCHS * (rows or math.inf) - state.position) / self._batch)))

    def stride(self, state: State) -> Stride:
        left = (state.planned_steps or 0) - state.step
        progress = state.progress + (1 - state.progress) / left if left > 1 else 1.0
        return Stride(range(state.position, state.position + self._batch), progress)

    def evaluated(self) -> None:
        self._paused = True

    def observe(self, state: State, now: float) -> None:
        """After each step."""
        state.spent = self._spent_before + now
        previous, self._previous, paused, self._paused = self._previous, now, self._paused, False
        if previous is None or state.progress >= 1:
            return
        if paused and self._a_step:
            self._evaluation = max(0.0, now - previous - self._a_step)
        else:
            self._steps, self._seconds = self._steps + 1, self._seconds + now - previous
        window = min((self._end - now) / (10 if self._a_step else 50), _LONGEST_WINDOW_SECONDS, now / 4)
        if self._steps and self._seconds >= window:
            self._a_step, self._steps, self._seconds = self._seconds / self._steps, 0, 0.0
            self._plan(state, now)

    def _plan(self, state: State, now: float) -> None:
        evaluation = (
            self._evaluation_in_steps * self._a_step if self._evaluation is None else self._evaluation
        )
        if isinstance(self._every, str):
            a_step = self._a_step * (1 + evaluation / seconds(self._every))
        else:
            a_step = self._a_step + evaluation / (self._every or math.inf)
        left = self._within_epochs(state, (self._end - evaluation - now) / a_step)
        planned = (state.planned_steps or 0) - state.step
        if abs(left - planned) > _WORTH_A_CHANGE * planned:
            state.planned_steps = state.step + left
            self._record(
                steps=state.planned_steps, progress=state.progress, seconds_spent=round(state.spent, 2)
            )
