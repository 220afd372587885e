"""Ctrl-C, SIGTERM and SIGUSR1 as a request to save and stop."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType


@dataclass
class StopRequest:
    reason: str | None = None


@contextmanager
def stop_requests() -> Iterator[StopRequest]:
    """Note the first signal for the loop to act on. A second Ctrl-C interrupts at once."""
    request = StopRequest()

    def note(number: int, _: FrameType | None) -> None:
        if request.reason is None and os.environ.get("RANK", "0") == "0":
            os.write(2, b"\nSaving after this step, then stopping. Ctrl-C again stops at once.\n")
        elif request.reason and number == signal.SIGINT:
            raise KeyboardInterrupt
        request.reason = signal.Signals(number).name

    names = ("SIGINT", "SIGTERM", "SIGUSR1") if threading.current_thread() is threading.main_thread() else ()
    numbers = [getattr(signal, name) for name in names if hasattr(signal, name)]
    before = {number: signal.signal(number, note) for number in numbers}
    try:
        yield request
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
