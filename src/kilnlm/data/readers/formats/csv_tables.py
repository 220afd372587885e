"""CSV and TSV, as programs and spreadsheets write them."""

import csv
import io
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import PurePath
from statistics import mode
from typing import Literal, NamedTuple

from kilnlm.config.data import FIRST_PIPELINE_VERSION, ReadOptions
from kilnlm.data.readers.formats.conversation_records import to_conversation
from kilnlm.data.readers.formats.fields import USUAL_NAMES, TextField, matching_names
from kilnlm.data.readers.formats.text_io import HEAD_BYTES, TextStream, decode, is_valid
from kilnlm.data.readers.reader_messages import abbreviate
from kilnlm.data.readers.records import Location, Record
from kilnlm.runtime.errors import UserError

MAX_ROW_BYTES = 32 << 20
_DELIMITERS = ",\t;|"
_TITLE_ROWS = 20  # within which the header must lie
_HEADER_CHARS = 4096
_SAMPLE_ROWS = 200
_MIN_REGULARITY = 0.9
_QUOTE = ord('"')  # `in` finds an int in bytes much sooner than a one-byte string
# Empty, or up to four words that are neither a number nor a sentence.
_COLUMN_NAME = re.compile(r"\s*(?!\d+\s*$)([\w#][\w#.:/()%-]*( [\w#.:/()%-]+){0,3}(?<!\.))?\s*")
_NUMBER_OR_DATE = re.compile(r"[\d\s.,:/+%eETZ-]*|(?i:true|false|nan|null|n/a)")

# A few rows of many lines, in a table of one-line rows, come from stray quotation marks.
_RARE_ROW_FRACTION = 0.02
_MANY_LINES = 20
_MIN_SWALLOWED_FRACTION = 0.1
_MIN_ROW_LIKE_FRACTION = 0.75  # of the lines in a quotation, which may enclose a damaged row too
_MIN_ROWS_ALL_QUOTED = 3
# The lines of a TSV row that has a well-formed quoted cell.
_QUOTED_TSV_ROW = re.compile(r'(?m)^(?:[^\n]*?\t)??"(?:[^"]++|"")*+"(?:\t[^\n]*)?$')
_QUOTING_REMEDY = "Set data.quoting to false if quotation marks are text in this file, or else to true."
_READ_AS_ROWS = f"The quotation mark at {{}} would join whole rows, so it is read as text. {_QUOTING_REMEDY}"
_READ_AS_ONE_CELL = (
    f"The quotation mark at {{}} makes one cell of what look like several rows. {_QUOTING_REMEDY}"
)


class Table(NamedTuple):
    delimiter: str
    columns: list[str]
    holds_text: dict[str, bool]
    header_lines: int  # titles included
    padded: bool  # a space follows each delimiter
    regularity: float  # the fraction of the sampled rows that are as wide as the header
    number_columns: list[int]
    doubt: str | None = None  # the question to ask, where another reading is plausible; {} is the file
    may_be_unquoted: bool = False  # a TSV whose start does not show that its writer quotes; many never do


def _is_header(row: list[str]) -> bool:
    return all(map(_COLUMN_NAME.fullmatch, row))


def _is_number(cell: str) -> bool:
    return bool(cell.strip(" \teETZ") and _NUMBER_OR_DATE.fullmatch(cell))


def _find_header(rows: dict[int, list[str]], width: int, wanted: str | None) -> int:
    """The line at which it ends, or 0."""
    full = [line for line, row in rows.items() if len(row) == width]
    # The header is the first full row with two cells filled: a spreadsheet pads a title with empty ones.
    top = next((line for line in full if sum(map(bool, rows[line])) >= min(width, 2)), full[0])
    # A row that names the text column beats that, unless it looks like data.
    named = [line for line in islice(rows, _TITLE_ROWS) if matching_names(rows[line], wanted)]
    named = [line for line in named if line <= top or width == 1 or _is_header(rows[line])]
    if named:
        return next((line for line in named if line in full), named[0])
    return top if _is_header(rows[top]) else 0


