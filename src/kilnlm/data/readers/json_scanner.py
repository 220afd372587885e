"""Cuts a stream of JSON into records without parsing it, setting very long strings aside on disk."""

import codecs
import json
import re
import tempfile
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import IO

from kilnlm.data.readers.records import PIECE_CHARS

MAX_RECORD_BYTES = 32 << 20
MAX_DEPTH = 1000

_BETWEEN_RECORDS = re.compile(rb"(?:[\s,\x1e]|\xef\xbb\xbf)*+")
_STRING = rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"'
_WHOLE_STRING = re.compile(_STRING, re.DOTALL)
_UP_TO_BRACKET = re.compile(rb'(?:[^"\[\]{}]++|' + _STRING + rb")*+", re.DOTALL)
_WHOLE_ESCAPES = re.compile(rb'[^"\\]*+(?:\\(?:[^u]|u[0-9a-fA-F]{4})[^"\\]*+)*+')
_WORD = re.compile(rb'.[^\s,"\[\]{}]{0,100}')


class BrokenJson(Exception):
    """The end of the record cannot be found. The message is a few fixed words."""


@dataclass
class LongString:
    file: IO[bytes]
    pieces: list[tuple[int, int, int]] = field(default_factory=list)
    """Each piece's start and size in the file, and the scanner's offset at its end."""


class Scanner:
    """Yields the values at the top level, or the items of those that are arrays."""

    def __init__(self, chunks: Iterable[bytes]) -> None:
        self._chunks = iter(chunks)
        self._buffer, self._at, self._dropped = b"", 0, 0
        self._spool: IO[bytes] | None = None
        self._lines = 1
        self.line = 1
        """The line at which the latest record starts."""
        self.long_strings: dict[str, LongString] = {}
        """The latest record's long strings, by the short ones that stand in their places."""

    @property
    def offset(self) -> int:
        return self._dropped + self._at

    @property
    def taken(self) -> int:
        return self._dropped + len(self._buffer)

    def __iter__(self) -> Iterator[bytes]:
        in_array = False
        try:
            while True:
                self._take(self._end_of(_BETWEEN_RECORDS))
                self.line = self._lines
                if self._at == len(self._buffer):
                    if not self._fill():
                        break
                elif self._buffer[self._at] == ord("]" if in_array else "["):
                    in_array = not in_array
                    self._at += 1
                else:
                    yield self._record()
                    self._forget_long_strings()
        finally:
            self._forget_long_strings()
        if in_array:
            raise BrokenJson("truncated JSON")

    def _forget_long_strings(self) -> None:
        if self._spool:
            self._spool.close()
            self._spool = None
            self.long_strings.clear()

    def _fill(self) -> bool:
        chunk = next(self._chunks, b"")
        self._buffer, self._at, self._dropped = self._buffer[self._at :] + chunk, 0, self.offset
        return bool(chunk)

    def _fill_or_fail(self) -> None:
        if not self._fill():
            raise BrokenJson("truncated JSON")

    def _end_of(self, pattern: re.Pattern[bytes]) -> int:
        match = pattern.match(self._buffer, self._at)
        return match.end() if match else self._at

    def _take(self, end: int) -> bytes:
        data, self._at = self._buffer[self._at : end], end
        self._lines += data.count(b"\n")
        return data

    def _record(self) -> bytes:
        if self._buffer[self._at] == ord('"'):
            return self._string()
        if self._buffer[self._at] not in b"[{":
            if self._end_of(_WORD) == len(self._buffer):
                self._fill()
            return self._take(self._end_of(_WORD))
        record, depth = bytearray(), 0
        while True:
            end = self._end_of(_UP_TO_BRACKET)
            stop = self._buffer[end : end + 1]
            if stop in b'"':  # the buffer ends, inside a string or not
                record += self._take(end)
                if stop:
                    record += self._string()
                else:
                    self._fill_or_fail()
            else:
                record += self._take(end + 1)
                depth += 1 if stop in b"[{" else -1
                if depth == 0:
                    return bytes(record)
            if depth > MAX_DEPTH:
                raise BrokenJson(f"JSON nested over {MAX_DEPTH} deep")
            if len(record) > MAX_RECORD_BYTES:
                raise BrokenJson(f"a record with over {MAX_RECORD_BYTES >> 20} MiB outside its long strings")

    def _string(self) -> bytes:
        while (end := self._end_of(_WHOLE_STRING)) == self._at:
            if len(self._buffer) - self._at > PIECE_CHARS:
                return self._set_aside()
            self._fill_or_fail()
        return self._take(end)

    def _set_aside(self) -> bytes:
        self._spool = self._spool or tempfile.TemporaryFile()  # noqa: SIM115 - closed after the record
        stand_in = uuid.uuid4().hex
        string = self.long_strings[stand_in] = LongString(self._spool)
        decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        self._at += 1
        while True:
            end = self._end_of(_WHOLE_ESCAPES)
            closed = self._buffer[end : end + 1] == b'"'
            try:
                text = json.loads(f'"{decoder.decode(self._buffer[self._at : end], closed)}"', strict=False)
            except ValueError:
                raise BrokenJson("invalid JSON") from None
            if not closed and len(self._buffer) - end >= len(r"\u0000"):
                raise BrokenJson("invalid JSON")
            if not closed and "\ud800" <= text[-1:] <= "\udbff":  # its other half may be in the next chunk
                text, end = text[:-1], end - len(r"\ud800")
            self._take(end + closed)
            data = text.encode(errors="surrogatepass")
            string.pieces.append((self._spool.tell(), len(data), self.offset))
            self._spool.write(data)
            if closed:
                return f'"{stand_in}"'.encode()
            self._fill_or_fail()
