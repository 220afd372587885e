"""Whether a run has learnt, diverged or overfitted.

One batch's loss says little: on mixed data it depends on the source more than on the model. So the validation loss
decides where there is one, and the training loss is only ever taken as a mean.
"""

import math
from typing import NamedTuple

import numpy as np

from kilnlm.config.schema import CUSTOM
from kilnlm.reporting.history import History, as_number

_LOWER_THE_LR = "Lower optim.lr, or lengthen the warm-up."
_RECENT_POINTS = 20

# Nothing learnt: the loss is about that of a uniform guess, ln(vocab_size).
_UNIFORM_LOSS_FRACTION = 0.98
_STEPS_TO_JUDGE_UNFINISHED = 100  # after the warm-up
_LAST_FRACTION = 0.1  # of the logged losses
# An update moves a weight by about the learning rate at most, and weights are of the order of 0.01.
_MIN_SUMMED_LR_FROM_SCRATCH = 1e-3
_MIN_SUMMED_LR_OF_FINE_TUNE = 1e-6

# The training loss is cut into segments, whose means are compared.
_MAX_SEGMENTS = 20
_MIN_SEGMENT_POINTS = 3
_NOISE_IN_STANDARD_ERRORS = 4


class _Margin(NamedTuple):
    """How far one loss must be above another to count. Near 0, a fraction alone would be mere noise."""

    nats: float
    fraction: float

    def is_above(self, loss: float, lowest: float) -> bool:
        return loss > lowest + max(self.nats, self.fraction * lowest)


_SLIGHTLY = _Margin(0.02, 0.01)
_CLEARLY = _Margin(0.1, 0.05)
_FAR = _Margin(0.5, 0.2)


def find_learning_problems(history: History) -> list[str]:
    problems = (_check_curves(history), _check_beats_its_start(history))
    return [problem for problem in problems if problem]


def _check_curves(history: History) -> str | None:
    """The gravest problem, as the others follow from it."""
    if history.last_loss_is_nan:
        return f"The run has diverged: its latest loss is not a number. {_LOWER_THE_LR}"
    if "loss" not in history.series:
        return None
    return (
        _check_lr_is_not_zero(history)
        or _check_beats_uniform(history)
        or _check_validation_loss(history)
        or _check_validation_beats_uniform(history)
        or _check_training_loss(history)
    )


def _has_had_time_to_learn(history: History) -> bool:
    warmup_steps = history.config["optim.warmup_steps"] or 0
    return (
        history.finished or history.last_metrics.get("step", 0) >= warmup_steps + _STEPS_TO_JUDGE_UNFINISHED
    )


def _check_lr_is_not_zero(history: History) -> str | None:
    lr = None if history.config["optim.name"] == CUSTOM else history.config["optim.lr"]
    steps = history.last_metrics.get("step")
    is_fine_tune = history.config["model.init_from"]
    minimum = _MIN_SUMMED_LR_OF_FINE_TUNE if is_fine_tune else _MIN_SUMMED_LR_FROM_SCRATCH
    if not (history.finished and lr and steps) or lr * steps >= minimum:
        return None
    learner = "The hidden layers have" if history.config["optim.name"] == "muon" else "The model has"
    return (
        f"{learner} learnt nothing: {steps:,} step(s) at a learning rate of {lr:.3g} hardly move a weight. "
        "Raise optim.lr, or leave it out."
    )


def _uniform_loss(history: History) -> float:
    vocab_size = as_number(history.config.get("model.vocab_size"))
    return math.log(vocab_size) if vocab_size and vocab_size > 1 else math.inf


def _check_beats_uniform(history: History) -> str | None:
    losses = history.series["loss"][:, 1]
    latest = float(losses[-math.ceil(_LAST_FRACTION * len(losses)) :].mean())
    latest = min(latest, history.last_metrics.get("val_loss", math.inf))
    uniform = _uniform_loss(history)
    if latest < _UNIFORM_LOSS_FRACTION * uniform or not _has_had_time_to_learn(history):
        return None
    finding = f"its loss is {latest:.3g}, where a uniform guess gives {uniform:.3g}"
    if _FAR.is_above(latest, float(losses.min())):
        return f"The run has diverged, and has learnt nothing: {finding}. {_LOWER_THE_LR}"
    probes = _probe_losses(history)
    if probes and _CLEARLY.is_above(probes[0], probes[-1]):  # a fine-tune on data that was new to the model
        return f"The model is learning, but is of no use yet: {finding}. Train for longer."
    return f"The model has learnt nothing: {finding}. Check optim.lr, the length of the run and the data."


