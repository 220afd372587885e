"""What a file holds, judged by its content (its name only breaks ties), and the reader for that."""

import codecs
import re
from collections.abc import Iterator
from itertools import islice
from typing import IO, Literal, NamedTuple

from kilnlm.config.data import Source
from kilnlm.data.readers.formats.csv_tables import Table, detect_table, read_table
from kilnlm.data.readers.formats.fields import TextField, choose_field
from kilnlm.data.readers.formats.json_records import SAMPLE_RECORDS, BrokenJson, JsonReader, is_json_lines
from kilnlm.data.readers.formats.plain_text import read_plain_text
from kilnlm.data.readers.formats.text_io import HEAD_BYTES, READ_BYTES, TextStream, is_not_utf8, is_valid
from kilnlm.data.readers.records import Location, Record, Skipped
from kilnlm.runtime import notices
from kilnlm.runtime.errors import UserError

_ARROW_MAGIC = re.compile(rb"(?s)PAR1[\x00-\x1f]|ARROW1\0\0|\xff{4}..[\0-\3]\0")  # Parquet, IPC file, stream
_LFS_POINTER = re.compile(rb"version https://\S+/spec/v1\noid sha256:")
_CONTROL_BYTES = bytes([*range(8), *range(14, 27), *range(28, 32)])  # not whitespace, backspace or escape
_MAX_CONTROL_FRACTION = 0.01
_TAR_MAGIC_OFFSET = 257
_EXTENSION = re.compile(r"\.(?:(json|jsonl|ndjson|jsonlines)|csv|tsv)(\.(gz|gzip|zst|zstd|bz2|xz))?$", re.I)


class FileFormat(NamedTuple):
    kind: Literal["binary", "text", "jsonl", "json", "csv", "arrow"]
    field: TextField | None = None
    problem: str | None = None  # the error that reading it would give; a folder may skip the file instead
    table: Table | None = None
    single_value: bool = False  # JSON that is not a series of records: most likely settings or metadata
    other_encoding: bool = False  # text that does not start as UTF-8

    @property
    def has_named_field(self) -> bool:
        return self.field is not None and not self.field.guessed


def _is_binary(head: bytes, text: str) -> bool:
    controls = len(head) - len(head.translate(None, _CONTROL_BYTES))
    is_pdf_or_tar = head.startswith(b"%PDF-") or head.startswith(
        b"ustar\0", _TAR_MAGIC_OFFSET
    )  # both may open as text
    has_stray_null = b"\0" in head and (len(head) < 16 or not is_valid(text))
    return controls > 1 + len(head) * _MAX_CONTROL_FRACTION or is_pdf_or_tar or has_stray_null


def detect_format(file: IO[bytes], name: str, size: int, source: Source) -> FileFormat:
    wanted = source.text_field
    if _ARROW_MAGIC.match(file.read(8)):
        from kilnlm.data.readers.formats.arrow_tables import list_columns  # pyarrow is slow to import

        return FileFormat("arrow", choose_field(list_columns(file, name), wanted, name))
    stream = TextStream(file, name, size, source.encoding)
    head = stream.head
    if _LFS_POINTER.match(head):
        raise UserError(f"{name} is a Git LFS pointer, and not the data. Fetch it with: git lfs pull")
    if _ARROW_MAGIC.match(head):
        raise UserError(f"{name} is Parquet or Arrow inside an archive. Decompress it first.")
    text, _ = codecs.utf_8_decode(head, "surrogateescape", len(head) < HEAD_BYTES)  # it may cut a character
    if _is_binary(head, text):
        problem = f"{name} is a binary file, and not text, JSON, CSV, Parquet or Arrow."
        remedy = "If it is a zip or tar archive, unpack it; if it holds token ids, set data.token_dtype."
        return FileFormat("binary", problem=f"{problem} {remedy}")
    declared = source.format
    if declared is None and (extension := _EXTENSION.search(name)):
        declared = "json" if extension[1] else "csv"
    if source.format in (None, "json") and (
        detected := _detect_json(stream, name, wanted, declared == "json")
    ):
        return detected
    if source.format in (None, "csv") and (table := detect_table(head, wanted, declared == "csv")):
        try:
            return FileFormat("csv", choose_field(table.holds_text, wanted, name), table=table)
        except UserError as error:
            return FileFormat("csv", problem=str(error))
    if declared == "csv" and head.strip():
        return FileFormat("csv", problem=f"{name} is not a table. To read it whole, set data.format to text.")
    return FileFormat("text", other_encoding=is_not_utf8(text))


def _detect_json(stream: TextStream, name: str, wanted: str | None, declared: bool) -> FileFormat | None:
    """Unless it is declared as JSON, a file gets None where it may be code or prose that opens like JSON."""
    lines = is_json_lines(stream.head, declared)
    if lines is None or not stream.head.strip():
        return None
    sample = []
    try:
        for value in islice(JsonReader(stream, Location(name), lines=lines).values, SAMPLE_RECORDS):
            sample.append(value)
            if stream.tell() > READ_BYTES and isinstance(value, dict | str):
                break
    except BrokenJson as error:
        return FileFormat("json", problem=str(error), single_value=True) if declared else None
    if not (declared or lines) and any(isinstance(value, Skipped) for value in sample):
        return None
    objects = [value for value in sample if isinstance(value, dict)]
    records = len(objects) if lines else sum(isinstance(value, dict | str) for value in sample)
    detected = FileFormat("jsonl" if lines else "json", single_value=records < 2 and ".jsonl" not in name)
    text_keys = {key for record in objects for key, value in record.items() if isinstance(value, str)}
    holds_text = {key: key in text_keys for record in objects for key in record}
    field = TextField(wanted or "text", guessed=True)  # for bare strings
    try:
        field = choose_field(holds_text, wanted, name) if objects else field
    except UserError as error:
        return detected._replace(problem=str(error)) if declared or len(objects) > 1 else None
    is_data = declared or not field.guessed or len(sample) > 1
    return detected._replace(field=field) if is_data else None


def read_rows(
    file: IO[bytes], size: int, detected: FileFormat, source: Source, at: Location
) -> Iterator[Record]:
    if detected.problem:
        raise UserError(detected.problem)
    field = detected.field
    if field and field.guessed and field.name != "text":
        notices.note(f"Reading the field {field.name!r} of {source.path}, its only one with text.")
    if field and field.ignored_text:
        hint = f"To tokenize its text instead, set data.text_field to {field.ignored_text}."
        notices.note(f"Reading the {field.name} of {source.path}. {hint}")
    if field and detected.kind == "arrow":
        from kilnlm.data.readers.formats.arrow_tables import read_arrow

        return read_arrow(file, size, field.name, at)
    stream = TextStream(file, at.name, size, source.encoding)
    at.fraction = stream.fraction
    if field is None:
        return read_plain_text(stream, source, at)
    if detected.table:
        return read_table(stream, detected.table, field.name, at)
    return JsonReader(stream, at, lines=detected.kind == "jsonl").records(field.name)