def _doubt_header(
    rows: dict[int, list[str]], top: int, number_columns: list[int], wanted: str | None
) -> str | None:
    """A row of data can hold the word `text` too. Then the rows above it are no title."""
    header = rows[top]
    if any(header[index].strip() and not _is_number(header[index]) for index in number_columns):
        return None  # a name above numbers
    width = len(header)
    above = [line for line, row in rows.items() if line < top and len(row) == width]
    above = [line for line in above if sum(map(bool, rows[line])) >= min(width, 2)]
    follows_a_row = top - 1 in above  # a title is set off by a blank line, or is not as wide
    if follows_a_row and (_is_header(rows[above[0]]) or len(above) > 2 or width > 1):
        choices = " or ".join(f"line {line} ({abbreviate(rows[line])})" for line in (above[0], top))
    elif wanted and wanted.isdigit() and not matching_names(header, None):
        choices = f"line {top} ({abbreviate(header)}) or none"  # data.text_field is a column's number
    else:
        return None
    return f"Cannot tell whether the header of {{}} is {choices}. Set data.header_line to its line, or to 0 for none."


def _parse_sample(text: str, delimiter: str, options: ReadOptions) -> Table | None:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, quoting=_quoting(options))
    rows: dict[int, list[str]] = {}  # by the line at which each ends
    with suppress(csv.Error):
        limit = _SAMPLE_ROWS + (options.header_line or 0)
        rows.update((reader.line_num, row) for row in islice(reader, limit) if "".join(row).strip())
    if not rows or (options.header_line or 0) > max(rows):
        return None
    width = mode(len(row) for row in reversed(rows.values()))  # a tie goes to the later rows
    if options.header_line is None:
        top = _find_header(rows, width, options.text_field)
    else:
        top = next(line for line in (0, *rows) if line >= options.header_line)
    columns = [cell.strip() for cell in rows[top]] if top else [str(number + 1) for number in range(width)]
    padded = top > 0 and len(columns) > 1 and all(cell.startswith(" ") for cell in rows[top][1:])
    body = [row for line, row in rows.items() if line > top]
    cells = [[row[index] for row in body if index < len(row)] for index in range(len(columns))]
    holds_text = {
        name: not all(map(_NUMBER_OR_DATE.fullmatch, column))
        for name, column in zip(columns, cells, strict=True)
    }
    numbers = [
        index
        for index, column in enumerate(cells)
        if not holds_text[columns[index]] and any(map(_is_number, column))
    ]
    regularity = sum(len(row) == len(columns) for row in body) / max(len(body), 1)
    doubt = (
        _doubt_header(rows, top, numbers, options.text_field) if top and options.header_line is None else None
    )
    return Table(delimiter, columns, holds_text, top, padded, regularity, numbers, doubt)


def _quoting(options: ReadOptions) -> Literal[0, 3]:
    return csv.QUOTE_NONE if options.quoting is False else csv.QUOTE_MINIMAL


def _names_a_text_column(head: bytes, options: ReadOptions) -> bool:
    """Most files of no declared format are prose, and this search spares parsing them."""
    wanted = options.text_field
    top = "\n".join(decode(head[: 4 * _HEADER_CHARS])[:_HEADER_CHARS].split("\n")[:_TITLE_ROWS])
    if wanted is None and "text" not in top.lower() and "content" not in top.lower():
        return False
    names = "|".join(USUAL_NAMES) if wanted is None else re.escape(wanted)
    edge = f"[{re.escape(options.delimiter or _DELIMITERS)}]"
    return bool(re.search(rf'(?im)(^|{edge})[ "]*({names})[ "]*($|{edge})', top))


