"""What a file holds, judged by its content. Its name only breaks ties."""

import codecs
import re
from dataclasses import dataclass, replace
from typing import IO, Literal

from kilnlm.config.data import ReadOptions
from kilnlm.data.readers.fields import NoTextField, TextField
from kilnlm.data.readers.json_records import JsonReader, UnreadableJson, json_field, one_record_a_line
from kilnlm.data.readers.place import Place
from kilnlm.data.readers.records import Skipped
from kilnlm.data.readers.stream import HEAD, TextStream
from kilnlm.data.readers.tables import Table, find_table
from kilnlm.data.readers.unicode import is_foreign, is_valid
from kilnlm.runtime.errors import UserError

_COLUMNAR = re.compile(rb"PAR1[\x00-\x1f]|ARROW1\0\0|\xff{4}..[\0-\3]\0", re.DOTALL)
_LFS_POINTER = re.compile(rb"version https://\S+/spec/v1\noid sha256:")
_CONTROLS = bytes([*range(8), *range(14, 27), *range(28, 32)])
_EXTENSION = re.compile(r"\.(?:(json|jsonl|ndjson|jsonlines)|(csv|tsv))(\.(gz|gzip|zst|zstd|bz2|xz))?$", re.I)


@dataclass(frozen=True)
class Layout:
    kind: Literal["binary", "text", "json lines", "json", "table", "columns"]
    field: TextField | None = None
    problem: str | None = None
    """Why it cannot be read, as a whole message."""
    table: Table | None = None
    single: bool = False
    """JSON that is not a series of records: settings or metadata, most likely."""
    foreign: bool = False
    """Text that starts in some other encoding."""


def _is_binary(head: bytes, text: str) -> bool:
    controls = len(head) - len(head.translate(None, _CONTROLS))
    if controls > 1 + len(head) / 100 or head.startswith(b"%PDF-") or head[257:263] == b"ustar\0":
        return True
    return b"\0" in head and (len(head) < 16 or not is_valid(text))


def find_layout(file: IO[bytes], name: str, size: int, options: ReadOptions) -> Layout:
    wanted = options.text_field
    if _COLUMNAR.match(file.read(8)):
        from kilnlm.data.readers.columnar import ColumnReader

        return Layout("columns", ColumnReader(file, size, Place(name)).field(wanted))
    stream = TextStream(file, name, size, options.encoding)
    head = stream.head
    if _LFS_POINTER.match(head):
        raise UserError(f"{name} is a Git LFS pointer, and not the data. Fetch it with: git lfs pull")
    if _COLUMNAR.match(stream.magic):
        raise UserError(f"{name} is Parquet or Arrow inside an archive. Decompress it first.")
    text, _ = codecs.utf_8_decode(head, "surrogateescape", len(head) < HEAD)  # HEAD may cut a character
    if _is_binary(head, text):
        return Layout(
            "binary",
            problem=f"{name} is a binary file, and not text, JSON, CSV, Parquet or Arrow. If it is a zip or "
            "tar archive, unpack it; if it holds token ids, set data.token_dtype.",
        )
    extension = _EXTENSION.search(name)
    declared = options.format or (extension and ("json" if extension[1] else "csv"))
    if declared != "text":
        if options.format != "csv" and (layout := _json(stream, name, wanted, declared == "json")):
            return layout
        if options.format != "json" and (table := find_table(head, wanted, declared == "csv")):
            try:
                return Layout("table", table.field(wanted, name), table=replace(table, rows=[]))
            except NoTextField as error:
                return Layout("table", problem=str(error))
        if declared == "csv" and head.strip():
            return Layout(
                "table", problem=f"{name} is not a table. To read it whole, set data.format to text."
            )
    return Layout("text", foreign=is_foreign(text))


def _json(stream: TextStream, name: str, wanted: str | None, declared: bool) -> Layout | None:
    if not stream.head.strip() or (lines := one_record_a_line(stream.head, declared)) is None:
        return None
    layout = Layout("json lines" if lines else "json")
    try:
        sample = JsonReader(stream, Place(name), lines=lines).sample()
    except UnreadableJson as error:
        return replace(layout, problem=str(error), single=True) if declared else None
    objects = sum(isinstance(value, dict) for value in sample)
    if not (declared or lines) and any(isinstance(value, Skipped) for value in sample):
        return None  # code or prose that opens like JSON
    records = objects if lines else sum(isinstance(value, dict | str) for value in sample)
    layout = replace(layout, single=records < 2 and ".jsonl" not in name)
    try:
        field = json_field(sample, wanted, name)
    except NoTextField as error:
        return replace(layout, problem=str(error)) if declared or objects > 1 else None
    return replace(layout, field=field) if declared or not field.guessed or len(sample) > 1 else None
