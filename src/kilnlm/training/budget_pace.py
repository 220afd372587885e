"""A run that ends on time: the steps that are left are planned again and again, from the speed of the latest ones."""

import math
from collections.abc import Callable

from kilnlm.config.schema import Config, is_chat_fine_tuning
from kilnlm.config.values import parse_duration
from kilnlm.data.sampling.batch import Sampler
from kilnlm.runtime import console, notices
from kilnlm.training.pace import NextStep, Pace
from kilnlm.training.state import State
from kilnlm.training.timing import longest_without_pause

# By then repeats teach nothing (Muennighoff et al., 2023, arXiv 2305.16264), so the run ends early.
_MAX_EPOCHS = 40
# Fine-tuning overfits after these. docs/chat.md has the measurements.
_MAX_FINE_TUNING_EPOCHS = 2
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
_NEARLY_DONE = 0.9
_SHORTEST_STEP_SECONDS = 1e-6  # a coarse clock may time a step at 0


def max_epochs(config: Config) -> int:
    """After so many, a run ends before its budget does."""
    return _MAX_FINE_TUNING_EPOCHS if is_chat_fine_tuning(config) else _MAX_EPOCHS


class _Timings:
    """How long a step and an evaluation take at present, from the intervals between the ends of steps."""

    def __init__(self, expected_step_seconds: float, evaluation_in_steps: float) -> None:
        self.is_measured = False
        self.window_steps = 0
        self.window_seconds = 0.0
        self.last_interval = expected_step_seconds
        self._unpaused_step_seconds = expected_step_seconds
        self._steps = 0
        self._longest_pause = 0.0
        self._other_pauses = 0.0
        self._evaluation_in_steps = evaluation_in_steps
        self._evaluation_seconds: float | None = None
        self._last_evaluation_interval = 0.0

    @property
    def step_seconds(self) -> float:
        """One pause is not expected to happen again. Any further ones are, such as waits for a stream."""
        return self._unpaused_step_seconds + self._other_pauses / self._steps

    @property
    def evaluation_seconds(self) -> float:
        if self._evaluation_seconds is None:
            return self._evaluation_in_steps * self._unpaused_step_seconds
        return self._evaluation_seconds

    def add(self, interval: float, *, has_evaluation: bool) -> bool:
        """Returns whether the interval held a pause."""
        self._steps += 1
        if has_evaluation and self.is_measured:
            return self._add_evaluation(max(0.0, interval - self._unpaused_step_seconds))
        # The second of two long steps is no pause: the machine has become slower.
        was_paused = interval > longest_without_pause(self.last_interval)
        self.last_interval = interval
        if was_paused:
            self._other_pauses += min(interval, self._longest_pause)
            self._longest_pause = max(interval, self._longest_pause)
        else:
            self.window_steps += 1
            self.window_seconds += interval
        return was_paused

    def _add_evaluation(self, seconds: float) -> bool:
        # Evaluations are too few to leave one out, so one that seems paused counts as a slow one.
        usual = max(self.evaluation_seconds, self._last_evaluation_interval, self._unpaused_step_seconds)
        self._last_evaluation_interval = seconds
        self._evaluation_seconds = min(seconds, longest_without_pause(usual))
        return self._evaluation_seconds < seconds

    def close_window(self) -> None:
        self._unpaused_step_seconds = max(self.window_seconds / self.window_steps, _SHORTEST_STEP_SECONDS)
        self.is_measured = True
        self.window_steps = 0
        self.window_seconds = 0.0


class BudgetPace(Pace):
    """All times are seconds since the command began, on rank 0's clock, so every rank comes to the same plan."""

    def __init__(
        self,
        state: State,
        sampler: Sampler,
        *,
        budget: str,
        max_epochs: int,
        batch_size: int,
        expected_steps: int,
        eval_every: int | str,
        validation_sequences: float,
        shutdown_seconds: float,
        on_replan: Callable[[State], None],
    ) -> None:
        self._sampler = sampler
        self._max_epochs = max_epochs
        self._batch_size = batch_size
        self._eval_every = eval_every
        self._on_replan = on_replan
        self._spent_before = state.spent
        self._trained_seconds_before = state.seconds
        self._deadline = _TARGET_FRACTION * parse_duration(budget) - state.spent - shutdown_seconds

        self._timings = _Timings(
            expected_step_seconds=parse_duration(budget) / expected_steps,
            evaluation_in_steps=validation_sequences / batch_size / _EVALUATION_SPEEDUP,
        )
        self._last_step_end: float | None = None
        self._has_evaluated_since = False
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
        if self._last_step_end is None:
            # The first step pays for warming up. It only shows whether a long second one is a pause.
            first_step_seconds = state.seconds - self._trained_seconds_before
            self._timings.last_interval = max(self._timings.last_interval, first_step_seconds)
        elif state.progress < 1:
            self._add_interval(state, now, now - self._last_step_end)
        self._last_step_end = now
        self._has_evaluated_since = False

    def _add_interval(self, state: State, now: float, interval: float) -> None:
        was_paused = self._timings.add(interval, has_evaluation=self._has_evaluated_since)
        is_window_full = self._timings.window_steps > 0 and self._is_window_full(state, now)
        if is_window_full:
            self._timings.close_window()
        if is_window_full or was_paused or self._has_evaluated_since:
            self._replan(state, now)
        if was_paused and now > self._deadline and state.progress < _NEARLY_DONE:
            notices.warn(
                f"A pause of {console.format_duration(interval)} used up the budget at {state.progress:.0%} of "
                "the run, before its learning rate had decayed. `kilnlm train --from RUN --budget ...` trains on."
            )

    def _is_window_full(self, state: State, now: float) -> bool:
        """By its time, or by its steps: a plan that has become too short must not run out inside one window."""
        timings = self._timings
        windows_left = _WINDOWS_IN_TIME_LEFT if timings.is_measured else _FIRST_WINDOWS_IN_TIME_LEFT
        seconds = min(
            (self._deadline - now) / windows_left, now / _WINDOWS_IN_TIME_SO_FAR, _MAX_WINDOW_SECONDS
        )
        return timings.window_seconds >= seconds or timings.window_steps >= _steps_left(state) / windows_left

    def _replan(self, state: State, now: float) -> None:
        step_seconds = self._timings.step_seconds
        evaluation_seconds = self._timings.evaluation_seconds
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
        steps_to_max_epochs = (self._max_epochs * sequences_per_epoch - state.position) / self._batch_size
        return max(1, int(min(steps, steps_to_max_epochs)))


def _steps_left(state: State) -> int:
    assert state.planned_steps is not None
    return state.planned_steps - state.step
