"""`metrics.jsonl` and `events.jsonl`: one JSON object a line, readable while a run writes and after it dies."""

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
        finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in row.items()}
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(finite) + "\n")

    def flush(self) -> None:
        if self.path.exists():
            flush(self.path)

    def _lines(self) -> Iterator[tuple[bytes, Row]]:
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            for line in file:
                try:
                    row = orjson.loads(line)
                except orjson.JSONDecodeError:
                    continue  # cut short by a kill
                if isinstance(row, dict):
                    yield line.rstrip(b"\n") + b"\n", row

    def __iter__(self) -> Iterator[Row]:
        return (row for _, row in self._lines())

    def keep(self, wanted: Callable[[Row], bool] = lambda row: True) -> None:
        """Rewrite the file with these rows alone, and without a torn last line."""
        with atomic_file(self.path) as file:
            file.writelines(line for line, row in self._lines() if wanted(row))

    def last(self) -> Row:
        return next(iter(deque(self, maxlen=1)), {})
