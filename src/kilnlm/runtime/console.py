"""Notices and progress on stderr, and numbers formatted for people. All ranks but rank 0 are muted."""

import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any, Protocol, TextIO, cast

# Control characters other than tab and newline, bidirectional overrides, and lone surrogates.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")

_COUNT_UNITS = ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k"))
_BYTE_UNITS = ((1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB"))
_ROUNDS_UP_TO_ONE = 0.9995  # at three significant digits, so that 999,600 is 1M and not 1e+03k

_FIRST_PROGRESS_LINE_SECONDS = 2.0
_PROGRESS_LINE_INTERVAL_SECONDS = 10.0

VERBOSITY_VARIABLE = "KILNLM_VERBOSITY"
"""How the launcher passes `quiet` or `verbose` on to its ranks."""

_muted = False
_verbosity = os.environ.get(VERBOSITY_VARIABLE, "")


def mute(muted: bool) -> None:
    global _muted
    _muted = muted


def verbosity() -> str:
    return _verbosity


@contextmanager
def showing(*, quiet: bool = False, verbose: bool = False) -> Iterator[None]:
    """`quiet` leaves only warnings. `verbose` adds the reason for every automatic choice."""
    global _verbosity
    before = _verbosity
    _verbosity = "quiet" if quiet else "verbose" if verbose else before
    try:
        yield
    finally:
        _verbosity = before


def printable(text: str) -> str:
    """Escape control characters, so that a user's text cannot drive the terminal."""
    return _UNPRINTABLE.sub(lambda match: match.group().encode("unicode_escape").decode(), text)


class LossyStream:
    """Drops what cannot be written, as to a closed pipe or terminal, or a full disk: lost output must not end a run."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        self._try("write", text)
        return len(text)

    def flush(self) -> None:
        self._try("flush")

    def isatty(self) -> bool:
        return bool(self._try("isatty"))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _try(self, method: str, *arguments: str) -> Any:
        with suppress(OSError, ValueError):  # the latter from a stream that was closed
            return getattr(self._stream, method)(*arguments) if self._stream else None
        return None


def lossy(stream: TextIO | None) -> TextIO:
    return cast(TextIO, LossyStream(stream))


def say(text: str) -> None:
    if _verbosity != "quiet":
        say_always(text)


def say_always(text: str) -> None:
    if not _muted:
        print(printable(text), file=lossy(sys.stderr), flush=True)


def warn(text: str) -> None:
    say_always(f"Warning: {text}")


def format_count(number: float) -> str:
    """1234567 as 1.23M."""
    for unit, suffix in _COUNT_UNITS:
        if number >= unit * _ROUNDS_UP_TO_ONE:
            return f"{number / unit:.3g}{suffix}"
    return f"{number:.3g}"


def format_bytes(number: float) -> str:
    """A number of bytes, in decimal units: 1234567 as 1.23 MB."""
    for unit, suffix in _BYTE_UNITS:
        if number >= unit * _ROUNDS_UP_TO_ONE:
            return f"{number / unit:.3g} {suffix}"
    return f"{number:.0f} B"


def format_duration(seconds: float) -> str:
    """In the two largest units: 3725 as 1h 02m."""
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days = hours // 24
    if days >= 2:
        return f"{days}d {hours % 24}h"
    if hours:
        return f"{hours}h {minutes:02}m"
    if minutes:
        return f"{minutes}m {seconds:02}s"
    return f"{seconds}s"


def format_choice(key: str, value: object, reason: str) -> str:
    """One line of the table of automatic choices: the key, its value, and why it was chosen."""
    setting = f"{key} = {format_value(value)}"
    return f"  {setting:<40} {reason}"


def format_value(value: object) -> str:
    """A config value as it would be typed on the command line. Inline JSON is too long for a table."""
    if isinstance(value, list | tuple):
        return ",".join(format_value(item) for item in value)
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str):
        if value.startswith("{"):
            return "{...}"
        is_one_word = value.split() == [value]
        return value if is_one_word else repr(value)
    if isinstance(value, float):
        return str(float(f"{value:.6g}"))
    return str(value)


class Progress(Protocol):
    def __call__(self, fraction: float | None, detail: str) -> None:
        """Show the fraction done (None where the total is unknown) and a few words."""


def progress(label: str) -> AbstractContextManager[Progress]:
    """A progress bar on a terminal; in a log, a plain line now and then."""
    if lossy(sys.stderr).isatty() and not _muted and _verbosity != "quiet":
        return _progress_bar(label)
    return _progress_lines(label)


class _TimeLeft:
    """The ETA, extrapolated from the first report, which for a resumed task is not at zero."""

    def __init__(self) -> None:
        self.first_time: float | None = None
        self.first_fraction = 0.0

    def format(self, fraction: float | None) -> str:
        if fraction is None or fraction >= 1:
            return ""
        now = time.monotonic()
        if self.first_time is None:
            self.first_time = now
            self.first_fraction = fraction
        done = fraction - self.first_fraction
        if done <= 0:
            return ""
        seconds_left = (now - self.first_time) * (1 - fraction) / done
        return f"  {format_duration(seconds_left)} left"


@contextmanager
def _progress_bar(label: str) -> Iterator[Progress]:
    import rich.console
    import rich.progress

    bar = rich.progress.Progress(
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(bar_width=12),
        rich.progress.TaskProgressColumn(),
        rich.progress.TextColumn("{task.fields[detail]}", markup=False),
        console=rich.console.Console(file=lossy(sys.stderr)),
        refresh_per_second=2,
        redirect_stdout=False,  # results must not be moved to stderr
    )
    time_left = _TimeLeft()
    with bar:
        task = bar.add_task(printable(label), total=None, detail="")

        def show(fraction: float | None, detail: str) -> None:
            total = None if fraction is None else 1
            detail = printable(detail) + time_left.format(fraction)
            bar.update(task, total=total, completed=fraction or 0, detail=detail)

        yield show


@contextmanager
def _progress_lines(label: str) -> Iterator[Progress]:
    """The last report is always printed, however short the task."""
    time_left = _TimeLeft()
    next_line_at = time.monotonic() + _FIRST_PROGRESS_LINE_SECONDS
    pending_line = ""

    def show(fraction: float | None, detail: str) -> None:
        nonlocal next_line_at, pending_line
        percent = "" if fraction is None else f" {fraction:4.0%}"
        pending_line = f"{label}{percent}  {detail}{time_left.format(fraction)}"
        if time.monotonic() >= next_line_at:
            say(pending_line)
            pending_line = ""
            next_line_at = time.monotonic() + _PROGRESS_LINE_INTERVAL_SECONDS

    yield show
    if pending_line:
        say(pending_line)
