"""JSON Lines, JSON arrays, and JSON objects one after another. orjson parses each record."""

import codecs
import json
import pickle
import re
import uuid
from collections import deque
from collections.abc import Iterator
from functools import partial
from tempfile import SpooledTemporaryFile
from typing import Any

import orjson

from kilnlm.data.readers.formats.conversation_records import BARE_LISTS, to_conversation
from kilnlm.data.readers.formats.fields import TextField, to_text, to_token_row, values_at
from kilnlm.data.readers.formats.text_io import HEAD_BYTES, READ_BYTES, TextStream, decode, fix_unicode
from kilnlm.data.readers.records import INPUT_IDS, PIECE_CHARS, Location, LongText, Record, Skipped
from kilnlm.runtime.errors import UserError

MAX_RECORD_BYTES = 32 << 20
_MAX_DEPTH = 1000  # about where Python's parser gives up
_MAX_LINE_BYTES = 1 << 21  # a longer line goes through the scanner
SAMPLE_RECORDS = 100  # that detection looks at
_INVALID = object()

_OPENING = re.compile(rb'\s*(\[\s*"|(\[\s*)?\{\s*"[^"\n]*"\s*:)')  # ["  or  [{"key":  or  {"key":
_BETWEEN_RECORDS = re.compile(rb"(?:[\s,\x1e]|\xef\xbb\xbf)*+")  # with RFC 7464's separator, and BOMs
_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"', re.DOTALL)
_THROUGH_BRACKET = re.compile(rb'(?:[^"\[\]{}]++|' + _STRING.pattern + rb")*+[\[\]{}]?", re.DOTALL)
_WHOLE_ESCAPES = re.compile(rb'[^"\\]*+(?:\\(?:[^u]|u(?s:.{4}))[^"\\]*+)*+')  # stops before a cut escape
_WORD = re.compile(rb'.[^\s,"\[\]{}]{0,100}')


class BrokenJson(UserError):
    """The end of a record cannot be found."""


def _parse_leniently(data: bytes) -> object:
    """Takes what orjson refuses: NaN, raw tabs, a stray BOM or comma, and invalid Unicode in any field."""
    try:
        return json.loads(decode(data).strip("\ufeff\x1e, \t\n"), strict=False)
    except (ValueError, RecursionError):
        return _INVALID


def is_json_lines(head: bytes, declared: bool) -> bool | None:
    """Whether a file that starts with `head` is JSON Lines or other JSON. None if it is not JSON."""
    if not declared and b"{" not in head and b"[" not in head:  # most prose
        return None
    lines = [line.lstrip() for line in head.split(b"\n", SAMPLE_RECORDS)[:SAMPLE_RECORDS] if line.strip()]
    opens_json = _OPENING.match(head)
    opens_array = head.lstrip().startswith(b"[")
    if opens_json and len(head) == HEAD_BYTES and b"\n" not in head.strip():  # one long line
        return not opens_array
    if opens_json and (opens_array or lines[0].strip() == b"{"):  # an array, or an indented object
        return False
    starts = (b"{", b'"') if declared else b"{"  # a quoted line of prose is not a record
    records = sum(line.startswith(starts) and _parse_leniently(line) is not _INVALID for line in lines)
    if records and (declared or records >= len(lines) / 2):
        return True
    if opens_json:
        return False
    return not opens_array if declared else None


def _unwrap(value: object, path: str) -> tuple[list[object], str]:
    """The first list on a dotted path, and the rest of the path."""
    while isinstance(value, dict) and (key := path.partition(".")[0]) in value:
        value, path = value[key], path.partition(".")[2]
    return value if isinstance(value, list) else [value], path


