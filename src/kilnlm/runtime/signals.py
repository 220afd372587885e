"""Graceful shutdown: Ctrl-C, SIGTERM and SIGUSR1 as a request to save a checkpoint and stop."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

_STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGUSR1")  # by name, as Windows lacks the last
_STDERR = 2


@dataclass
class StopRequest:
    reason: str | None = None
    """The name of the signal, once one has come."""


@contextmanager
def stop_requests() -> Iterator[StopRequest]:
    """Record a signal for the loop to act on. A second Ctrl-C interrupts at once."""
    request = StopRequest()

    def handle(number: int, _: FrameType | None) -> None:
        if request.reason and number == signal.SIGINT:
            raise KeyboardInterrupt
        if not request.reason and os.environ.get("RANK", "0") == "0":
            # Not `print`: the signal may have interrupted another write to the buffered stream.
            os.write(_STDERR, b"\nSaving after this step, then stopping. Ctrl-C again stops at once.\n")
        request.reason = signal.Signals(number).name

    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():  # no other thread may set a handler
        for name in _STOP_SIGNALS:
            if hasattr(signal, name):
                number = getattr(signal, name)
                previous_handlers[number] = signal.signal(number, handle)
    try:
        yield request
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
