"""What a file holds, judged by its content (its name only breaks ties), and the reader for that."""

import codecs
import re
from collections.abc import Iterator
from itertools import islice
from typing import IO, Literal, NamedTuple

from kilnlm.config.data import FIRST_PIPELINE_VERSION, Source
from kilnlm.data.readers.formats.conversation_records import BARE_LISTS, MESSAGES_AS_TEXT, is_message_list
from kilnlm.data.readers.formats.csv_tables import Table, detect_table, may_split_quoted_rows, read_table
from kilnlm.data.readers.formats.fields import TextField, choose_field, may_be_conversations
from kilnlm.data.readers.formats.json_records import SAMPLE_RECORDS, BrokenJson, JsonReader, is_json_lines
from kilnlm.data.readers.formats.plain_text import DEFAULT_SEPARATOR, read_plain_text
from kilnlm.data.readers.formats.text_io import HEAD_BYTES, READ_BYTES, TextStream, is_not_utf8, is_valid
from kilnlm.data.readers.reader_messages import CLEAN_EXTRACTS, SAVE_AS_JSON_LINES
from kilnlm.data.readers.records import Location, Record, Skipped
from kilnlm.data.readers.text_share import string_leaves
from kilnlm.runtime.errors import UserError

_ARROW_MAGIC = re.compile(rb"(?s)PAR1[\x00-\x1f]|ARROW1\0\0|\xff{4}..[\0-\3]\0")  # Parquet, IPC file, stream
_LFS_POINTER = re.compile(rb"version https://\S+/spec/v1\noid sha256:")
_CONTROL_BYTES = bytes([*range(8), *range(14, 27), *range(28, 32)])  # not whitespace, backspace or escape
_MAX_CONTROL_FRACTION = 0.01
_TAR_MAGIC_OFFSET = 257
# Not as a string in source code.
_INLINE_SEPARATOR = re.compile(r"""[^\s"'`][ \t]*<\|endoftext\|>|<\|endoftext\|>[ \t]*\w""")
_GNU_TAR_MAGIC = b"ustar  \0"
# Files of many documents with headers between them, which would be learnt as text.
_CONTAINERS = {
    "a web archive (WARC, WET or WAT)": re.compile(rb"\s*WARC/\d+\.\d+\n[\w-]+:"),
    "a web archive (ARC)": re.compile(rb"filedesc://"),
    # That date marks a patch from `git format-patch`.
    "a mailbox (mbox)": re.compile(
        rb"From \S+ +(?!Mon Sep 17 00:00:00 2001)\w{3} \w{3} [^\n]*\d{4}\n[\w-]+:"
    ),
    "a MediaWiki dump": re.compile(rb"(<\?xml[^>]*>\s*)?<mediawiki "),
}
_EXTENSION = re.compile(r"\.(?:(json|jsonl|ndjson|jsonlines)|csv|tsv)(\.(gz|gzip|zst|zstd|bz2|xz))?$", re.I)


class FileFormat(NamedTuple):
    kind: Literal["binary", "text", "jsonl", "json", "csv", "arrow"]
    field: TextField | None = None
    problem: str | None = None  # the error that reading it would give; a folder may skip the file instead
    table: Table | None = None
    single_value: bool = False  # JSON that is not a series of records: most likely settings or metadata
    other_encoding: bool = False  # text that does not start as UTF-8
    doubt: str | None = None  # the question to ask, where another reading is plausible
    has_inline_separators: bool = False  # `<|endoftext|>` within lines of text
    is_wrapper: bool = False  # one JSON object, with the records in a list on the path of its nested field
    overrides_encoding: bool = False  # UTF-8, though data.encoding names another
    may_differ_from_first_version: bool = False  # so a cache entry of that version cannot stand for it
    is_broken: bool = False  # its problem is its syntax, and not the choice of a field
    text_fields: tuple[str, ...] = ()  # of JSON and CSV: all that could have been chosen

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
    if _ARROW_MAGIC.match(file.read(8)):
        from kilnlm.data.readers.formats.arrow_tables import choose_column  # pyarrow is slow to import

        return FileFormat("arrow", choose_column(file, name, source))
    stream = TextStream(file, size, source, Location(name))
    detected = _detect_text_format(stream, name, source)
    is_whole_head = len(stream.head) < HEAD_BYTES
    gave_way = stream.decoder.gave_way
    may_have_quotes = b'"' in stream.head or not is_whole_head
    may_split_rows = detected.table and may_have_quotes and may_split_quoted_rows(detected.table, source)
    if gave_way or (gave_way is None and not is_whole_head) or may_split_rows:
        return detected._replace(overrides_encoding=bool(gave_way), may_differ_from_first_version=True)
    return detected


