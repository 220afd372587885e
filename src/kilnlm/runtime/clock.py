"""The time since the command began, which `budget` and `train.time_limit` count from."""

import os
import time

STARTED_VARIABLE = "KILNLM_STARTED"
"""The command's start in Unix time. The command line sets it, and the launcher passes it on to its ranks."""

_started = time.time()


def start() -> None:
    """Count from now, unless the command line or the launcher has given an earlier start."""
    global _started
    _started = float(os.environ.get(STARTED_VARIABLE) or time.time())


def started() -> float:
    return _started


def elapsed() -> float:
    return time.time() - _started
