"""Progress and notices, on stderr. Of several ranks, only the first speaks."""

import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_PLAIN_LINE_SECONDS = 10.0
_muted = False


def mute(muted: bool) -> None:
    global _muted
    _muted = muted


def printable(text: str) -> str:
    """Spell out control characters, so that a user's text cannot drive the terminal."""
    return _CONTROL.sub(lambda match: ascii(match.group())[1:-1], text)


def say(text: str) -> None:
    if not _muted:
        print(printable(text), file=sys.stderr, flush=True)


def warn(text: str) -> None:
    say(f"Warning: {text}")


def count(number: float) -> str:
    """1234567 as 1.23M."""
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if number >= size * 0.9995:
            return f"{number / size:.3g}{suffix}"
    return f"{number:.3g}"


def size(number: float) -> str:
    """A number of bytes, in decimal units."""
    for unit, suffix in ((1e12, "TB"), (1e9, "GB"), (1e6, "MB"), (1e3, "kB")):
        if number >= unit * 0.9995:
            return f"{number / unit:.3g} {suffix}"
    return f"{number:.0f} B"


def duration(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours >= 48:
        return f"{hours // 24}d {hours % 24}h"
    return f"{hours}h {minutes:02}m" if hours else f"{minutes}m {rest:02}s" if minutes else f"{rest}s"


def format_choice(key: str, value: object, reason: str) -> str:
    """One line of the table of automatic choices: the key, its value, and why it was chosen."""
    setting = f"{key} = {_format_value(value)}"
    return f"  {setting:<40} {reason}"


def _format_value(value: object) -> str:
    """A config value as it would be typed on the command line. Inline JSON is too long for a table."""
    if isinstance(value, list | tuple):
        return ",".join(_format_value(item) for item in value)
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, str):
        if value.startswith("{"):
            return "{...}"
        is_one_word = value.split() == [value]
        return value if is_one_word else repr(value)
    return str(value)


class Progress(Protocol):
    def __call__(self, fraction: float | None, detail: str) -> None:
        """Show the share done (None where the total is unknown) and a few words."""


class _TimeLeft:
    """Extrapolates from the first report, which for a resumed task is not at zero."""

    def __init__(self) -> None:
        self.first: tuple[float, float] | None = None

    def __call__(self, fraction: float | None) -> str:
        if fraction is None or fraction >= 1:
            return ""
        now = time.monotonic()
        began, start = self.first = self.first or (now, fraction)
        if fraction <= start:
            return ""
        return f"  {duration((now - began) * (1 - fraction) / (fraction - start))} left"


@contextmanager
def progress(label: str) -> Iterator[Progress]:
    """A bar on a terminal; elsewhere a plain line now and then, and the last one."""
    left = _TimeLeft()
    if sys.stderr.isatty() and not _muted:
        from rich.console import Console
        from rich.progress import BarColumn, TaskProgressColumn, TextColumn
        from rich.progress import Progress as Bar

        columns = (
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=12),
            TaskProgressColumn(),
            TextColumn("{task.fields[detail]}", markup=False),
        )
        with Bar(*columns, console=Console(stderr=True), refresh_per_second=2, redirect_stdout=False) as bar:
            task = bar.add_task(printable(label), total=None, detail="")
            yield lambda fraction, detail: bar.update(
                task,
                total=None if fraction is None else 1,
                completed=fraction or 0,
                detail=printable(detail) + left(fraction),
            )
        return

    due, unsaid = time.monotonic() + 2, ""

    def show(fraction: float | None, detail: str) -> None:
        nonlocal due, unsaid
        unsaid = f"{label}{'' if fraction is None else f' {fraction:4.0%}'}  {detail}{left(fraction)}"
        if time.monotonic() >= due:
            say(unsaid)
            due, unsaid = time.monotonic() + _PLAIN_LINE_SECONDS, ""

    yield show
    if unsaid:
        say(unsaid)
