"""Notices and errors that several readers share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from kilnlm.runtime import notices
from kilnlm.runtime.errors import UserError


def abbreviate(names: Sequence[object], limit: int = 3) -> str:
    shown = ", ".join(str(name)[:200] for name in names[:limit])
    return shown if len(names) <= limit else f"{shown} and {len(names) - limit:,} more"


def say_files(verb: str, kind: str, names: Sequence[object]) -> None:
    """Such as `Skipped 2 hidden files: a, b`. `kind` has {} where the plural's s goes."""
    if names:
        plural = "s" if len(names) > 1 else ""
        notices.note(f"{verb} {len(names):,} {kind.format(plural)}: {abbreviate(names)}")


@contextmanager
def explain_os_errors(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = error.strerror or error
        raise UserError(f"Cannot read {error.filename or name}: {reason}. Check the path.") from None