def list_text_fields(file: IO[bytes], name: str, size: int, source: Source) -> list[str]:
    """As `data.text_field` would name them. Plain text has none."""
    if _ARROW_MAGIC.match(file.read(8)):
        from kilnlm.data.readers.formats.arrow_tables import list_text_columns

        return list_text_columns(file, name)
    file.seek(0)
    return [field for field in detect_format(file, name, size, source).text_fields if "*" not in field]


def _detect_text_format(stream: TextStream, name: str, source: Source) -> FileFormat:
    head = stream.head
    if _LFS_POINTER.match(head):
        raise UserError(f"{name} is a Git LFS pointer, and not the data. Fetch it with: git lfs pull")
    if _ARROW_MAGIC.match(head):
        raise UserError(f"{name} is Parquet or Arrow inside an archive. Decompress it first.")
    text, _ = codecs.utf_8_decode(head, "surrogateescape", len(head) < HEAD_BYTES)  # it may cut a character
    is_gnu_tar = head.startswith(_GNU_TAR_MAGIC, _TAR_MAGIC_OFFSET)
    if _is_binary(head, text) or (is_gnu_tar and source.pipeline_version > FIRST_PIPELINE_VERSION):
        problem = f"{name} is a binary file, and not text, JSON, CSV, Parquet or Arrow."
        remedy = f"{CLEAN_EXTRACTS}. If it holds token ids, set data.token_dtype."
        return FileFormat("binary", problem=_explain_container(head, name) or f"{problem} {remedy}")
    declared = source.format
    if declared is None and (extension := _EXTENSION.search(name)):
        declared = "json" if extension[1] else "csv"
    if source.format in (None, "json") and (
        detected := _detect_json(stream, name, source, declared == "json")
    ):
        return detected
    if source.format in (None, "csv") and (table := detect_table(head, name, source, declared == "csv")):
        doubt = table.doubt and table.doubt.replace("{}", name, 1)
        detected = FileFormat("csv", text_fields=tuple(filter(table.holds_text.get, table.columns)))
        try:
            return detected._replace(
                field=choose_field(table.holds_text, source, name, head=head, is_csv=True),
                table=table,
                doubt=doubt,
            )
        except UserError as error:
            hint = "If those are not its columns, set data.header_line (0 for no header) or data.delimiter."
            return detected._replace(problem=f"{error} {hint}")
    if declared == "csv" and head.strip():
        if source.header_line:
            return FileFormat(
                "csv",
                problem=f"The start of {name} has no row at line {source.header_line}. Check data.header_line.",
            )
        return FileFormat("csv", problem=f"{name} is not a table. To read it whole, set data.format to text.")
    doubt = None
    if is_gnu_tar:
        doubt = f"{name} is a tar archive. Unpack it."
    elif source.format is None and source.separator is None and (container := _explain_container(head, name)):
        doubt = f"{container} To learn it as it stands, headers included, set data.format to text."
    is_inline = DEFAULT_SEPARATOR in text and _INLINE_SEPARATOR.search(text) is not None
    return FileFormat("text", other_encoding=is_not_utf8(text), doubt=doubt, has_inline_separators=is_inline)


def _explain_container(head: bytes, name: str) -> str | None:
    for kind, pattern in _CONTAINERS.items():
        if pattern.match(head):
            remedy = CLEAN_EXTRACTS if "WARC" in kind else "Save their text as JSON Lines"
            return f"{name} is {kind}, whose records have headers between them. {remedy}."
    return None


