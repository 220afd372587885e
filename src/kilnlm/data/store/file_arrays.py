"""One-dimensional arrays that are read from their files on demand.

They use `pread` where Megatron and nanoGPT use a memory map. Mapped pages count towards the resident memory
of the process, which would then grow with every token that it has read.
"""

import threading
from dataclasses import dataclass, replace
from io import FileIO
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from kilnlm.runtime.errors import UserError
from kilnlm.runtime.system.file_system import read_at

_MAX_OPEN_FILES = 64  # well below the lowest usual limit on descriptors, 256 on macOS
_SEARCH_BLOCK_ENTRIES = 512  # 4 KiB of int64: one page per step of a search


class FilePool:
    """Reads from any number of files through a bounded number of descriptors. Thread-safe."""

    def __init__(self) -> None:
        self._files: dict[str, FileIO] = {}
        self._lock = threading.Lock()

    def read(self, path: str, offset: int, size: int) -> bytes:
        with self._lock:
            try:
                if path not in self._files:
                    self._open(path)
                data = read_at(self._files[path], offset, size)
            except OSError as error:
                raise UserError(f"Cannot read {path}: {error.strerror}. Restore the file.") from None
        if len(data) < size:
            raise UserError(f"{path} ends early: it was cut short or has changed. Restore the file.")
        return data

    def close(self) -> None:
        with self._lock:
            while self._files:
                _, file = self._files.popitem()
                file.close()

    def _open(self, path: str) -> None:
        if len(self._files) >= _MAX_OPEN_FILES:
            oldest = next(iter(self._files))
            self._files.pop(oldest).close()
        self._files[path] = FileIO(path)


@dataclass(frozen=True)
class FileArray:
    """`length` values of `dtype`, starting `byte_offset` bytes into a file."""

    file_pool: FilePool
    path: str
    byte_offset: int
    dtype: np.dtype[Any]
    length: int

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> int:
        return int(self.read(index, index + 1)[0])

    def read(self, start: int, stop: int) -> NDArray[Any]:
        """As `array[start:stop]`: `stop` may lie past the end."""
        itemsize = self.dtype.itemsize
        count = min(stop, self.length) - start
        data = self.file_pool.read(self.path, self.byte_offset + start * itemsize, count * itemsize)
        return np.frombuffer(data, self.dtype)

    def slice(self, start: int, stop: int) -> Self:
        """A view, which reads nothing."""
        return replace(self, byte_offset=self.byte_offset + start * self.dtype.itemsize, length=stop - start)

    def bisect_right(self, value: int, guessed_fraction: float) -> int:
        """How many entries of a sorted array are at most `value`.

        A binary search that reads a block at each step. The first block lies `guessed_fraction` of the way
        through the array, so a good guess takes one read.
        """
        low, high = 0, self.length
        probe = int(guessed_fraction * self.length)
        while low < high:
            start = max(low, min(probe, high) - _SEARCH_BLOCK_ENTRIES // 2)
            block = self.read(start, min(high, start + _SEARCH_BLOCK_ENTRIES))
            at_most_value = int(block.searchsorted(value, "right"))
            if at_most_value > 0:
                low = start + at_most_value
            if at_most_value < len(block):
                high = start + at_most_value
            probe = (low + high) // 2
        return low
