"""Notices about a source, said once however often it is listed or read."""

from collections.abc import Sequence
from functools import cache

from kilnlm.runtime import console


@cache
def say_once(text: str) -> None:
    console.say(text)


def some(names: Sequence[object], most: int = 3) -> str:
    """The first few names, and the number of the others."""
    shown = ", ".join(str(name)[:200] for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def say_files(verb: str, kind: str, names: Sequence[object]) -> None:
    """Such as `Skipped 2 hidden files: a, b`. `kind` has {} where its plural ends."""
    if names:
        say_once(f"{verb} {len(names):,} {kind.format('s' * (len(names) > 1))}: {some(names)}")
