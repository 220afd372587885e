"""Noticing that a run has gone wrong, and deciding on a rollback."""

from collections.abc import Callable
from dataclasses import asdict, dataclass

from kilnlm.config.schema import GuardConfig
from kilnlm.training.state import Outcome, State

_SMOOTHING = 0.1
_SPREADS = 4


@dataclass
class Watch:
    """Kept in the run's state, so that a resumed run decides as an unbroken one would."""

    mean: float | None = None
    spread: float = 0.0
    good_loss: float = 0.0
    good_position: int = 0
    """The last healthy step's loss, and where its batch began."""
    streak: int = 0
    """Bad steps in a row."""
    streak_position: int = 0


def troubled(state: State) -> bool:
    return Watch(**state.guard).streak > 0


def find_trouble(
    config: GuardConfig, state: State, rows: range, outcome: Outcome, rescore: Callable[[int], float]
) -> str | None:
    """Why the run must roll back after this step, if it must. `rescore` gives the loss of an earlier batch now."""
    if outcome.overflow or not outcome.targets:
        return None
    watch, trouble = Watch(**state.guard), None
    margin = max(config.spike, _SPREADS * watch.spread) / (2 if watch.streak else 1)
    spiking = bool(config.spike) and watch.mean is not None and outcome.loss > watch.mean + margin
    if outcome.skipped or spiking:
        watch.streak_position = watch.streak_position if watch.streak else rows.start
        watch.streak += 1
        # The end of the run cannot wait for the whole of the patience.
        if watch.streak >= (config.patience if state.progress < 1 else min(config.patience, 3)):
            if outcome.skipped:
                trouble = f"{outcome.skipped}, after {watch.streak} bad steps in a row"
            elif not rescore(watch.good_position) - watch.good_loss < (outcome.loss - (watch.mean or 0)) / 2:
                trouble = (
                    f"the loss rose from {watch.mean:.2f} to {outcome.loss:.2f} for {watch.streak} steps"
                )
            else:  # the model is as good as it was on what it had before; the data has become harder
                watch = Watch(outcome.loss, watch.spread, outcome.loss, rows.start)
    elif watch.mean is None:
        watch = Watch(outcome.loss, 0.0, outcome.loss, rows.start)
    else:
        mean = watch.mean + _SMOOTHING * (outcome.loss - watch.mean)
        spread = watch.spread + _SMOOTHING * (abs(outcome.loss - watch.good_loss) - watch.spread)
        watch = Watch(mean, spread, outcome.loss, rows.start)
    state.guard = asdict(watch)
    return trouble
