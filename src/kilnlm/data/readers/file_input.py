"""From one file, local or on the Hub, to its documents: read, joined, filtered, and cut when long."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, groupby, islice
from typing import IO, Self

from kilnlm.config.data import FIRST_PIPELINE_VERSION, Source
from kilnlm.data.readers.formats.detection import FileFormat, detect_format, read_rows
from kilnlm.data.readers.formats.plain_text import ARTICLE_TITLE, gather
from kilnlm.data.readers.reader_messages import SAVE_AS_JSON_LINES, explain_os_errors, stop_in_doubt
from kilnlm.data.readers.records import (
    INPUT_IDS,
    PIECE_CHARS,
    Location,
    LongText,
    ReadWarning,
    Record,
    Skipped,
    TokenRow,
)
from kilnlm.data.readers.text_share import TextTally
from kilnlm.runtime.errors import UserError

_BUFFER_BYTES = 8192  # naming a size spares asking the system whether the file is a terminal
_BAD_RECORDS_TO_STOP_EARLY = 1000  # fewer may be one damaged spot in a long file

MOSTLY_LEFT_OUT = 1 / 3  # a share that one language of a parallel corpus stays well above
MIN_RECORDS_TO_JUDGE = 10
_MIN_CHARS_TO_JUDGE = 1 << 16  # where there are fewer records
_TALLY_STRIDE = 31
_SAMPLE_RECORDS = MIN_RECORDS_TO_JUDGE * _TALLY_STRIDE
_SAMPLE_CHARS = 1 << 20


class FileInput:
    def __init__(
        self,
        name: str,
        size: int,
        stamp: str,
        open: Callable[[], IO[bytes]],
        source: Source,
        is_text: bool | None = None,
        has_conversations: bool = False,
    ):
        """`is_text` and `has_conversations` are answers stored earlier, which spare opening the file."""
        self.name, self.size, self.stamp = name, size, stamp
        self._open, self._source = open, source
        self._format: FileFormat | None = None
        self._is_text = is_text
        self._has_conversations = has_conversations
        self.is_local = False
        self._limits_bad_records = True
        self._location = Location(name)
        self.warns_of_text_left_out = True
        """False where that has been said of the whole source."""
        is_first_version = source.pipeline_version == FIRST_PIPELINE_VERSION
        self.may_differ_from_first_version = not is_first_version and bool(
            source.encoding or ".tsv" in name.lower()
        )
        """Judged by its name, which spares a download, until `find_inputs` knows better of a local file."""

    @classmethod
    def local(cls, name: str, real_path: str, source: Source) -> Self:
        """`real_path` is absolute, and free of links."""
        with explain_os_errors(name):
            stat = os.stat(name)  # noqa: PTH116 - a Path for each file would double the time
        stamp = f"{real_path}:{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}"
        file = cls(name, stat.st_size, stamp, lambda: open(real_path, "rb", _BUFFER_BYTES), source)  # noqa: PTH123, SIM115
        file.is_local = True
        return file

    def __str__(self) -> str:
        return self.name

    def open(self) -> IO[bytes]:
        return self._open()

    @property
    def location(self) -> Location:
        """Of the latest record."""
        return self._location

    @property
    def has_stored_kind(self) -> bool:
        return self._is_text is not None

    @property
    def is_text(self) -> bool:
        """As opposed to token ids."""
        if self._is_text is not None:
            return self._is_text
        field = self.format().field
        return field is None or field.name != INPUT_IDS

    @property
    def has_conversations(self) -> bool:
        if self.has_stored_kind:
            return self._has_conversations
        field = self.format().field
        return field is not None and bool(field.conversation)

    def format(self) -> FileFormat:
        if self._format is None:
            with explain_os_errors(self.name), self._open() as file:
                self._format = detect_format(file, self.name, self.size, self._source)
        return self._format

    def treat_as_text_in_folder(self) -> None:
        """Among other texts, an unreadable one is a skipped document and not an error."""
        if self.format().kind != "text":
            self.stamp += ":as text"  # decided by its neighbours, which the stamp does not cover
            self._format = self.format()._replace(
                kind="text", field=None, problem=None, table=None, doubt=None
            )
        self._limits_bad_records = self._source.max_bad_fraction == 0

    def fraction_read(self) -> float:
        return min(self._location.fraction(), 1.0)

    def take_warnings(self) -> list[ReadWarning]:
        warnings, self._location.warnings = self._location.warnings, []
        return warnings

    def tally_start(self, tally: TextTally) -> list[ReadWarning]:
        """Add the first records to `tally`. Returns the warnings about them; errors wait for the real reading."""
        location = Location(self.name, tally=tally)
        max_chars = tally.chars + _SAMPLE_CHARS
        with explain_os_errors(self.name), self._open() as file, suppress(UserError):
            rows = read_rows(file, self.size, self.format(), self._source, location)
            # The Arrow reader samples before its first row.
            for _ in islice(rows, 1 if self.format().kind == "arrow" else _SAMPLE_RECORDS):
                if tally.chars > max_chars:
                    break
        return location.warnings

    def records(self) -> Iterator[Record]:
        self._location = Location(self.name)
        return self._read(self._location, self._source)

    def _read(self, location: Location, source: Source) -> Iterator[Record]:
        with explain_os_errors(self.name), self._open() as file:
            # Detecting on the open file spares a Hub file a second download of its start.
            if self._format is None:
                self._format = detect_format(file, self.name, self.size, source)
                if self._format.doubt:
                    stop_in_doubt(self._format.doubt, source)
            field = self._format.field
            is_inferred = source.text_field is None and not (field and field.conversation)
            if field and field.name != INPUT_IDS and is_inferred and self.warns_of_text_left_out:
                location.tally = TextTally(field.name, is_guessed=field.guessed, stride=_TALLY_STRIDE)
            rows = read_rows(file, self.size, self._format, source, location)
            if self._limits_bad_records:
                rows = _limit_bad_records(rows, source, self.name)
            if source.join_articles and self._format.kind != "text":
                rows = _join_articles(rows)
            yield from _to_documents(rows, source.min_chars, location)
        _warn_if_mostly_left_out(location)
        location.tally = None  # the location stays for as long as the source is open
        location.fraction = lambda: 1.0


def _warn_if_mostly_left_out(location: Location) -> None:
    """The net under the choice of a field, which is made from the start of some files only."""
    tally = location.tally
    if tally is None or (tally.records < MIN_RECORDS_TO_JUDGE and tally.chars < _MIN_CHARS_TO_JUDGE):
        return
    share = tally.share()
    if share.fraction_beside_rival < MOSTLY_LEFT_OUT:
        message = "Most of the text is left out of {}. To read another field, set data.text_field."
        location.warn(
            message,
            f"{location.name} ({share.describe_left_out()}, and {tally.field!r} {share.fraction:.0%})",
        )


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
            yield location.skip("too short", bad=False, size=len(row))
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


def _remedy(reason: str, source: Source) -> str:
    if reason == "invalid Unicode" and source.encoding:
        return f"Check that the whole file is in data.encoding ({source.encoding})"
    if reason == "invalid Unicode":
        return "Set data.encoding (such as cp1252) if none of the file is UTF-8, or else convert it"
    if reason in ("not text", "no text field"):
        return "Check data.text_field (a dotted path such as messages.content names nested text), or fix the file"
    if reason in ("wrong number of columns", "invalid quoting"):
        return "Check data.delimiter, data.header_line and data.quoting, or fix the file"
    return SAVE_AS_JSON_LINES if reason.startswith("a record with over") else "Fix the file"


def _limit_bad_records(rows: Iterable[Record], source: Source, name: str) -> Iterator[Record]:
    max_fraction = source.max_bad_fraction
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
        remedy = _remedy(first.reason, source)
        if bad < total or max_fraction == 0:
            remedy += f", or raise data.max_bad_fraction (now {max_fraction:g}) to skip such records"
        problem = f"Cannot read {bad:,} of the {total:,} records seen in {name}."
        raise UserError(f"{problem} The first is at {first.where}: {first.reason}. {remedy}.")
