"""CSV and TSV, as programs and spreadsheets write them."""

import csv
import io
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from statistics import mode
from typing import NamedTuple

from kilnlm.data.readers.formats.fields import USUAL_NAMES, matching_names
from kilnlm.data.readers.formats.text_io import HEAD_BYTES, TextStream, decode, is_valid
from kilnlm.data.readers.records import Location, Record
from kilnlm.runtime.errors import UserError

MAX_ROW_BYTES = 32 << 20
_TITLE_ROWS = 20  # within which the header must lie
_SAMPLE_ROWS = 200
_MIN_REGULARITY = 0.9
_QUOTE = ord('"')  # `in` finds an int in bytes much sooner than a one-byte string
# Empty, or up to four words that are neither a number nor a sentence.
_COLUMN_NAME = re.compile(r"\s*(?!\d+\s*$)([\w#][\w#.:/()%-]*( [\w#.:/()%-]+){0,3}(?<!\.))?\s*")
_NUMBER_OR_DATE = re.compile(r"[\d\s.,:/+%eETZ-]*|(?i:true|false|nan|null|n/a)")


class Table(NamedTuple):
    delimiter: str
    columns: list[str]
    holds_text: dict[str, bool]
    header_lines: int  # titles included
    padded: bool  # a space follows each delimiter
    regularity: float  # the fraction of the sampled rows that are as wide as the header


def _is_header(row: list[str]) -> bool:
    return all(map(_COLUMN_NAME.fullmatch, row))


def _parse_sample(text: str, delimiter: str, wanted: str | None) -> Table | None:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter)
    rows: dict[int, list[str]] = {}  # by the line at which each ends
    with suppress(csv.Error):
        rows.update((reader.line_num, row) for row in islice(reader, _SAMPLE_ROWS) if "".join(row).strip())
    if not rows:
        return None
    width = mode(len(row) for row in reversed(rows.values()))  # a tie goes to the later rows
    full = [line for line, row in rows.items() if len(row) == width]
    # The header is the first full row with two cells filled: a spreadsheet pads a title with empty ones.
    top = next((line for line in full if sum(map(bool, rows[line])) >= min(width, 2)), full[0])
    # A row that names the text column beats that, unless it looks like data.
    named = [line for line in islice(rows, _TITLE_ROWS) if matching_names(rows[line], wanted)]
    named = [line for line in named if line <= top or width == 1 or _is_header(rows[line])]
    if named:
        top = next((line for line in named if line in full), named[0])
    if named or _is_header(rows[top]):
        columns = [cell.strip() for cell in rows[top]]
    else:
        top, columns = 0, [str(number + 1) for number in range(width)]
    padded = top > 0 and len(columns) > 1 and all(cell.startswith(" ") for cell in rows[top][1:])
    body = [row for line, row in rows.items() if line > top]
    holds_text = {
        name: any(index < len(row) and not _NUMBER_OR_DATE.fullmatch(row[index]) for row in body)
        for index, name in enumerate(columns)
    }
    regularity = sum(len(row) == len(columns) for row in body) / max(len(body), 1)
    return Table(delimiter, columns, holds_text, top, padded, regularity)


def detect_table(head: bytes, wanted: str | None, declared: bool) -> Table | None:
    """Try each delimiter: csv.Sniffer fails on a title above the header, and on a single column."""
    text = decode(head)
    if not declared:  # most files here are prose, and a search for the header spares parsing them
        names = "|".join(USUAL_NAMES) if wanted is None else re.escape(wanted)
        top = "\n".join(text[:4096].split("\n")[:_TITLE_ROWS])
        if not re.search(rf'(?im)(^|[,;\t|])[ "]*({names})[ "]*($|[,;\t|])', top):
            return None
    if len(head) == HEAD_BYTES:
        text = text.rsplit("\n", 1)[0]  # the last line is cut

    def score(table: Table) -> tuple[bool, bool, float, int]:
        has_header = table.header_lines > 0 and len(table.columns) > 1
        return bool(matching_names(table.columns, wanted)), has_header, table.regularity, len(table.columns)

    tables = [_parse_sample(text, delimiter, wanted) for delimiter in ",\t;|"]
    best = max(filter(None, tables), key=score, default=None)
    if best is None or declared:
        return best
    # Prose has commas too, so an undeclared table must be regular and name its text column.
    is_named = matching_names(best.columns, wanted) and _is_header(best.columns) and not best.padded
    return best if is_named and len(best.columns) > 1 and best.regularity >= _MIN_REGULARITY else None


def read_table(stream: TextStream, table: Table, field: str, location: Location) -> Iterator[Record]:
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
                remedy = "Close its quotation mark, or store documents this long as JSON Lines."
                raise UserError(f"The row at {location} is over {MAX_ROW_BYTES >> 20} MiB. {remedy}")
            # Only an open quotation needs a second line, and it cannot end before the next quotation mark.
            if first == 0 or _QUOTE in line:
                yield decode(b"".join(row_lines[first:]))
                first = len(row_lines)

    parse = partial(csv.reader, delimiter=table.delimiter, skipinitialspace=table.padded, strict=True)
    reader = parse(feed())
    column, width = table.columns.index(field), len(table.columns)
    while True:
        location.number += len(row_lines)
        row_lines.clear()
        try:
            row = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if table.delimiter == "\t":  # many writers of TSV never quote, so the quotation mark was text
                reread.extendleft(reversed(row_lines[1:]))
                del row_lines[1:]
                row = decode(row_lines[0]).removesuffix("\n").split("\t")
                reader = parse(feed())
            elif "unexpected end of data" in str(error):
                raise UserError(f"The quotation mark at {location} is never closed. Fix the file.") from None
            else:
                yield location.skip("invalid quoting")
                continue
        # Blank rows, DOS's end-of-file byte and the repeated headers of joined files are not records.
        if not "".join(row).strip(" \t\x1a") or row == table.columns:
            continue
        if len(row) <= column or any(row[width:]):
            yield location.skip("wrong number of columns")
        else:
            yield row[column] if is_valid(row[column]) else location.skip("invalid Unicode")
