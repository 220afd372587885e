"""A run's JSON Lines logs (metrics, events, samples), readable while the run writes and after it is killed."""

import json
import math
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import orjson

from kilnlm.runtime.files import atomic_file, flush

Row = dict[str, Any]


class JsonLines:
    def __init__(self, path: Path) -> None:
        self.path = path

    def append(self, row: Row) -> None:
        line = json.dumps({key: _null_if_not_finite(value) for key, value in row.items()})
        with self.path.open("a", encoding="utf-8") as file:
            file.write(line + "\n")

    def flush(self) -> None:
        """Push what was appended to the disk (fsync)."""
        if self.path.exists():
            flush(self.path)

    def __iter__(self) -> Iterator[Row]:
        return (row for _, row in self._read_lines())

    def last(self) -> Row:
        """Empty if nothing was logged."""
        tail = deque(self, maxlen=1)
        return tail[0] if tail else {}

    def keep(self, wanted: Callable[[Row], bool]) -> None:
        """Rewrite the file with the wanted rows alone, and without a truncated last line."""
        with atomic_file(self.path) as file:
            file.writelines(line.rstrip(b"\n") + b"\n" for line, row in self._read_lines() if wanted(row))

    def _read_lines(self) -> Iterator[tuple[bytes, Row]]:
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            for line in file:
                try:
                    row = orjson.loads(line)
                except orjson.JSONDecodeError:
                    continue  # truncated by a kill, or still being written
                if isinstance(row, dict):
                    yield line, row


def _null_if_not_finite(value: object) -> object:
    """JSON has no NaN or infinity."""
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
