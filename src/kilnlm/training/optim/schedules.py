"""What changes as a run goes on: the learning rate, and the sequence length during its warm-up."""

import math

from kilnlm.config.resolved import ResolvedOptim, ResolvedTrain

# torch's OneCycleLR starts at 1/25 of the peak, and ends 10,000 times lower than that.
_ONE_CYCLE_INITIAL_FRACTION = 1 / 25
ONE_CYCLE_FINAL_FRACTION = 1 / 250_000
_UNKNOWN_TOTAL_STEPS = 1e12

_MIN_WARMUP_SEQ_LEN = 32
_MAX_SEQ_LEN_DOUBLINGS = 3


def lr_factor(optim: ResolvedOptim, step: int, progress: float, next_progress: float) -> float:
    """The learning rate over its peak, for the step that follows `step` earlier ones.

    That step takes the run from `progress` to `next_progress`. The warm-up counts steps, and the decay follows the
    progress, so that it ends with the run whatever sets the length.
    """
    # Exact for a fixed length, and otherwise the present estimate.
    total_steps = (step + 1) / next_progress if next_progress else _UNKNOWN_TOTAL_STEPS
    warmup_steps = optim.warmup_length(total_steps)
    final = optim.final_lr_fraction
    if optim.schedule == "onecycle":
        if step < warmup_steps - 1:
            return _cosine(_ONE_CYCLE_INITIAL_FRACTION, 1, step / (warmup_steps - 1))
        return _cosine(1, final, (step + 1 - warmup_steps) / max(total_steps - warmup_steps, 1))

    warmup = min(1.0, (step + 1) / warmup_steps) if warmup_steps else 1.0
    if optim.schedule == "wsd":
        return min(warmup, final + (1 - final) * _wsd_decay(optim, progress, next_progress))
    if optim.schedule == "constant" or step < warmup_steps:
        return warmup
    warmup_progress = warmup_steps / total_steps
    decayed = max(0.0, progress - warmup_progress) / max(1 - warmup_progress, 1e-12)
    if optim.schedule == "cosine":
        return _cosine(1, final, decayed)
    return 1 - (1 - final) * decayed


def _cosine(start: float, end: float, fraction: float) -> float:
    return end + (start - end) * (1 + math.cos(math.pi * min(1.0, fraction))) / 2


def _wsd_decay(optim: ResolvedOptim, progress: float, next_progress: float) -> float:
    """Warmup-stable-decay (Hu et al., 2024, arXiv 2404.06395): 1 until the decay starts, then down to 0."""
    if optim.decay_fraction == 0:
        return 1.0
    left = min(1.0, (1 - progress) / optim.decay_fraction)
    if optim.decay_power >= 1:
        return left**optim.decay_power
    # A root stays high until the very end. It is taken one step ahead, so that the last step is still small.
    left_after_step = min(1.0, max(0.0, (1 - next_progress) / optim.decay_fraction))
    return max(left, left_after_step**optim.decay_power)


def warmup_seq_len(train: ResolvedTrain, progress: float) -> int:
    """Sequence-length warm-up (after Press et al., 2020, arXiv 2012.15832). Here the length doubles at even intervals.

    The trainer splits each sequence to this length, so a step keeps all of its targets.
    """
    if progress >= train.context_warmup:
        return train.seq_len
    shortest, doublings = train.seq_len, 0
    while doublings < _MAX_SEQ_LEN_DOUBLINGS and shortest % 2 == 0 and shortest // 2 >= _MIN_WARMUP_SEQ_LEN:
        shortest //= 2
        doublings += 1
    return shortest * 2 ** int(doublings * progress / train.context_warmup)
