"""Arrays that stay in their files. There is no memory map, so what has been read is not held."""

import os
import threading
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from kilnlm.runtime.errors import UserError

_MOST_OPEN = 64
_SEARCH_BLOCK = 512


class OpenFiles:
    """Reads from any number of files through a few descriptors. Thread-safe."""

    def __init__(self) -> None:
        self._descriptors: dict[str, int] = {}
        self._lock = threading.Lock()

    def read(self, path: str, offset: int, size: int) -> bytes:
        with self._lock:
            try:
                if path not in self._descriptors:
                    if len(self._descriptors) >= _MOST_OPEN:
                        os.close(self._descriptors.pop(next(iter(self._descriptors))))
                    self._descriptors[path] = os.open(path, os.O_RDONLY)
                data = os.pread(self._descriptors[path], size, offset)
            except OSError as error:
                raise UserError(f"Cannot read {path}: {error.strerror}. Restore the file.") from None
        if len(data) < size:
            raise UserError(f"{path} ends early: it was cut short or has changed. Restore the file.")
        return data

    def close(self) -> None:
        with self._lock:
            while self._descriptors:
                os.close(self._descriptors.popitem()[1])


@dataclass(frozen=True)
class Column:
    files: OpenFiles
    path: str
    offset: int
    dtype: np.dtype[Any]
    count: int

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: int) -> int:
        return int(self.read(index, index + 1)[0])

    def read(self, start: int, stop: int) -> NDArray[Any]:
        width = self.dtype.itemsize
        size = (min(stop, self.count) - start) * width
        return np.frombuffer(self.files.read(self.path, self.offset + start * width, size), self.dtype)

    def cut(self, start: int, stop: int) -> Self:
        return replace(self, offset=self.offset + start * self.dtype.itemsize, count=stop - start)

    def rank(self, value: int, near: float) -> int:
        """How many entries of a sorted column are at most `value`. `near` guesses that, as a share."""
        low, high, middle = 0, self.count, int(near * self.count)
        while low < high:
            start = max(low, min(middle, high) - _SEARCH_BLOCK // 2)
            block = self.read(start, min(high, start + _SEARCH_BLOCK))
            below = int(block.searchsorted(value, "right"))
            if below > 0:
                low = start + below
            if below < len(block):
                high = start + below
            middle = (low + high) // 2
        return low
