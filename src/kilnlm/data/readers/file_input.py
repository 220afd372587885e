"""From one file, local or on the Hub, to its documents: read, joined, filtered, and cut when long."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, groupby
from pathlib import Path
from typing import IO, Self

from kilnlm.config.data import Source
from kilnlm.data.readers.formats.detection import FileFormat, detect_format, read_rows
from kilnlm.data.readers.formats.plain_text import ARTICLE_TITLE, gather
from kilnlm.data.readers.reader_messages import explain_os_errors
from kilnlm.data.readers.records import PIECE_CHARS, Location, LongText, Record, Skipped, TokenRow
from kilnlm.runtime.errors import UserError

_BAD_RECORDS_TO_STOP_EARLY = 1000  # fewer may be one damaged spot in a long file


class FileInput:
    def __init__(self, name: str, size: int, stamp: str, open: Callable[[], IO[bytes]], source: Source):
        self.name, self.size, self.stamp = name, size, stamp
        self._open, self._source = open, source
        self._format: FileFormat | None = None
        self._limits_bad_records = True
        self._location = Location(name)

    @classmethod
    def local(cls, path: Path, source: Source) -> Self:
        with explain_os_errors(str(path)):
            stat = path.stat()
        stamp = f"{path.resolve()}:{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}"
        absolute = path.absolute()
        return cls(str(path), stat.st_size, stamp, lambda: absolute.open("rb"), source)

    def __str__(self) -> str:
        return self.name

    def format(self) -> FileFormat:
        if self._format is None:
            with explain_os_errors(self.name), self._open() as file:
                self._format = detect_format(file, self.name, self.size, self._source)
        return self._format

    def treat_as_text_in_folder(self) -> None:
        """Among other texts, an unreadable one is a skipped document and not an error."""
        if self.format().kind != "text":
            self.stamp += ":as text"  # decided by its neighbours, which the stamp does not cover
        self._format = FileFormat("text")
        self._limits_bad_records = self._source.max_bad_fraction == 0

    def fraction_read(self) -> float:
        return min(self._location.fraction(), 1.0)

    def records(self) -> Iterator[Record]:
        self._location = Location(self.name)
        return self._read(self._location, self._source)

    def _read(self, location: Location, source: Source) -> Iterator[Record]:
        with explain_os_errors(self.name), self._open() as file:
            # Detecting on the open file spares a Hub file a second download of its start.
            self._format = self._format or detect_format(file, self.name, self.size, source)
            rows = read_rows(file, self.size, self._format, source, location)
            if self._limits_bad_records:
                rows = _limit_bad_records(rows, source.max_bad_fraction, self.name)
            if source.join_articles and self._format.kind != "text":
                rows = _join_articles(rows)
            yield from _to_documents(rows, source.min_chars, location)
        location.fraction = lambda: 1.0


def _to_documents(rows: Iterable[Record], min_chars: int, location: Location) -> Iterator[Record]:
    """Readers give a text of any length as a str or a LongText; here it gets the form for its length."""
    for row in rows:
        if type(row) is str and min_chars < len(row) <= PIECE_CHARS and not row.isspace():
            yield row  # nearly every row
            continue
        if isinstance(row, LongText):
            rest = row.pieces
            row = gather(rest, max(PIECE_CHARS, min_chars))
            if len(row) > max(PIECE_CHARS, min_chars):
                yield _cut(chain([row], rest))
                continue
        if not isinstance(row, str):
            is_empty = isinstance(row, TokenRow) and len(row.ids) == 0
            yield location.skip("empty", bad=False) if is_empty else row
        elif not row or row.isspace():
            yield location.skip("empty", bad=False)
        elif len(row) < min_chars:
            yield location.skip("too short", bad=False)
        else:
            yield row if len(row) <= PIECE_CHARS else _cut([row])


def _cut(texts: Iterable[str]) -> LongText:
    return LongText(text[at : at + PIECE_CHARS] for text in texts for at in range(0, len(text), PIECE_CHARS))


def _join_articles(rows: Iterable[Record]) -> Iterator[Record]:
    """Join WikiText's rows into one document per article. Skips follow the article that they lie in."""
    title = re.compile(ARTICLE_TITLE + r"\s*")
    skips: list[Record] = []

    def lines_by_article() -> Iterator[tuple[int, str]]:
        article = 0
        for row in rows:
            if isinstance(row, str):
                if title.fullmatch(row):
                    article += 1
                if article > 0 or row.strip():
                    yield article, row if row.endswith("\n") else row + "\n"
            elif isinstance(row, LongText):
                yield from ((article, piece) for piece in row.pieces)
            else:
                skips.append(row)

    for _, lines in groupby(lines_by_article(), key=lambda pair: pair[0]):
        yield LongText(line for _, line in lines)
        yield from skips
        skips.clear()
    yield from skips


def too_many_bad(bad: int, total: int, max_fraction: float) -> bool:
    """One is forgiven in a file too small for the fraction to allow it, unless the fraction is 0."""
    allowed = max(max_fraction * total, 1) if max_fraction > 0 else 0
    return bad > allowed or (total > 0 and bad == total)


def _limit_bad_records(rows: Iterable[Record], max_fraction: float, name: str) -> Iterator[Record]:
    bad, total, first = 0, 0, None
    for row in rows:
        total += 1
        if isinstance(row, Skipped) and row.bad:
            bad += 1
            first = first or row
            if max_fraction == 0 or (bad >= _BAD_RECORDS_TO_STOP_EARLY and bad > max_fraction * total):
                break
        yield row
    if first and too_many_bad(bad, total, max_fraction):
        remedy = "Fix the file"
        if first.reason == "invalid Unicode":
            remedy = "Set data.encoding (such as cp1252) if the file is not UTF-8, or fix it"
        if bad < total or max_fraction == 0:
            remedy += f", or raise data.max_bad_fraction (now {max_fraction:g}) to skip such records"
        problem = f"Cannot read {bad:,} of the {total:,} records seen in {name}."
        raise UserError(f"{problem} The first is at {first.where}: {first.reason}. {remedy}.")
