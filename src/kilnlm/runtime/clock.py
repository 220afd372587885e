"""When the command began, for limits that count from there."""

import os
import time

STARTED = "KILNLM_STARTED"
_started = time.time()


def start(at: float | None = None) -> None:
    global _started
    _started = float(os.environ.get(STARTED) or at or time.time())


def started() -> float:
    return _started


def elapsed() -> float:
    return time.time() - _started
