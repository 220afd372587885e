"""CSV and TSV, as programs and spreadsheets write them."""

import csv
import io
import re
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

from kilnlm.data.readers.fields import USUAL, TextField, choose_field, named
from kilnlm.data.readers.place import Place
from kilnlm.data.readers.records import Record
from kilnlm.data.readers.stream import HEAD, TextStream
from kilnlm.data.readers.unicode import INVALID, decode, is_valid
from kilnlm.runtime.errors import UserError

MAX_ROW_BYTES = 32 << 20
_TITLE_LINES = 20
_QUOTE = ord('"')
_NAME = re.compile(r"\s*(?!\d+\s*$)([\w#][\w#.:/()%-]*( [\w#.:/()%-]+){0,3}(?<!\.))?\s*")
_NUMBER_OR_DATE = re.compile(r"[\d\s.,:/+%eETZ-]*|(?i:true|false|nan|null|n/a)")


@dataclass(frozen=True)
class Table:
    delimiter: str
    padded: bool
    """Spaces follow each delimiter."""
    first_line: int
    """The number of lines above the data."""
    columns: list[str]
    rows: list[list[str]]
    """The first few."""

    @property
    def regularity(self) -> float:
        return sum(len(row) == len(self.columns) for row in self.rows) / max(len(self.rows), 1)

    def field(self, wanted: str | None, file: str) -> TextField:
        holds_text = {
            name: any(not _NUMBER_OR_DATE.fullmatch(cell) for row in self.rows for cell in row[i : i + 1])
            for i, name in enumerate(self.columns)
        }
        return choose_field(holds_text, wanted, file)


def _as_table(text: str, delimiter: str, wanted: str | None) -> Table | None:
    reader = csv.reader(io.StringIO(text), delimiter=delimiter)
    rows: list[tuple[int, list[str]]] = []
    with suppress(csv.Error):
        rows.extend((reader.line_num, row) for row in islice(reader, 200) if "".join(row).strip())
    if not rows:
        return None
    width = Counter(len(row) for _, row in reversed(rows)).most_common(1)[0][0]
    full = [i for i, (_, row) in enumerate(rows) if len(row) == width]
    # A title that a spreadsheet padded to the table's width has one cell filled.
    top = next((i for i in full if sum(map(bool, rows[i][1])) >= min(width, 2)), full[0])
    known = [i for i, (_, row) in enumerate(rows[:_TITLE_LINES]) if named(row, wanted)]
    known = [i for i in known if i <= top or width == 1 or all(map(_NAME.fullmatch, rows[i][1]))]
    top = next((i for i in known if i in full), known[0] if known else top)
    line, header = rows[top]
    if known or all(map(_NAME.fullmatch, header)):
        padded = len(header) > 1 and all(cell.startswith(" ") for cell in header[1:])
        columns = [cell.strip() for cell in header]
        return Table(delimiter, padded, line, columns, [row for _, row in rows[top + 1 :]])
    return Table(delimiter, False, 0, [str(i + 1) for i in range(width)], [row for _, row in rows])


def find_table(head: bytes, wanted: str | None, declared: bool) -> Table | None:
    """Without a name that declares it, only a regular table with a known text column counts as one."""
    text = decode(head)
    if not declared:
        names = "|".join(USUAL if wanted is None else [re.escape(wanted)])
        top = "\n".join(text.split("\n", _TITLE_LINES)[:_TITLE_LINES])[:4096]
        if not re.search(rf'(?im)(^|[,;\t|])[ "]*({names})[ "]*($|[,;\t|])', top):
            return None
    if len(head) == HEAD and "\n" in text:
        text = text[: text.rindex("\n")]
    tables = [table for delimiter in ",\t;|" if (table := _as_table(text, delimiter, wanted))]
    best = max(
        tables,
        key=lambda table: (
            bool(named(table.columns, wanted)),
            table.first_line > 0 and len(table.columns) > 1,
            table.regularity,
            len(table.columns),
        ),
        default=None,
    )
    if best is None or declared:
        return best
    plausible = named(best.columns, wanted) and all(map(_NAME.fullmatch, best.columns)) and not best.padded
    return best if plausible and len(best.columns) > 1 and best.regularity >= 0.9 else None


class _Lines:
    """Feeds the parser, and keeps the current row's lines so that they can be read again."""

    def __init__(self, stream: TextStream, place: Place) -> None:
        self.stream, self.place = stream, place
        self.row: list[bytes] = []
        self.again: deque[bytes] = deque()
        self.size = 0
        self.ended = False

    def __iter__(self) -> "_Lines":
        return self

    def __next__(self) -> str:
        row, again, readline = self.row, self.again, self.stream.readline
        first = len(row)
        while line := again.popleft() if again else readline(MAX_ROW_BYTES + 1):
            row.append(line)
            self.size += len(line)
            if self.size > MAX_ROW_BYTES:
                raise UserError(
                    f"The row at {self.place} is over {MAX_ROW_BYTES >> 20} MiB. Close its quotation mark, "
                    "or store documents this long as JSON Lines."
                )
            # Only an open quotation asks for a second line, and it cannot end before the next mark.
            if first == 0 or _QUOTE in line:
                return decode(b"".join(row[first:]))
        self.ended = True
        raise StopIteration


def read_table(stream: TextStream, table: Table, field: str, place: Place) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_BYTES))
    for _ in range(table.first_line):
        stream.readline()
    place.number = table.first_line + 1
    lines = _Lines(stream, place)
    reader = csv.reader(lines, delimiter=table.delimiter, skipinitialspace=table.padded, strict=True)
    column, width = table.columns.index(field), len(table.columns)
    while True:
        place.number += len(lines.row)
        lines.row, lines.size, lines.ended = [], 0, False
        try:
            if (row := next(reader, None)) is None:
                return
        except csv.Error:
            if table.delimiter == "\t":  # many writers of TSV never quote, so the mark was text
                lines.again.extendleft(reversed(lines.row[1:]))
                del lines.row[1:]
                row = decode(lines.row[0]).removesuffix("\n").split("\t")
            elif lines.ended:
                raise UserError(
                    f"The quotation mark at {place} is never closed. Mend the file or download it again."
                ) from None
            else:
                yield place.bad("invalid quoting")
                continue
        if not any(cell.strip(" \t\x1a") for cell in row) or row == table.columns:
            continue
        if len(row) <= column or any(row[width:]):
            yield place.bad("wrong number of columns")
        else:
            yield row[column] if is_valid(row[column]) else place.bad(INVALID)