def _check_validation_beats_uniform(history: History) -> str | None:
    if not history.evaluations or not history.finished:
        return None
    lowest = min(row["val_loss"] for row in history.evaluations)
    uniform = _uniform_loss(history)
    if lowest < uniform:
        return None
    return (
        f"The model has learnt nothing about the validation data: its loss there is {lowest:.3g}, where a uniform "
        f"guess gives {uniform:.3g}. Check that the training data is of the same kind, and that there is enough."
    )


def _probe_losses(history: History) -> list[float]:
    """On the same text, before and after a run from trained weights (`training/monitoring/loss_probe.py`)."""
    losses = (as_number(probe.get("loss")) for probe in history.events_of("probe"))
    return [loss for loss in losses if loss is not None]


def _check_beats_its_start(history: History) -> str | None:
    probes = _probe_losses(history)
    if not probes or not _SLIGHTLY.is_above(probes[-1], probes[0]):
        return None
    return (
        f"The run ended worse than the model that it started from: on the same text, the loss rose from "
        f"{probes[0]:.3f} to {probes[-1]:.3f}. Lower optim.lr, or train for fewer epochs."
    )


def _check_validation_loss(history: History) -> str | None:
    trained = [row for row in history.evaluations if row["step"]]  # `_check_beats_its_start` judges step 0
    if not trained:
        return None
    best = min(trained, key=lambda row: row["val_loss"])
    lowest, latest = best["val_loss"], history.evaluations[-1]["val_loss"]
    change = _training_loss_change(history, since_tokens=best["tokens"])
    finding = (
        f"its validation loss was lowest at step {best['step']:,} ({lowest:.3f}) and is now {latest:.3f}"
    )
    which_model = _where_is_step(history, best["step"])

    repeats_data = history.last_metrics.get("epochs", math.inf) > 1
    if change < 0 and repeats_data and _SLIGHTLY.is_above(latest, lowest):
        return (
            f"The model is overfitting: {finding}, while its training loss fell. "
            f"Give more data, or train for fewer epochs. {which_model}"
        )
    if (change < 0 or _is_in_source_order(history)) and _CLEARLY.is_above(latest, lowest):
        return (
            f"The model has become worse: {finding}. Most likely the later training data is unlike the validation "
            f"data; if not, lower optim.lr. {which_model}"
        )
    if change > 0 and _CLEARLY.is_above(latest, lowest):
        verdict = "The run has diverged" if _FAR.is_above(latest, lowest) else "The model has become worse"
        return f"{verdict}: {finding}, and its training loss rose too. {_LOWER_THE_LR} {which_model}"
    return None


def _where_is_step(history: History, step: float) -> str:
    exports = history.events_of("export")
    if exports and exports[-1]["step"] == step:
        return "model/ holds the better step."
    if history.config["checkpoint.keep_best"]:
        return f"`kilnlm export RUN/checkpoints/step-{step:08} --to DIR` saves the better step as a model."
    return "Set checkpoint.export to best, so that a run ends with its best step."


def _training_loss_change(history: History, since_tokens: float) -> float:
    tokens, losses = history.series["loss"].T
    before = losses[tokens <= since_tokens][-_RECENT_POINTS:]
    after = losses[tokens > since_tokens][-_RECENT_POINTS:]
    if len(before) == 0 or len(after) == 0:
        return 0.0
    return float(after.mean() - before.mean())


def _check_training_loss(history: History) -> str | None:
    """For the end of the curve, where no evaluation has seen it: the last segment's mean against the lowest."""
    tokens, losses = history.series["loss"].T
    segments = np.array_split(losses, max(1, min(_MAX_SEGMENTS, len(losses) // _MIN_SEGMENT_POINTS)))
    points = len(segments[-1])
    is_evaluated = history.evaluations and history.evaluations[-1]["tokens"] >= tokens[-points]
    if len(segments) < 2 or is_evaluated or _is_in_source_order(history):
        return None
    means = [float(segment.mean()) for segment in segments]
    # Differences between neighbours hold the noise of two batches, and nearly none of the trend.
    standard_error = math.sqrt(np.mean(np.diff(losses) ** 2) / points)
    if not _FAR.is_above(means[-1] - _NOISE_IN_STANDARD_ERRORS * standard_error, min(means)):
        return None
    return (
        f"The run has diverged: its mean training loss rose from "
        f"{min(means):.2f} to {means[-1]:.2f}. {_LOWER_THE_LR}"
    )


def _is_in_source_order(history: History) -> bool:
    """A stream's first epoch is shuffled only within windows, so its training loss follows the data."""
    return history.config["data.stream"] is True and history.last_metrics.get("epochs", 0) <= 1