class JsonReader:
    def __init__(self, stream: TextStream, location: Location, *, lines: bool) -> None:
        self._stream, self._location = stream, location
        self._scanner = _Scanner(stream, iter(partial(stream.read, READ_BYTES), b""))
        self._validated = True  # the latest value has no placeholder, and orjson has checked its Unicode
        self.values = self._read_lines() if lines else self._read_items()  # a Skipped for an unreadable one

    def records(self, field: TextField) -> Iterator[Record]:
        name, tally = field.name, self._location.tally
        until_tally = 1 if tally else 0
        for value in self.values:
            until_tally -= 1
            if until_tally == 0 and tally:
                until_tally = tally.add_and_stride(value, self._scanner.preview_long_strings())
            if field.conversation and not isinstance(value, Skipped):
                yield self._to_conversation(value, field)
            elif type(value) is not dict:
                yield value if isinstance(value, Skipped) else self._to_text(value)
            elif name == INPUT_IDS:
                yield to_token_row(value, self._location)
            elif name in value:
                text = value[name]
                yield text if type(text) is str and self._validated else self._to_text(text)
            elif field.is_nested and any(name.startswith(f"{key}.") for key in value):
                yield self._to_text(values_at(value, name))
            else:
                yield self._location.skip("no text field")

    def wrapped_records(self, field: TextField) -> Iterator[Record]:
        """Of a file that is one object: each item of the first list on the field's path is a record."""
        for wrapper in self.values:
            if self._location.tally:
                self._location.tally.add(wrapper, self._scanner.preview_long_strings())
            items, path = _unwrap(wrapper, field.name)
            size, lookahead = self._stream.tell(), self._stream.lookahead
            self._location.unit = "item"
            for number, item in enumerate(items, 1):
                self._location.number = number
                self._stream.lookahead = lookahead + size - size * number // len(items)
                yield self._to_text(values_at({"item": item}, f"item.{path}" if path else "item"))

    def _to_conversation(self, value: object, field: TextField) -> Record:
        if self._scanner.long_strings:
            return self._location.skip("a message of over 1 MiB", bad=False)
        if not isinstance(value, dict):
            return to_conversation({"messages": value}, BARE_LISTS, self._location)
        return to_conversation(value, field.conversation, self._location)

    def _to_text(self, value: object) -> Record:
        paragraphs: Any = [value] if isinstance(value, str) else value
        text = to_text(paragraphs, self._location)
        if isinstance(text, str) and any(placeholder in text for placeholder in self._scanner.long_strings):
            return LongText(fix_unicode(self._scanner.restore(paragraphs), self._location))
        return text

    def _parse(self, data: bytes) -> object:
        self._validated = not self._scanner.long_strings
        try:
            return orjson.loads(data)
        except orjson.JSONDecodeError:
            self._validated = False
            value = _parse_leniently(data)
            return self._location.skip("invalid JSON", size=len(data)) if value is _INVALID else value

    def _read_items(self) -> Iterator[object]:
        location, scanner = self._location, self._scanner
        try:
            for number, data in enumerate(scanner, 1):
                location.unit, location.number = f"record {number}, line", scanner.record_line
                yield self._parse(data)
        except BrokenJson as error:
            problem = f"Cannot read {location.name} from line {scanner.record_line} on: {error}."
            raise BrokenJson(f"{problem} Fix it: it should be JSON Lines, or an array of records.") from None

    def _read_lines(self) -> Iterator[object]:
        while line := self._stream.readline(_MAX_LINE_BYTES):
            self._location.number += 1
            if len(line) == _MAX_LINE_BYTES:
                yield from self._read_long_line(self._finish_line(line))
                continue
            try:
                yield orjson.loads(line)  # inline, as a call to _parse per line slows short records
            except orjson.JSONDecodeError:
                if line.strip(b" \t\n\r\x1a\xef\xbb\xbf"):  # not just spaces, DOS's end of file or a BOM
                    yield self._parse(line)
                    self._validated = True

    def _read_long_line(self, chunks: Iterator[bytes]) -> Iterator[object]:
        self._scanner = _Scanner(self._stream, chunks)
        try:
            yield from map(self._parse, self._scanner)
        except BrokenJson as error:
            self._scanner.long_strings.clear()
            yield self._location.skip(str(error))
            deque(chunks, maxlen=0)  # pass over the rest of the line
        self._stream.lookahead = 0
        self._validated = True

    def _finish_line(self, chunk: bytes) -> Iterator[bytes]:
        yield chunk
        while not chunk.endswith(b"\n") and (chunk := self._stream.readline(READ_BYTES)):
            yield chunk


