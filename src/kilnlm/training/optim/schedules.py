"""The learning rate, as a share of its peak."""

import math

from kilnlm.config.schema import OptimConfig


def _cosine(start: float, end: float, along: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * min(1.0, along))) / 2


def lr_factor(optim: OptimConfig, step: int, before: float, after: float) -> float:
    """For the step that follows `step` earlier ones, and takes the run's progress from `before` to `after`."""
    total = (step + 1) / after if after else math.inf  # exact for a fixed length, else the present estimate
    warmup = (
        optim.warmup_steps
        if optim.warmup_steps is not None
        else (optim.warmup_fraction or 0) * min(total, 1e12)
    )
    floor = optim.final_lr_fraction or 0.0
    if optim.schedule == "onecycle":
        if step < warmup - 1:
            return _cosine(1 / 25, 1, step / (warmup - 1))
        return _cosine(1, floor, (step + 1 - warmup) / max(total - warmup, 1))
    rise = min(1.0, (step + 1) / warmup) if warmup else 1.0
    if optim.schedule == "constant":
        return rise
    if optim.schedule == "wsd":
        left, later = (
            min(1.0, (1 - at) / optim.decay_fraction) if optim.decay_fraction else 1.0
            for at in (before, after)
        )
        power = optim.decay_power or 1.0
        left = (
            max(left, max(0.0, later) ** power) if power < 1 else left**power
        )  # the last step is always small
        return min(rise, floor + (1 - floor) * left)
    if step < warmup:
        return rise
    along = max(0.0, before - warmup / total) / max(1 - warmup / total, 1e-12)
    return _cosine(1, floor, along) if optim.schedule == "cosine" else 1 - (1 - floor) * along
