"""What the code under test has asked of the device."""

import sys
import threading
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple


class Sync(NamedTuple):
    """The host waited for the device."""

    what: str
    where: str
    """`file.py:function` of the nearest caller outside torch."""


class Transfer(NamedTuple):
    to: str
    """`device` or `host`."""
    nbytes: int
    blocking: bool
    """If so, it is among the syncs too."""
    pinned: bool
    stream: int
    where: str


@dataclass
class Record:
    syncs: list[Sync] = field(default_factory=list)
    transfers: list[Transfer] = field(default_factory=list)
    operators: Counter = field(default_factory=Counter)
    """Launches by (operator, the dtypes of its tensors), as in `("mm", ("bfloat16",))`. Views are none."""
    allocations: Counter = field(default_factory=Counter)
    """New tensors by (operator, dtype, shape)."""
    threads: set[str] = field(default_factory=set)
    """The names of the threads that touched the device."""
    streams: Counter = field(default_factory=Counter)
    """Launches by stream. The default stream is 0."""
    stream_waits: list[tuple[int, int]] = field(default_factory=list)
    """(the stream that waits, the stream whose event it waits for)."""

    def dtypes_of(self, *operators):
        return {dtype for name, dtypes in self.operators if name in operators for dtype in dtypes}

    def launches(self, *operators):
        return sum(count for (name, _), count in self.operators.items() if name in operators)

    def summary(self):
        lines = [f"{self.operators.total()} launches, from {sorted(self.threads)}; host syncs:"]
        lines += [
            f"{count:6} {what} in {where}" for (what, where), count in Counter(self.syncs).most_common()
        ]
        return "\n".join(lines)


open_records: list[Record] = []


@contextmanager
def recording():
    """In the stand-in's process: the record of a block. Blocks may nest."""
    record = Record()
    open_records.append(record)
    try:
        yield record
    finally:
        open_records[:] = [other for other in open_records if other is not record]


def note_thread():
    for record in open_records:
        record.threads.add(threading.current_thread().name)


def caller():
    frame = sys._getframe()
    while frame.f_back and _passes_calls_on(frame):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_code.co_name}"


def _passes_calls_on(frame):
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return (
        package in ("torch", "stand_in", "contextlib", "weakref")
        or frame.f_code.co_name == "__torch_function__"
    )
