"""A source's records, filtered, hashed and gathered into bundles of about a megabyte."""

from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import accumulate, islice
from tempfile import TemporaryFile
from typing import Any, NamedTuple

from xxhash import xxh3_64, xxh3_64_intdigest

from kilnlm.data.readers import PIECE_CHARS, Input, LongText, Skipped, TokenRow
from kilnlm.data.tokenize.duplicates import Seen

BUNDLE_BYTES = 1 << 20
_BUNDLE_RECORDS = 1 << 14
_EXAMPLES = 3

Recut = Callable[[Iterator[str]], Iterator[tuple[str, str]]]


class Cursor(NamedTuple):
    """A place between two records."""

    input: int
    records: int = 0
    documents: int = 0
    """Those kept so far, for `max_rows`."""


@dataclass
class Skips:
    counts: Counter[str] = field(default_factory=Counter)
    examples: dict[str, list[str]] = field(default_factory=dict)

    def add(self, reason: str, places: Sequence[str], count: int = 1) -> None:
        self.counts[reason] += count
        self.examples[reason] = [*self.examples.get(reason, []), *places][:_EXAMPLES]

    def update(self, other: "Skips") -> None:
        for reason, count in other.counts.items():
            self.add(reason, other.examples[reason], count)


@dataclass
class Bundle:
    """Whole documents, or one piece of a long one."""

    items: list[Any] = field(default_factory=list)
    """All text or all TokenRows."""
    sizes: list[int] = field(default_factory=list)
    """The bytes of each text; for a row of ids, four an id."""
    hashes: list[int] = field(default_factory=list)
    """One for each document that ends here."""
    context: str | None = None
    """For a piece of a long document, the text before it: empty for the first piece."""
    skips: Skips = field(default_factory=Skips)
    cursor: Cursor | None = None
    """Where reading goes on; None inside a document."""
    fraction: float = 0.0
    """The share of the source read up to here."""
    last: bool = False


class Reader:
    def __init__(self, inputs: Sequence[Input], max_rows: int | None) -> None:
        self.inputs, self.max_rows = inputs, max_rows
        known = all(one.size is not None for one in inputs)
        self._before = [0, *accumulate(max(1, one.size or 0) if known else 1 for one in inputs)]

    def share_before(self, index: int, within: float = 0.0) -> float:
        start = self._before[index]
        return (start + (within and within * (self._before[index + 1] - start))) / self._before[-1]

    def bundles(self, start: Cursor, stop: int, seen: Seen | None, recut: Recut) -> Generator[Bundle]:
        """From `start` up to input `stop`. Starting at any bundle's cursor gives the bundles after it."""
        bundle, size, documents = Bundle(), 0, start.documents

        def sealed(records: int | None) -> Bundle:
            nonlocal bundle, size
            done, bundle, size = bundle, Bundle(), 0
            done.cursor = None if records is None else Cursor(index, records, documents)
            done.fraction = self.share_before(index, source.fraction_read())
            if self.max_rows:
                done.fraction = max(done.fraction, documents / self.max_rows)
            return done

        for index in range(start.input, stop):
            if documents == self.max_rows:
                break
            source, passed = self.inputs[index], start.records if index == start.input else 0
            with ExitStack() as stack:
                records = source.records()
                if isinstance(records, Generator):
                    stack.enter_context(closing(records))
                for number, record in enumerate(islice(records, passed, None), passed + 1):
                    if isinstance(record, Skipped):
                        bundle.skips.add(record.reason, [record.where])
                        continue
                    if bundle.items and type(record) is not type(bundle.items[0]):
                        yield sealed(number - 1)

                    if isinstance(record, LongText):
                        digest = xxh3_64()
                        pieces = _hashed(record.pieces, digest)
                        if seen is not None:
                            pieces = _spooled(pieces)
                            if not seen.add(digest.intdigest()):
                                bundle.skips.add("duplicate", [f"{source.name}, record {number}"])
                                continue
                        for context, text in recut(pieces):
                            if bundle.items:
                                yield sealed(None)
                            bundle.items, bundle.sizes, bundle.context = [text], [len(text.encode())], context
                        bundle.hashes.append(digest.intdigest())
                        size = BUNDLE_BYTES
                    else:
                        content = record.encode() if isinstance(record, str) else _row_bytes(record)
                        value = xxh3_64_intdigest(content)
                        if seen is not None and not seen.add(value):
                            bundle.skips.add("duplicate", [f"{source.name}, record {number}"])
                            continue
                        bundle.items.append(record)
                        bundle.hashes.append(value)
                        bundle.sizes.append(len(content) if isinstance(record, str) else 4 * len(record.ids))
                        size += len(content)

                    documents += 1
                    if size >= BUNDLE_BYTES or len(bundle.items) >= _BUNDLE_RECORDS:
                        yield sealed(number)
                    if documents == self.max_rows:
                        break
        bundle.cursor, bundle.last = Cursor(stop, 0, documents), True
        bundle.fraction = self.share_before(stop)
        yield bundle


def _row_bytes(row: TokenRow) -> bytes:
    return row.ids.astype("<u4").tobytes() + (b"" if row.counted is None else row.counted.tobytes())


def _hashed(pieces: Iterator[str], digest: xxh3_64) -> Iterator[str]:
    for piece in pieces:
        digest.update(piece.encode())
        yield piece


def _spooled(pieces: Iterator[str]) -> Iterator[str]:
    """Read the pieces to their end now, and give them again later."""

    def replay() -> Iterator[str]:
        with TemporaryFile("w+", encoding="utf-8", newline="") as file:
            for piece in pieces:
                file.write(piece)
            file.seek(0)
            yield ""
            while piece := file.read(PIECE_CHARS):
                yield piece

    again = replay()
    next(again)
    return again
