"""A run's JSON Lines logs (metrics, events, samples), readable while the run writes and after it is killed."""

import json
import math
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import orjson

from kilnlm.runtime import console
from kilnlm.runtime.files import atomic_file, flush

Row = dict[str, Any]


class JsonLines:
    """Every row has a `step`. Lines that are damaged, or fail `is_valid`, are passed over."""

    def __init__(self, path: Path, is_valid: Callable[[Row], bool] = bool) -> None:
        self.path = path
        self._is_valid = is_valid

    def append(self, row: Row) -> None:
        line = json.dumps(non_finite_to_null(row))
        with self.path.open("ab") as file:
            file.write(line.encode() + b"\n")

    def amend_last(self, values: Row) -> None:
        lines = [line for line, row in self._read_lines() if row]
        lines[-1] = json.dumps(non_finite_to_null(orjson.loads(lines[-1]) | values)).encode() + b"\n"
        with atomic_file(self.path) as file:
            file.writelines(lines)

    def flush(self) -> None:
        """Push what was appended to the disk (fsync)."""
        if self.path.exists():
            flush(self.path)

    def __iter__(self) -> Iterator[Row]:
        return (row for _, row in self._read_lines() if row)

    def last(self) -> Row:
        """Empty if nothing was logged."""
        tail = deque(self, maxlen=1)
        return tail[0] if tail else {}

    def keep(self, wanted: Callable[[Row], bool]) -> None:
        """Rewrite the file with the wanted rows alone, and without damaged lines."""
        damaged = 0
        with atomic_file(self.path) as file:
            for line, row in self._read_lines():
                if row is None:
                    damaged += line.endswith(b"\n")  # a last line that a kill cut short is routine
                elif wanted(row):
                    file.write(line.rstrip(b"\n") + b"\n")
        if damaged:
            console.warn(f"Damaged lines were dropped from {self.path}: {damaged:,}.")

    def _read_lines(self) -> Iterator[tuple[bytes, Row | None]]:
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            for line in file:
                try:
                    row = orjson.loads(line)
                except orjson.JSONDecodeError:
                    row = None  # truncated by a kill, or still being written
                has_step = isinstance(row, dict) and type(row.get("step")) is int
                yield line, row if has_step and self._is_valid(row) else None


def non_finite_to_null(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    if isinstance(value, dict):
        return {key: non_finite_to_null(item) for key, item in value.items()}
    if isinstance(value, list):
        return [non_finite_to_null(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