class _Scanner:
    """Yields the top-level values, or the items of top-level arrays, and spools long strings to disk.

    ijson cannot do this. It stops for good at a NaN or a damaged record, turns a lone surrogate into "?",
    and holds a long string whole, in quadratic time.
    """

    def __init__(self, stream: TextStream, chunks: Iterator[bytes]) -> None:
        self._stream, self._chunks = stream, chunks
        self._buffer, self._at = b"", 0
        self._current_line = self.record_line = 1
        # For each placeholder in the latest record, the positions of its string's pieces in the spool.
        self.long_strings: dict[str, list[int]] = {}

    def __iter__(self) -> Iterator[bytes]:
        in_array = False
        with SpooledTemporaryFile(max_size=1) as self._spool:  # no file until the first write
            while self._at < len(self._buffer) or self._refill(required=in_array):
                self._take(_BETWEEN_RECORDS)
                self.record_line = self._current_line
                first = self._buffer[self._at : self._at + 1]
                if first == (b"]" if in_array else b"["):
                    in_array = not in_array
                    self._at += 1
                elif first:
                    record = self._take_record(first)
                    self._stream.lookahead = len(self._buffer) - self._at
                    yield record
                    if self.long_strings:
                        self.long_strings.clear()
                        self._spool.seek(0)

    def restore(self, paragraphs: list[str]) -> Iterator[str]:
        """The text in pieces, with each long string in place of its placeholder."""
        for number, paragraph in enumerate(paragraphs):
            yield "\n\n" if number else ""
            if paragraph not in self.long_strings:
                yield paragraph
            for position in self.long_strings.get(paragraph, ()):
                self._spool.seek(position)
                piece, offset = pickle.load(self._spool)
                self._stream.lookahead += self._stream.tell() - offset  # progress follows the pieces
                yield piece

    def preview_long_strings(self) -> dict[str, tuple[str, int]]:
        """For each placeholder, its string's first piece and about its length."""
        previews = {}
        for placeholder, positions in self.long_strings.items():
            self._spool.seek(positions[0])
            first_piece, _ = pickle.load(self._spool)
            previews[placeholder] = first_piece, max(len(first_piece), positions[-1] - positions[0])
        return previews

    def _refill(self, *, required: bool = True) -> bool:
        chunk = next(self._chunks, b"")
        if required and not chunk:
            raise BrokenJson("truncated JSON")
        self._buffer, self._at = self._buffer[self._at :] + chunk, 0
        return bool(chunk)

    def _take(self, pattern: re.Pattern[bytes]) -> bytes:
        match = pattern.match(self._buffer, self._at)
        data = match[0] if match else b""
        self._at += len(data)
        self._current_line += data.count(b"\n")
        return data

    def _take_record(self, first: bytes) -> bytes:
        if first == b'"':
            return self._take_string()
        if first not in b"[{":  # a number, a constant or rubbish, which the next chunk may continue
            if _WORD.fullmatch(self._buffer, self._at):
                self._refill(required=False)
            return self._take(_WORD)
        record, depth = bytearray(), 0
        while depth <= _MAX_DEPTH and len(record) <= MAX_RECORD_BYTES:
            data = self._take(_THROUGH_BRACKET)
            record += data
            if data.endswith((b"[", b"{")):
                depth += 1
            elif data.endswith((b"]", b"}")):
                depth -= 1
                if depth == 0:
                    return bytes(record)
            elif self._at < len(self._buffer):  # at a string that runs past the buffer
                record += self._take_string()
            else:
                self._refill()
        if depth > _MAX_DEPTH:
            raise BrokenJson(f"JSON nested over {_MAX_DEPTH} deep")
        raise BrokenJson(f"a record with over {MAX_RECORD_BYTES >> 20} MiB outside its long strings")

    def _take_string(self) -> bytes:
        while not (string := self._take(_STRING)):
            if len(self._buffer) - self._at > PIECE_CHARS:
                return self._spool_string()
            self._refill()
        return string

    def _spool_string(self) -> bytes:
        placeholder = uuid.uuid4().hex
        positions = self.long_strings[placeholder] = []
        decoder = codecs.getincrementaldecoder("utf-8")("surrogateescape")
        self._at += 1
        while True:
            data = self._take(_WHOLE_ESCAPES)
            closed = self._buffer.startswith(b'"', self._at)
            try:
                piece = json.loads(f'"{decoder.decode(data, closed)}"', strict=False)
            except ValueError:
                raise BrokenJson("invalid JSON") from None
            if closed:
                self._at += 1
            elif "\ud800" <= piece[-1:] <= "\udbff":  # the pair's other half may be in the next chunk
                piece = piece[:-1]
                self._at -= len(r"\ud800")
            self._stream.lookahead = len(self._buffer) - self._at
            positions.append(self._spool.tell())
            pickle.dump((piece, self._stream.tell()), self._spool)
            if closed:
                return f'"{placeholder}"'.encode()
            self._refill()