def detect_table(head: bytes, name: str, options: ReadOptions, declared: bool) -> Table | None:
    """Try each delimiter: csv.Sniffer fails on a title above the header, and on a single column."""
    wanted = options.text_field
    if not declared and not _names_a_text_column(head, options):
        return None
    text = decode(head)
    if len(head) == HEAD_BYTES:
        text = text.rsplit("\n", 1)[0]  # the last line is cut

    def score(table: Table) -> tuple[bool, bool, float, int]:
        has_header = table.header_lines > 0 and len(table.columns) > 1
        return bool(matching_names(table.columns, wanted)), has_header, table.regularity, len(table.columns)

    parsed = (_parse_sample(text, delimiter, options) for delimiter in options.delimiter or _DELIMITERS)
    tables = [table for table in parsed if table]
    if not tables:
        return None
    best = max(tables, key=score)
    # A delimiter that fits as well is a rival. So is a tab in every row, which is rarely text.
    rivals = [table for table in tables if table is not best and len(table.columns) > 1]
    rivals = [
        table
        for table in rivals
        if score(table) == score(best) or (table.delimiter == "\t" and score(table)[:3] == score(best)[:3])
    ]
    if rivals and best.delimiter != "\t":
        choices = " or ".join(repr(table.delimiter) for table in (best, *rivals))
        best = best._replace(
            doubt=f"Cannot tell whether {choices} separates the cells of {{}}. Set data.delimiter."
        )
    is_tsv = best.delimiter == "\t" if len(best.columns) > 1 else ".tsv" in PurePath(name.lower()).suffixes
    if is_tsv and options.quoting is None:
        best = _judge_quoting(text, best)
    if declared:
        return best
    # Prose has commas too, so an undeclared table must be regular and name its text column.
    is_named = matching_names(best.columns, wanted) and _is_header(best.columns) and not best.padded
    return best if is_named and len(best.columns) > 1 and best.regularity >= _MIN_REGULARITY else None


def _judge_quoting(text: str, table: Table) -> Table:
    """By the start of a TSV: its writer quotes, or may not, or the two readings cannot be told apart."""
    quoted = list(_QUOTED_TSV_ROW.finditer(text))
    if any('""' in row[0] for row in quoted):
        return table
    joined = [row for row in quoted if "\n" in row[0]]
    row_like = [row for row in joined if _look_like_rows(row[0].split("\n"), table)]
    # Stray marks would leave other rows between their quotations. The sample may end within a last one.
    end = quoted[-1].end() if quoted else 0
    others = _QUOTED_TSV_ROW.sub("", text[:end]) + text[end:].partition('"')[0]
    other_rows = sum(map(bool, others.split("\n")[table.header_lines :]))
    is_all_quoted = len(quoted) >= max(_MIN_ROWS_ALL_QUOTED, _MIN_REGULARITY * (len(quoted) + other_rows))
    if is_all_quoted or 2 * len(row_like) < len(joined):
        return table
    doubtful = [row for row in row_like if not _are_numbered_rows(row[0].split("\n"), table)]
    if len(doubtful) > 1 and not table.doubt:
        line = text.count("\n", 0, doubtful[0].start()) + 1
        question = (
            f"Cannot tell whether the quotations in {{}}, as at line {line}, are cells or several rows."
        )
        table = table._replace(doubt=f"{question} {_QUOTING_REMEDY}")
    return table._replace(may_be_unquoted=True)


def may_split_quoted_rows(table: Table, options: ReadOptions) -> bool:
    """Whether lines that a quotation encloses are read as rows, where each is one."""
    return table.may_be_unquoted and options.pipeline_version > FIRST_PIPELINE_VERSION


def _look_like_rows(lines: list[str], table: Table) -> bool:
    """Whether most lines of a quoted TSV row could be rows by themselves, perhaps short of their last cells."""
    width = len(table.columns)
    rows = [line.split("\t") for line in lines if line.strip()]
    fitting = [
        row
        for row in rows
        if min(width, 2) <= len(row) <= width
        and row[0].strip()
        and all(
            _NUMBER_OR_DATE.fullmatch(row[index].strip())
            for index in table.number_columns
            if index < len(row)
        )
    ]
    return len(fitting) >= _MIN_ROW_LIKE_FRACTION * len(rows)


def _are_full_rows(lines: list[str], table: Table) -> bool:
    delimiters = len(table.columns) - 1
    return delimiters > 0 and all(line.count(table.delimiter) == delimiters for line in lines if line.strip())


def _are_numbered_rows(lines: list[str], table: Table) -> bool:
    """Whether each line of a quoted row is a full row, with a number where the other rows have one."""
    if not table.number_columns or not _are_full_rows(lines, table):
        return False
    rows = [line.split(table.delimiter) for line in lines if line.strip()]
    return any(all(_is_number(row[index]) for row in rows) for index in table.number_columns)