def _detect_json(stream: TextStream, name: str, source: Source, declared: bool) -> FileFormat | None:
    """Unless it is declared as JSON, a file gets None where it may be code or prose that opens like JSON."""
    lines, wanted = is_json_lines(stream.head, declared), source.text_field
    if lines is None or not stream.head.strip():
        return None
    takes_bare_lists = may_be_conversations(source) and not wanted
    if takes_bare_lists and _has_a_list_on_each_line(stream.head, name):
        return FileFormat("jsonl", field=TextField("messages", conversation=BARE_LISTS))
    min_records = 2 if wanted and "." in wanted else 1  # a wrapper is known by having no second one
    sample = []
    try:
        for value in islice(JsonReader(stream, Location(name), lines=lines).values, SAMPLE_RECORDS):
            sample.append(value)
            if stream.tell() > READ_BYTES and isinstance(value, dict | str) and len(sample) >= min_records:
                break
    except BrokenJson as error:
        return FileFormat("json", problem=str(error), single_value=True, is_broken=True) if declared else None
    if not (declared or lines) and any(isinstance(value, Skipped) for value in sample):
        return None
    if takes_bare_lists and sample and is_message_list(sample[0]):
        return FileFormat("json", field=TextField("messages", conversation=BARE_LISTS))
    objects = [value for value in sample if isinstance(value, dict)]
    records = len(objects) if lines else sum(isinstance(value, dict | str) for value in sample)
    detected = FileFormat("jsonl" if lines else "json", single_value=records < 2 and ".jsonl" not in name)
    text_keys = {key for record in objects for key, value in record.items() if isinstance(value, str)}
    holds_text = {key: key in text_keys for record in objects for key in record}
    not_records = (
        f"{name} is a table stored by column or by index, and not a series of records. {SAVE_AS_JSON_LINES}."
    )

    def find_nested_paths() -> list[str]:
        return list(dict.fromkeys(path for path, _ in string_leaves(objects)))

    detected = detected._replace(text_fields=tuple(find_nested_paths()))
    field = TextField(wanted or "text", guessed=True)  # for bare strings
    try:
        field = choose_field(holds_text, source, name, find_nested_paths, stream.head) if objects else field
    except UserError as error:
        problem = not_records if _is_data_frame(sample) else str(error)
        return detected._replace(problem=problem) if declared or len(objects) > 1 else None
    if not (declared or not field.guessed or len(sample) > 1):
        return None
    is_one_object = detected.single_value and len(sample) == 1 and stream.head.lstrip().startswith(b"{")
    has_no_text = not (field.is_nested or field.conversation) and not holds_text.get(field.name)
    doubt = not_records if has_no_text and _is_data_frame(sample) else None
    return detected._replace(field=field, is_wrapper=field.is_nested and is_one_object, doubt=doubt)


def _has_a_list_on_each_line(head: bytes, name: str) -> bool:
    """Of messages. One line alone may as well be an array of records."""
    if not head.lstrip().startswith(b"["):
        return False  # spares decoding the head of most files
    lines = [line.strip() for line in head.decode(errors="replace").split("\n") if line.strip()][:2]
    are_lists = all(MESSAGES_AS_TEXT.match(line) and re.search('"(role|from)"', line) for line in lines)
    return are_lists and (len(lines) == 2 or ".jsonl" in name)


def _is_data_frame(sample: list[object]) -> bool:
    """As pandas writes one with the `orient` of columns, index, split or values."""
    match sample:
        case [{"columns": list(), "data": list()}]:
            return True
        case [dict(table)] if table:
            keys = [list(value) if isinstance(value, dict) else None for value in table.values()]
            return all(map(str.isdigit, table)) or all(each and each == keys[0] for each in keys)
    rows = [row for row in sample if isinstance(row, list) and not all(isinstance(cell, str) for cell in row)]
    return 0 < len(rows) == len(sample)


def read_rows(
    file: IO[bytes], size: int, detected: FileFormat, source: Source, at: Location
) -> Iterator[Record]:
    if detected.problem:
        raise UserError(detected.problem)
    field = detected.field
    if field and detected.kind == "arrow":
        from kilnlm.data.readers.formats.arrow_tables import read_arrow

        return read_arrow(file, size, field, at)
    stream = TextStream(file, size, source, at)
    at.fraction = stream.fraction
    if field is None:
        return read_plain_text(stream, source, at)
    if detected.table:
        return read_table(stream, detected.table, field, source, at)
    reader = JsonReader(stream, at, lines=detected.kind == "jsonl")
    return reader.wrapped_records(field) if detected.is_wrapper else reader.records(field)
