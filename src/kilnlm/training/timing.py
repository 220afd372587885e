"""When something is due. The clock is rank 0's, so that all ranks decide alike."""

import math
import os
import timeit

from kilnlm.config.schema import TrainConfig
from kilnlm.config.values import seconds
from kilnlm.runtime import clock

_CLOSING_SAMPLES = 1000


class Every:
    def __init__(self, interval: int | str | None) -> None:
        self.steps = interval if isinstance(interval, int) else None
        self.seconds = seconds(interval) if isinstance(interval, str) else math.inf
        self.last: float | None = None

    def due(self, step: int, now: float) -> bool:
        if self.steps:
            return step % self.steps == 0
        self.last = now if self.last is None else self.last
        if now - self.last < self.seconds:
            return False
        self.last = now
        return True


def closing_seconds(checkpoint_bytes: int) -> float:
    """From the last evaluation to the exit: the save, the export, the report and Python's own shutdown."""
    # Most of it is Python, whose speed this samples. The best of several is steady on a noisy machine.
    sample = min(
        timeit.repeat(lambda: sum(len(str(number)) for number in range(10_000)), number=1, repeat=20)
    )
    return _CLOSING_SAMPLES * sample + checkpoint_bytes / 200e6


class Deadline:
    """`train.time_limit`, or the end of the Slurm job, less the time to take one more step, save and leave."""

    def __init__(self, train: TrainConfig, bytes_to_save: int) -> None:
        limits = [seconds(train.time_limit) if train.time_limit else math.inf]
        if (end := os.environ.get("SLURM_JOB_END_TIME", "")).isdigit():
            limits.append(int(end) - clock.started())
        limit = min(limits)
        self.at = limit - min(0.02 * limit, 60) - 1 - bytes_to_save / 100e6
        self.previous, self.longest_step = clock.elapsed(), 0.0

    def near(self) -> bool:
        """Asked before each step; the step is still taken."""
        now = clock.elapsed()
        self.previous, self.longest_step = now, max(now - self.previous, 0.9 * self.longest_step)
        return now + 2 * self.longest_step > self.at