class _MultilineRows:
    """Finds the stray quotation marks that the lines within them do not betray, as in a table of one column."""

    def __init__(self) -> None:
        self._count = self._lines = 0
        self._longest = (0, "")

    def add(self, lines: int, location: Location) -> None:
        self._count += 1
        self._lines += lines
        if lines > self._longest[0]:
            self._longest = lines, str(location)

    def warn_if_stray(self, location: Location) -> None:
        """At the end of the file."""
        longest, where = self._longest
        rows = location.number - self._lines + self._count
        is_rare = self._count <= _RARE_ROW_FRACTION * rows
        if is_rare and longest >= max(_MANY_LINES, _MIN_SWALLOWED_FRACTION * location.number):
            location.warn(_READ_AS_ONE_CELL, where)


def read_table(
    stream: TextStream, table: Table, field: TextField, options: ReadOptions, location: Location
) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    for _ in range(table.header_lines):
        stream.readline()
    location.number = table.header_lines + 1
    row_lines: list[bytes] = []
    reread: deque[bytes] = deque()

    def feed() -> Iterator[str]:
        """Keeps the lines of the current row, so that they can be parsed again."""
        first = size = 0  # the row's first line that the parser has not had, and the row's bytes
        while line := reread.popleft() if reread else stream.readline(MAX_ROW_BYTES + 1):
            if not row_lines:
                first = size = 0
            row_lines.append(line)
            size += len(line)
            if size > MAX_ROW_BYTES:
                remedy = "Close its quotation mark, set data.quoting to false, or store such documents as JSON Lines."
                raise UserError(f"The row at {location} is over {MAX_ROW_BYTES >> 20} MiB. {remedy}")
            # Only an open quotation needs a second line, and it cannot end before the next quotation mark.
            if first == 0 or _QUOTE in line:
                yield decode(b"".join(row_lines[first:]))
                first = len(row_lines)

    parse = partial(
        csv.reader,
        delimiter=table.delimiter,
        skipinitialspace=table.padded,
        quoting=_quoting(options),
        strict=True,
    )
    reader = parse(feed())

    def take_first_line_only() -> list[str]:
        """The quotation mark was text, so the other lines are parsed again."""
        nonlocal reader
        reread.extendleft(reversed(row_lines[1:]))
        del row_lines[1:]
        reader = parse(feed())
        return decode(row_lines[0]).removesuffix("\n").split("\t")

    column, width = table.columns.index(field.name), len(table.columns)
    multiline_rows = _MultilineRows()
    tally = location.tally
    until_tally = 1 if tally else 0
    while True:
        location.number += len(row_lines)
        row_lines.clear()
        try:
            row = next(reader)
        except StopIteration:
            multiline_rows.warn_if_stray(location)
            return
        except csv.Error as error:
            if table.delimiter == "\t" and not options.quoting:  # many writers of TSV never quote
                row = take_first_line_only()
            elif "unexpected end of data" in str(error):
                remedy = "Fix the file, or set data.quoting to false if quotation marks are text in it."
                raise UserError(f"The quotation mark at {location} is never closed. {remedy}") from None
            else:
                yield location.skip("invalid quoting", size=sum(map(len, row_lines)))
                continue
        if len(row_lines) > 1 and options.quoting is None:
            lines = list(map(decode, row_lines))
            if table.may_be_unquoted and any('""' in line for line in lines):
                table = table._replace(may_be_unquoted=False)
            is_numbered = _are_numbered_rows(lines, table)
            if not (is_numbered or (table.may_be_unquoted and _look_like_rows(lines, table))):
                multiline_rows.add(len(lines), location)
            elif may_split_quoted_rows(table, options) and (
                is_numbered or (len(lines) >= _MANY_LINES and _are_full_rows(lines, table))
            ):
                location.warn(_READ_AS_ROWS)
                row = take_first_line_only()
            else:
                location.warn(_READ_AS_ONE_CELL)
        # Blank rows, DOS's end-of-file byte and the repeated headers of joined files are not records.
        if not "".join(row).strip(" \t\x1a") or row == table.columns:
            continue
        until_tally -= 1
        if until_tally == 0 and tally:
            until_tally = tally.add_and_stride(dict(zip(table.columns, row, strict=False)))
        if len(row) <= column or any(row[width:]):
            yield location.skip("wrong number of columns", size=sum(map(len, row_lines)))
        elif field.conversation:
            yield to_conversation(dict(zip(table.columns, row, strict=False)), field.conversation, location)
        elif is_valid(row[column]):
            yield row[column]
        else:
            yield location.skip("invalid Unicode", size=len(row[column]))
