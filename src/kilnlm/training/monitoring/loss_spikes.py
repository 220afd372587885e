"""Telling a run that has diverged from a loss spike that passes, and from data that has become harder."""

from collections.abc import Callable
from dataclasses import asdict, dataclass

from kilnlm.config.schema import GuardConfig
from kilnlm.training.state import State, StepResult

_EMA_WEIGHT = 0.1
_SPIKE_IN_SPREADS = 4
_PATIENCE_AT_THE_END = 3  # the last step cannot wait for more


@dataclass
class LossHistory:
    """Stored in the run's state under these names, so that a resumed run decides as an unbroken one would."""

    mean: float | None = None
    """An EMA of the healthy steps' losses."""
    spread: float = 0.0
    """An EMA of the change from one healthy step to the next."""
    good_loss: float = 0.0
    good_position: int = 0
    """The last healthy step's loss, and where its batch began."""
    streak: int = 0
    """Bad steps in a row."""
    streak_position: int = 0
    """Where the first of them began."""
    hard_data_loss: float = 0.0
    """The highest of their losses that was the data's doing: the model still did well on the last healthy batch."""

    @classmethod
    def of(cls, state: State) -> "LossHistory":
        return cls(**state.guard)

    def is_spike(self, loss: float, threshold: float) -> bool:
        if not threshold or self.mean is None:
            return False
        margin = max(threshold, _SPIKE_IN_SPREADS * self.spread)
        if self.streak:
            margin /= 2  # hysteresis: a spike is over only well below where it began
        return loss > self.mean + margin

    def after_healthy_step(self, loss: float, position: int) -> "LossHistory":
        if self.mean is None:
            return LossHistory(loss, 0.0, loss, position)
        mean = self.mean + _EMA_WEIGHT * (loss - self.mean)
        spread = self.spread + _EMA_WEIGHT * (abs(loss - self.good_loss) - self.spread)
        return LossHistory(mean, spread, loss, position)


def is_spiking(state: State) -> bool:
    return LossHistory.of(state).streak > 0


def find_divergence(
    config: GuardConfig, state: State, positions: range, result: StepResult, loss_at: Callable[[int], float]
) -> str | None:
    """Why the run must roll back after this step, if it must. `loss_at` scores an earlier batch again."""
    if result.overflow or not result.targets:
        return None
    history = LossHistory.of(state)
    if not result.skip_reason and not history.is_spike(result.loss, config.spike):
        state.guard = asdict(history.after_healthy_step(result.loss, positions.start))
        return None

    if history.streak == 0:
        history.streak_position = positions.start
    history.streak += 1
    if not result.skip_reason and result.loss > history.hard_data_loss:
        # Asked from the first bad step on, as a few steps on other data make a small model forget the old batch.
        assert history.mean is not None
        rise_on_old_batch = loss_at(history.good_position) - history.good_loss
        if rise_on_old_batch < (result.loss - history.mean) / 2:
            history.hard_data_loss = max(history.hard_data_loss, result.loss)
    state.guard = asdict(history)
    patience = config.patience if state.progress < 1 else min(config.patience, _PATIENCE_AT_THE_END)
    if history.streak < patience:
        return None
    if result.skip_reason:
        return f"{result.skip_reason}, after {history.streak} bad steps in a row"

    if result.loss <= history.hard_data_loss + config.spike / 2:
        # A sound model did about as badly, so it is the data that has become harder.
        state.guard = asdict(LossHistory(result.loss, history.spread, result.loss, positions.start))
        return None
    return f"the loss rose from {history.mean:.2f} to {result.loss:.2f} for {history.streak} steps"
