"""What has gone wrong in a run, in plain words: the warnings at the top of the report.

The thresholds are rules of thumb. They decide only what the report says, never what training does.
"""

from collections import Counter

import numpy as np

from kilnlm.reporting.history import History, read_history
from kilnlm.runs.folder import RunFolder
from kilnlm.runtime import console

# Divergence: the loss curve is cut into segments, and the last one's median is well above the lowest.
_MAX_SEGMENTS = 20
_MIN_SEGMENT_POINTS = 3  # so that a median ignores one spike
_DIVERGED_BY_NATS = 0.5
_DIVERGED_BY_FRACTION = 0.2

# Overfitting: the validation loss is above its best, while the training loss has fallen since.
_OVERFIT_LOSS_RATIO = 1.01
_RECENT_POINTS = 20

_MAX_WAITING_FRACTION = 0.1
_MAX_WAITING_SECONDS = 1

_MAX_SKIPPED_FRACTION = 0.01
_EXPECTED_FP16_SKIPS = 20  # dynamic loss scaling starts high, and skips a step each time it halves


def warn_about_outcome(run: RunFolder) -> None:
    """Print the run's warnings at its end, where they are seen."""
    for finding in list_findings(read_history(run, run.path.name)):
        console.warn(finding)


def list_findings(history: History) -> list[str]:
    event_counts = Counter(event.get("event") for event in history.events)
    findings = [
        _check_divergence(history) or _check_overfitting(history),
        _check_data_loading(history),
        _check_rollbacks(event_counts["rollback"], gave_up=event_counts["gave_up"] > 0),
        _check_skipped_steps(history, event_counts["skip"]),
    ]
    return [finding for finding in findings if finding]


def _check_divergence(history: History) -> str | None:
    if "loss" not in history.series:
        return None
    advice = "Lower optim.lr, or lengthen the warm-up."
    if history.last_metrics.get("loss", 0) is None:
        return f"The run has diverged: its latest loss is not a number. {advice}"
    losses = history.series["loss"][:, 1]
    segment_count = max(1, min(_MAX_SEGMENTS, len(losses) // _MIN_SEGMENT_POINTS))
    medians = [float(np.median(segment)) for segment in np.array_split(losses, segment_count)]
    lowest = min(medians)
    if medians[-1] > lowest + max(_DIVERGED_BY_NATS, _DIVERGED_BY_FRACTION * lowest):
        return f"The run has diverged: its loss rose from {lowest:.2f} to {medians[-1]:.2f}. {advice}"
    return None


def _check_overfitting(history: History) -> str | None:
    if not history.evaluations or "loss" not in history.series:
        return None
    best = min(history.evaluations, key=lambda row: row["val_loss"])
    latest = history.evaluations[-1]
    has_risen = latest["val_loss"] > _OVERFIT_LOSS_RATIO * best["val_loss"]
    if not has_risen or not _training_loss_fell(history, since_tokens=best["tokens"]):
        return None
    return (
        f"The model is overfitting: its validation loss was lowest at step {best['step']:,} "
        f"({best['val_loss']:.3f}) and is now {latest['val_loss']:.3f}, while its training loss fell. "
        "Give more data, train for fewer epochs, or set checkpoint.export to best."
    )


def _training_loss_fell(history: History, since_tokens: float) -> bool:
    tokens, losses = history.series["loss"].T
    before = losses[tokens <= since_tokens][-_RECENT_POINTS:]
    after = losses[tokens > since_tokens][-_RECENT_POINTS:]
    if len(before) == 0 or len(after) == 0:
        return False
    return bool(np.median(after) < np.median(before))


def _check_data_loading(history: History) -> str | None:
    waited = history.last_metrics.get("waited_seconds", 0)
    seconds = history.last_metrics.get("seconds", 0)
    if waited <= max(_MAX_WAITING_SECONDS, _MAX_WAITING_FRACTION * seconds):
        return None
    return (
        f"The run spent {console.format_duration(waited)} of {console.format_duration(seconds)} waiting on data. "
        "Tokenize it first with kilnlm prepare, or put the cache on a faster disk."
    )


def _check_rollbacks(rollbacks: int, *, gave_up: bool) -> str | None:
    if gave_up:
        return "The run stopped, as rolling back did not get it past a loss spike or NaN. Lower optim.lr."
    if rollbacks:
        return f"The run was rolled back {rollbacks} time(s). events.jsonl has the batches."
    return None


def _check_skipped_steps(history: History, skipped: int) -> str | None:
    steps = history.last_metrics.get("step", 0)
    expected = _EXPECTED_FP16_SKIPS if history.config["train.precision"] == "fp16" else 0
    if skipped <= max(expected, _MAX_SKIPPED_FRACTION * steps):
        return None
    return f"{skipped:,} of {steps:,} steps were skipped. See the events below."
