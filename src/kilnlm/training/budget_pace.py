"""A run that ends on time: the steps that are left are planned again and again, from the speed of the latest ones."""

import math
from collections.abc import Callable

from kilnlm.config.values import parse_duration
from kilnlm.data.sampling.batch import Sampler
from kilnlm.training.pace import NextStep, Pace
from kilnlm.training.state import State

# By then repeats teach nothing (Muennighoff et al., 2023, arXiv 2305.16264), so the run ends early.
MAX_EPOCHS = 40
_TARGET_FRACTION = 0.99  # of the budget, as ending late is worse than ending early
# Generous until the speed is known, as a plan that is too short would end before it is corrected.
_FIRST_PLAN_FACTOR = 2
_FIRST_PLAN_EXTRA_STEPS = 3
_MIN_PLAN_CHANGE = 0.01
_EVALUATION_SPEEDUP = 3.5  # of a forward pass over a step, until an evaluation has been timed

# Steps are timed in windows, which are short at the start and near the end, where the plan must react quickly.
_MAX_WINDOW_SECONDS = 30
_WINDOWS_IN_TIME_LEFT = 10
_FIRST_WINDOWS_IN_TIME_LEFT = 50
_WINDOWS_IN_TIME_SO_FAR = 4


class BudgetPace(Pace):
    """All times are seconds since the command began, on rank 0's clock, so every rank comes to the same plan."""

    def __init__(
        self,
        state: State,
        sampler: Sampler,
        *,
        budget: str,
        batch_size: int,
        expected_steps: int,
        eval_every: int | str,
        validation_sequences: int,
        shutdown_seconds: float,
        on_replan: Callable[[State], None],
    ) -> None:
        self._sampler = sampler
        self._batch_size = batch_size
        self._eval_every = eval_every
        self._on_replan = on_replan
        self._spent_before = state.spent
        self._deadline = _TARGET_FRACTION * parse_duration(budget) - state.spent - shutdown_seconds

        self._step_seconds: float | None = None
        self._evaluation_seconds: float | None = None
        self._evaluation_in_steps = validation_sequences / batch_size / _EVALUATION_SPEEDUP
        self._last_step_end: float | None = None
        self._has_evaluated_since = False
        self._window_steps = 0
        self._window_seconds = 0.0
        if state.planned_steps is None:
            steps = _FIRST_PLAN_FACTOR * expected_steps + _FIRST_PLAN_EXTRA_STEPS
            state.planned_steps = state.step + self._limit_epochs(state, steps)

    def next_step(self, state: State) -> NextStep:
        """The progress that is left is spread evenly over the steps that are left."""
        steps_left = _steps_left(state)
        progress = state.progress + (1 - state.progress) / steps_left if steps_left > 1 else 1.0
        return NextStep(range(state.position, state.position + self._batch_size), progress)

    def before_evaluation(self) -> None:
        self._has_evaluated_since = True

    def after_step(self, state: State, now: float) -> None:
        state.spent = self._spent_before + now
        if self._last_step_end is not None and state.progress < 1:
            self._add_interval(now - self._last_step_end)
            if self._window_steps and self._window_seconds >= self._window_length(now):
                self._step_seconds = self._window_seconds / self._window_steps
                self._window_steps = 0
                self._window_seconds = 0.0
                self._replan(state, now, self._step_seconds)
        self._last_step_end = now
        self._has_evaluated_since = False

    def _add_interval(self, interval: float) -> None:
        if self._has_evaluated_since and self._step_seconds:
            self._evaluation_seconds = max(0.0, interval - self._step_seconds)
        else:
            self._window_steps += 1
            self._window_seconds += interval

    def _window_length(self, now: float) -> float:
        windows_left = _WINDOWS_IN_TIME_LEFT if self._step_seconds else _FIRST_WINDOWS_IN_TIME_LEFT
        return min((self._deadline - now) / windows_left, now / _WINDOWS_IN_TIME_SO_FAR, _MAX_WINDOW_SECONDS)

    def _replan(self, state: State, now: float, step_seconds: float) -> None:
        evaluation_seconds = self._evaluation_seconds
        if evaluation_seconds is None:
            evaluation_seconds = self._evaluation_in_steps * step_seconds
        if isinstance(self._eval_every, str):
            with_evaluations = step_seconds * (1 + evaluation_seconds / parse_duration(self._eval_every))
        else:
            with_evaluations = step_seconds + evaluation_seconds / self._eval_every
        seconds_left = self._deadline - evaluation_seconds - now  # the last step is always evaluated

        steps_left = self._limit_epochs(state, seconds_left / with_evaluations)
        if abs(steps_left - _steps_left(state)) > _MIN_PLAN_CHANGE * _steps_left(state):
            state.planned_steps = state.step + steps_left
            self._on_replan(state)

    def _limit_epochs(self, state: State, steps: float) -> int:
        sequences_per_epoch: float
        if self._sampler.sequences_per_epoch:
            sequences_per_epoch = self._sampler.sequences_per_epoch
        elif state.position:  # a stream's length shows as it is read
            sequences_per_epoch = state.position / max(self._sampler.epochs_at(state.position), 1e-12)
        else:
            sequences_per_epoch = math.inf
        steps_to_max_epochs = (MAX_EPOCHS * sequences_per_epoch - state.position) / self._batch_size
        return max(1, int(min(steps, steps_to_max_epochs)))


def _steps_left(state: State) -> int:
    assert state.planned_steps is not None
    return state.planned_steps - state.step
