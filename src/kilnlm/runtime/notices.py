"""What a command has to tell about its input. Each notice is printed once, and a run keeps them for its report."""

import threading
from dataclasses import dataclass
from typing import Literal

from kilnlm.runtime import console


@dataclass(frozen=True)
class Notice:
    level: Literal["note", "warning"]
    """A warning means that the run may learn or report the wrong thing."""
    text: str


_lock = threading.Lock()  # readers run in threads
_notices: dict[Notice, None] = {}  # a set that keeps its order


def start() -> None:
    """At the start of a command, so that a second call in one process is told everything again."""
    with _lock:
        _notices.clear()


def add(notice: Notice) -> None:
    with _lock:
        if notice in _notices:  # a source is listed and read several times in a command
            return
        _notices[notice] = None
    if notice.level == "warning":
        console.warn(notice.text)
    else:
        console.say(notice.text)


def note(text: str) -> None:
    add(Notice("note", text))


def warn(text: str) -> None:
    add(Notice("warning", text))


def collected() -> list[Notice]:
    with _lock:
        return list(_notices)
