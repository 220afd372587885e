"""When something is due, and how long it takes to save and leave."""

import math
import os
import timeit

from kilnlm.config.values import parse_duration
from kilnlm.runtime import clock

# The end of a job is mostly Python. It takes about as long as this many runs of the sample below.
_SHUTDOWN_IN_SAMPLES = 1000
_TYPICAL_DISK_BYTES_PER_SECOND = 200e6

# A time limit is a hard one, so its margins are wide.
_SLOW_DISK_BYTES_PER_SECOND = 100e6
_MARGIN_FRACTION = 0.02
_MAX_MARGIN_SECONDS = 60
_EXIT_SECONDS = 1
_SLOW_STEP_MEMORY = 0.9  # how slowly one slow step is forgotten

# Work that takes this much longer than it did before was paused: by SIGSTOP, by a laptop's sleep, by a stalled disk.
_PAUSE_FACTOR = 4
_MIN_PAUSE_SECONDS = 0.5


def longest_without_pause(usual_seconds: float) -> float:
    """The most that work of this usual length is taken to need. Time beyond it says nothing of the next time."""
    return _PAUSE_FACTOR * usual_seconds + _MIN_PAUSE_SECONDS


class IntervalTimer:
    """Every so many steps, or so much time. Give it rank 0's clock, so that all ranks decide alike."""

    def __init__(self, interval: int | str) -> None:
        self._interval = interval
        self._seconds = parse_duration(interval) if isinstance(interval, str) else math.inf
        self._last_time: float | None = None

    def is_due(self, step: int, now: float) -> bool:
        if isinstance(self._interval, int):
            return step % self._interval == 0
        if self._last_time is None:
            self._last_time = now
        if now - self._last_time < self._seconds:
            return False
        self._last_time = now
        return True


def shutdown_seconds(checkpoint_bytes: int) -> float:
    """From the last evaluation to the exit: the checkpoint, the export, the report and Python's own shutdown."""

    def sample() -> int:
        return sum(len(str(number)) for number in range(10_000))

    fastest = min(timeit.repeat(sample, number=1, repeat=20))  # steady even on a noisy machine
    return _SHUTDOWN_IN_SAMPLES * fastest + checkpoint_bytes / _TYPICAL_DISK_BYTES_PER_SECOND


class Deadline:
    """`train.time_limit`, or the end of the Slurm job, less the time to save a checkpoint and leave."""

    def __init__(self, time_limit: str | None, checkpoint_bytes: int) -> None:
        limit = parse_duration(time_limit) if time_limit else math.inf
        slurm_end = os.environ.get("SLURM_JOB_END_TIME", "")
        if slurm_end.isdigit():
            limit = min(limit, int(slurm_end) - clock.started())
        margin = min(_MARGIN_FRACTION * limit, _MAX_MARGIN_SECONDS) + _EXIT_SECONDS
        self._last_moment = limit - margin - checkpoint_bytes / _SLOW_DISK_BYTES_PER_SECOND
        self._last_asked = clock.elapsed()
        self._longest_interval = 0.0
        self._step_seconds = 0.0

    def is_near(self) -> bool:
        """Asked before each step: whether there is time for this step, but not for one more."""
        now = clock.elapsed()
        interval = now - self._last_asked
        self._last_asked = now
        # One long interval may be a pause. It counts in full once another like it follows.
        step_seconds = min(interval, longest_without_pause(self._longest_interval))
        self._longest_interval = max(interval, _SLOW_STEP_MEMORY * self._longest_interval)
        self._step_seconds = max(step_seconds, _SLOW_STEP_MEMORY * self._step_seconds)
        return now + 2 * self._step_seconds > self._last_moment
