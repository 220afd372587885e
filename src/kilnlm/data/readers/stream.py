"""Any text file as UTF-8 with plain newlines, which knows how much of the stored file it has used."""

import codecs
import io
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import IO, Any

from kilnlm.data.readers.compression import CHUNK, chunks
from kilnlm.runtime.errors import UserError

HEAD = 1 << 16

_MARKS = {  # UTF-32's first, as one of them starts like UTF-16's
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
_PLAIN_ASCII = frozenset(map(chr, range(32, 127))) | frozenset("\t\r\n")

# What an encoding cannot decode becomes a byte that UTF-8 forbids, so all damage looks alike downstream.
_SPOIL = "kilnlm-spoil"
codecs.register_error(
    _SPOIL,
    lambda error: (b"\xff" if isinstance(error, UnicodeEncodeError) else "\udcff", error.end),  # type: ignore[attr-defined]
)


def _encoding(start: bytes, declared: str | None) -> tuple[str, bytes]:
    """The encoding, and the byte-order mark that showed it."""
    try:
        "a".encode(declared or "utf-8")
    except (LookupError, ValueError):
        raise UserError(
            f"data.encoding is {declared!r}, which is not a text encoding. Use a name such as cp1252."
        ) from None
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding, mark
    if b"\0" in start[:1024]:
        for encoding in list(_MARKS.values())[:-1]:
            text = start[:1024].decode(encoding, "replace")
            if sum(map(_PLAIN_ASCII.__contains__, text)) > 0.8 * len(text):
                return encoding, b""
    encoding = codecs.lookup(declared or "utf-8").name
    return {"utf-16": "utf-16-le", "utf-32": "utf-32-le", "utf-8-sig": "utf-8"}.get(encoding, encoding), b""


def _normalised(source: Iterable[tuple[bytes, int]], encoding: str, size: int) -> Iterator[tuple[bytes, int]]:
    decoder = codecs.getincrementaldecoder(encoding)(_SPOIL)
    carried, returns_end_lines = b"", None  # as on a classic Mac
    for data, used in chain(source, [(b"", size)]):
        last = not data
        if encoding != "utf-8":
            data = decoder.decode(data, last).encode(errors=_SPOIL)
        data, carried = carried + data, b""
        if returns_end_lines is None:
            returns_end_lines = b"\r" in data and data.count(b"\r") - data.count(b"\r\n") > data.count(b"\n")
        if b"\r" in data:
            if data.endswith(b"\r") and not last:
                data, carried = data[:-1], b"\r"
            data = data.replace(b"\r\n", b"\n")
            if returns_end_lines:
                data = data.replace(b"\r", b"\n")
        if data:
            yield data, used


class _Joined(io.RawIOBase):
    """Chunks as one stream, noting how far into the stored file each ends."""

    def __init__(self, source: Iterator[tuple[bytes, int]]) -> None:
        self.source, self.rest = source, memoryview(b"")
        self.ends, self.stored_ends = array("q", [0]), array("q", [0])

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.ends[-1] - len(self.rest)

    def readinto(self, buffer: Any) -> int:
        if not self.rest and (chunk := next(self.source, None)):
            self.rest = memoryview(chunk[0])
            self.ends.append(self.ends[-1] + len(self.rest))
            self.stored_ends.append(chunk[1])
        count = min(len(buffer), len(self.rest))
        buffer[:count], self.rest = self.rest[:count], self.rest[count:]
        return count


class TextStream:
    def __init__(self, file: IO[bytes], name: str, size: int, encoding: str | None) -> None:
        source = chunks(file, name)
        start, used = next(source, (b"", 0))
        self.magic = start[:8]
        encoding, mark = _encoding(start, encoding)
        self._size = size
        self._joined = _Joined(_normalised(chain([(start[len(mark) :], used)], source), encoding, size))
        self._buffered = io.BufferedReader(self._joined, CHUNK)
        self.read, self.readline = self._buffered.read, self._buffered.readline
        self.head = self._buffered.peek(HEAD)[:HEAD]
        self.held = 0
        """Bytes that a reader has taken and not handed on yet."""

    def tell(self) -> int:
        return self._buffered.tell() - self.held

    def fraction(self) -> float:
        """The share of the stored file behind what has been handed on, taken as even within a chunk."""
        ends, stored = self._joined.ends, self._joined.stored_ends
        if (offset := self.tell()) <= 0:
            return 0.0
        i = bisect_left(ends, offset)
        within = (offset - ends[i - 1]) / (ends[i] - ends[i - 1])
        return (stored[i - 1] + within * (stored[i] - stored[i - 1])) / max(self._size, 1)
