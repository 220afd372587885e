"""Graceful shutdown: a signal that would end the process becomes a request to save a checkpoint and stop."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import FrameType

from kilnlm.runtime.system.terminal import on_window_close

# By name, as Windows and macOS lack some.
_STOP_SIGNALS = ("SIGINT", "SIGTERM", "SIGUSR1")
# A closed terminal, Ctrl-\, Ctrl-Break, and the warnings of LSF, Grid Engine and `ulimit -t`. These are left alone
# where they are ignored, as under nohup, or where the calling program has a use for them.
_OTHER_FATAL_SIGNALS = ("SIGHUP", "SIGQUIT", "SIGBREAK", "SIGUSR2", "SIGXCPU", "SIGALRM", "SIGPWR")
# `timeout` and other wrappers signal both their child and its group, so one Ctrl-C may arrive twice.
_SAME_KEYPRESS_SECONDS = 0.1
_STDERR = 2


@dataclass
class StopRequest:
    reason: str | None = None
    """The name of the first signal, once one has come."""


@contextmanager
def stop_requests() -> Iterator[StopRequest]:
    """Record a signal for the loop to act on. A second Ctrl-C interrupts at once."""
    request = StopRequest()
    requested_at = 0.0

    def handle(number: int, _: FrameType | None) -> None:
        nonlocal requested_at
        if request.reason:
            if number == signal.SIGINT and time.monotonic() - requested_at > _SAME_KEYPRESS_SECONDS:
                raise KeyboardInterrupt
            return
        request.reason = signal.Signals(number).name
        requested_at = time.monotonic()
        if os.environ.get("RANK", "0") == "0" and sys.stderr is not None:
            # Not `print`: the signal may have interrupted another write to the buffered stream.
            with suppress(OSError):  # the same signal may have ended the terminal, or `tee`
                os.write(_STDERR, b"\nSaving after this step, then stopping. Ctrl-C again stops at once.\n")

    def handle_window_close() -> None:
        request.reason = request.reason or "a closed window"

    with _handled_by(handle), on_window_close(handle_window_close):
        yield request


@contextmanager
def signals_as_interrupts() -> Iterator[None]:
    """Raise KeyboardInterrupt for any of those signals, so that a draft is removed on the way out."""
    with _handled_by(signal.default_int_handler):
        yield


@contextmanager
def _handled_by(handler: Callable[[int, FrameType | None], object]) -> Iterator[None]:
    previous_handlers = {}
    if threading.current_thread() is threading.main_thread():  # no other thread may set a handler
        for name in (*_STOP_SIGNALS, *_OTHER_FATAL_SIGNALS):
            number = getattr(signal, name, None)
            if number and (name in _STOP_SIGNALS or signal.getsignal(number) == signal.SIG_DFL):
                previous_handlers[number] = signal.signal(number, handler)
    try:
        yield
    finally:
        for number, previous in previous_handlers.items():
            signal.signal(number, previous)
