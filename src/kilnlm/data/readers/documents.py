"""From the rows of any format to documents: joined, filtered, and cut into pieces when long."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, groupby
from operator import itemgetter

from kilnlm.config.data import ReadOptions
from kilnlm.data.readers.place import Place
from kilnlm.data.readers.records import PIECE_CHARS, LongText, Record, Skipped, TokenRow
from kilnlm.data.readers.unicode import INVALID
from kilnlm.runtime.errors import UserError

ARTICLE_TITLE = r" ?= [^=\n][^\n]{0,500} = ?"
_ENOUGH_TO_JUDGE = 1000  # bad records; fewer may be one damaged spot in a long file


def gather(pieces: Iterable[str], longest: int = PIECE_CHARS) -> tuple[str, Iterator[str] | None]:
    """The whole text and None; or, when it is longer than `longest`, its start and the other pieces."""
    start, length, rest = [], 0, iter(pieces)
    for piece in rest:
        start.append(piece)
        if (length := length + len(piece)) > longest:
            return "".join(start), rest
    return "".join(start), None


def _long(pieces: Iterable[str]) -> LongText:
    return LongText(
        piece[at : at + PIECE_CHARS] for piece in pieces for at in range(0, len(piece), PIECE_CHARS)
    )


def join_articles(rows: Iterable[Record]) -> Iterator[Record]:
    is_title = re.compile(ARTICLE_TITLE + r"\s*").fullmatch
    others: list[Record] = []

    def numbered() -> Iterator[tuple[int, str]]:
        article = 0
        for row in rows:
            if isinstance(row, str):
                article += bool(is_title(row))
                if article or row.strip():
                    yield article, row if row.endswith("\n") else row + "\n"
            elif isinstance(row, LongText):
                yield from ((article, piece) for piece in row.pieces)
            else:
                others.append(row)

    for _, lines in groupby(numbered(), itemgetter(0)):
        yield LongText(map(itemgetter(1), lines))
        yield from others
        others.clear()
    yield from others


def documents(rows: Iterable[Record], options: ReadOptions, place: Place) -> Iterator[Record]:
    """Readers give texts of any length in either form; here each gets the form that its length calls for."""
    shortest = options.min_chars
    for row in rows:
        if type(row) is str and shortest < len(row) <= PIECE_CHARS and not row.isspace():
            yield row  # nearly every row
            continue
        if isinstance(row, LongText):
            row, rest = gather(row.pieces, max(PIECE_CHARS, shortest))
            if rest is not None:
                yield _long(chain([row], rest))
                continue
        if not isinstance(row, str):
            yield place.unwanted("empty") if isinstance(row, TokenRow) and not len(row.ids) else row
        elif not row or row.isspace():
            yield place.unwanted("empty")
        elif len(row) < shortest:
            yield place.unwanted("too short")
        else:
            yield row if len(row) <= PIECE_CHARS else _long([row])


def too_many_bad(bad: int, total: int, share: float) -> bool:
    """One is forgiven in a file too small for the share to allow it, unless the share is 0."""
    return bad > 0 and (bad == total or bad > max(share * total, share > 0))


def limit_bad(rows: Iterable[Record], share: float, name: str) -> Iterator[Record]:
    bad, total, first = 0, 0, None
    for row in rows:
        total += 1
        if isinstance(row, Skipped) and row.bad:
            bad, first = bad + 1, first or row
            if share == 0 or (bad >= _ENOUGH_TO_JUDGE and bad > share * total):
                break
        yield row
    if first and too_many_bad(bad, total, share):
        remedy = "Mend the file"
        if first.reason == INVALID:
            remedy = "Set data.encoding (such as cp1252) if the file is not UTF-8, or mend it"
        if bad < total or share == 0:
            remedy += f", or raise data.max_bad_fraction (now {share:g}) to skip such records"
        raise UserError(
            f"Cannot read {bad:,} of the {total:,} records seen in {name}. "
            f"The first is at {first.where}: {first.reason}. {remedy}."
        )
