"""JSON Lines, JSON arrays, and JSON objects one after another."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import orjson

from kilnlm.data.readers.compression import CHUNK
from kilnlm.data.readers.fields import IDS, TextField, choose_field
from kilnlm.data.readers.json_scanner import BrokenJson, Scanner
from kilnlm.data.readers.place import Place
from kilnlm.data.readers.records import LongText, Record, Skipped
from kilnlm.data.readers.stream import HEAD, TextStream
from kilnlm.data.readers.token_rows import token_row
from kilnlm.data.readers.unicode import INVALID, decode, is_valid, mended
from kilnlm.runtime.errors import UserError

_LONGEST_WHOLE_LINE = 1 << 21
_SAMPLE = 100
_OPENING = re.compile(rb'\s*(\[\s*"|(\[\s*)?\{\s*"[^"\n]*"\s*:)')
_UNREADABLE = object()


class UnreadableJson(UserError):
    """No record after this point can be found."""


def _parse_leniently(data: bytes) -> Any:
    """Takes what orjson refuses: NaN, raw tabs, a stray mark or comma, and invalid Unicode in any field."""
    try:
        return json.loads(decode(data).strip("\ufeff\x1e, \t\n"), strict=False)
    except (ValueError, RecursionError):
        return _UNREADABLE


def one_record_a_line(head: bytes, declared: bool) -> bool | None:
    """Whether a file that starts so is JSON Lines, or else other JSON; None if it is not JSON."""
    lines = [line for line in head.split(b"\n", _SAMPLE)[:_SAMPLE] if line.strip()]
    if len(head) == HEAD and b"\n" not in head.strip() and _OPENING.match(head):
        return head.lstrip().startswith(b"{")
    if _OPENING.match(head) and (head.lstrip().startswith(b"[") or lines[0].strip() == b"{"):
        return False
    starts = (b"{", b'"') if declared else b"{"
    records = sum(
        line.lstrip().startswith(starts) and _parse_leniently(line) is not _UNREADABLE for line in lines
    )
    if records and 2 * records >= len(lines):
        return True
    if _OPENING.match(head) and not (declared and records):
        return False
    return (not head.lstrip().startswith(b"[") or records > 0) if declared else None


class JsonReader:
    def __init__(self, stream: TextStream, place: Place, *, lines: bool) -> None:
        self._stream, self._place = stream, place
        self._scanner: Scanner | None = None
        self._checked = True  # whether the latest value's strings are known to be valid Unicode
        self._values = self._lines() if lines else self._items()

    def sample(self) -> list[Any]:
        """The first few values, with a Skipped for each that is unreadable."""
        values = []
        for value in self._values:
            values.append(value)
            if len(values) == _SAMPLE or (self._stream.tell() > CHUNK and isinstance(value, dict | str)):
                break
        return values

    def records(self, field: str) -> Iterator[Record]:
        place = self._place
        for value in self._values:
            if type(value) is dict:
                if field == IDS:
                    yield token_row(value, place)
                    continue
                if field not in value:
                    yield place.bad("no text field")
                    continue
                value = value[field]
            yield value if type(value) is str and self._checked else self._text(value)

    def _text(self, value: Any) -> Record:
        if isinstance(value, Skipped):
            return value
        paragraphs = value if isinstance(value, list) else ["" if value is None else value]
        if not all(isinstance(paragraph, str) for paragraph in paragraphs):
            return self._place.bad("not text")
        if self._scanner and not self._scanner.long_strings.keys().isdisjoint(paragraphs):
            return LongText(mended(self._pieces(paragraphs, self._scanner), str(self._place)))
        text = "\n\n".join(paragraphs)
        return text if is_valid(text) else self._place.bad(INVALID)

    def _pieces(self, paragraphs: list[str], scanner: Scanner) -> Iterator[str]:
        for number, paragraph in enumerate(paragraphs):
            yield "\n\n" if number else ""
            if string := scanner.long_strings.get(paragraph):
                for start, size, offset in string.pieces:
                    string.file.seek(start)
                    self._stream.held = scanner.taken - offset
                    yield string.file.read(size).decode(errors="surrogatepass")
            else:
                yield paragraph

    def _parse(self, data: bytes) -> Any:
        with suppress(orjson.JSONDecodeError):
            return orjson.loads(data)
        self._checked = False
        value = _parse_leniently(data)
        return self._place.bad("invalid JSON") if value is _UNREADABLE else value

    def _scan(self, scanner: Scanner) -> Iterator[Any]:
        self._scanner = scanner
        for data in scanner:
            self._stream.held = scanner.taken - scanner.offset
            self._checked = not scanner.long_strings
            yield data

    def _items(self) -> Iterator[Any]:
        place, scanner = self._place, Scanner(iter(partial(self._stream.read, CHUNK), b""))
        try:
            for number, data in enumerate(self._scan(scanner), 1):
                place.unit, place.number = f"record {number}, line", scanner.line
                yield self._parse(data)
        except BrokenJson as error:
            raise UnreadableJson(
                f"Cannot read {place.name} from line {scanner.line} on: {error}. Mend the file or download "
                "it again; it should be JSON Lines, or one array of records."
            ) from None

    def _lines(self) -> Iterator[Any]:
        place, loads = self._place, orjson.loads
        lines = iter(partial(self._stream.readline, _LONGEST_WHOLE_LINE), b"")
        for place.number, line in enumerate(lines, 1):
            if len(line) == _LONGEST_WHOLE_LINE:
                yield from self._long_line(line)
                continue
            try:
                value = loads(line)
            except orjson.JSONDecodeError:
                if line.strip(b" \t\n\r\x1a\xef\xbb\xbf"):
                    yield self._parse(line)
                    self._checked = True
            else:
                yield value

    def _long_line(self, start: bytes) -> Iterator[Any]:
        def rest_of_line(chunk: bytes) -> Iterator[bytes]:
            yield chunk
            while not chunk.endswith(b"\n") and (chunk := self._stream.readline(CHUNK)):
                yield chunk

        chunks = rest_of_line(start)
        try:
            yield from map(self._parse, self._scan(Scanner(chunks)))
        except BrokenJson as error:
            self._stream.held = 0
            yield self._place.bad(str(error))
            for _ in chunks:
                pass
        self._stream.held, self._checked = 0, True


def json_field(sample: list[Any], wanted: str | None, file: str) -> TextField:
    holds_text: dict[str, bool] = {}
    for value in sample:
        if isinstance(value, dict):
            for key, item in value.items():
                holds_text[key] = holds_text.get(key, False) or isinstance(item, str)
    if not any(isinstance(value, dict) for value in sample):  # bare strings, or nothing readable
        return TextField(wanted or "text", guessed=True)
    return choose_field(holds_text, wanted, file)
