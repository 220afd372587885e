"""A store: ids in many files, seen as one sequence of documents."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from kilnlm.data.store.file_arrays import Column

BLOCK = 1 << 20


@dataclass(frozen=True)
class Span:
    """Consecutive ids in one file. A document may begin in one span and end in a later one."""

    ids: Column
    ends: Column | None = None
    """For each document that ends here, the position after its last id, plus `origin`."""
    hashes: Column | None = None
    """For each of those documents, a hash of its content."""
    counted: Column | None = None
    text_bytes: int | None = None
    longest: int | None = None
    """No document that ends here has more ids."""
    origin: int = 0
    separator: int | None = None
    """The id that bounds documents where there are no `ends`."""
    separator_leads: bool = False
    opens_source: bool = False
    """Another source comes before it, whose last document may have been cut short."""

    def cut(self, start: int, stop: int) -> Self:
        if (start, stop) == (0, len(self.ids)):
            return self
        first, last = start and self._ended_by(start), self._ended_by(stop)
        return replace(
            self,
            ids=self.ids.cut(start, stop),
            ends=self.ends and self.ends.cut(first, last),
            hashes=self.hashes and self.hashes.cut(first, last),
            counted=self.counted and self.counted.cut(start, stop),
            text_bytes=None,
            origin=self.origin + start,
        )

    def boundaries(self, start: int, stop: int) -> NDArray[np.int64]:
        """The positions from `start` to `stop` at which one document ends and the next begins."""
        if self.ends is None:
            return (
                np.flatnonzero(self.ids.read(start, stop) == self.separator)
                + start
                + (not self.separator_leads)
            )
        first = self._ended_by(start)
        # Unless documents are empty, no more of them than ids can end in the range.
        ends = self.ends.read(first, first + stop - start)
        return ends[: ends.searchsorted(self.origin + stop, "right")].astype(np.int64) - self.origin

    def _ended_by(self, position: int) -> int:
        return self.ends.rank(self.origin + position, position / max(1, len(self.ids))) if self.ends else 0


class Store:
    def __init__(self, spans: Iterable[Span]) -> None:
        self.spans = [span for span in spans if span.ids or span.ends]
        self._starts = [0, *accumulate(len(span.ids) for span in self.spans)]
        self._first_documents = [0, *accumulate(len(span.ends or ()) for span in self.spans)]
        self.tokens = self._starts[-1]
        self.documents = self._first_documents[-1]
        self.indexed = all(span.ends is not None for span in self.spans)
        # A loss mask beside token files is not labels: it goes with packing.
        self.has_labels = any(span.counted and span.hashes for span in self.spans)

    @classmethod
    def joined(cls, stores: Iterable["Store"]) -> "Store":
        return cls(
            span if index else replace(span, opens_source=True)
            for store in stores
            for index, span in enumerate(store.spans)
        )

    @property
    def text_bytes(self) -> int | None:
        sizes = [span.text_bytes for span in self.spans]
        return None if None in sizes else sum(filter(None, sizes))

    def pieces(self, start: int, stop: int) -> Iterator[tuple[Span, int, int, int]]:
        """Each span in a range of the store, the range within it, and the span's own position."""
        index = bisect_right(self._starts, start) - 1
        while start < stop:
            base, end = self._starts[index], min(stop, self._starts[index + 1])
            yield self.spans[index], start - base, end - base, base
            start, index = end, index + 1

    def read(self, start: int, stop: int) -> NDArray[Any]:
        parts = [span.ids.read(low, high) for span, low, high, _ in self.pieces(start, stop)]
        return (
            parts[0] if len(parts) == 1 else np.concatenate([np.empty(0, np.int64), *parts], dtype=np.int64)
        )

    def cut(self, start: int, stop: int) -> "Store":
        return Store(span.cut(low, high) for span, low, high, _ in self.pieces(start, stop))

    def document_end(self, index: int) -> int:
        if index < 0:
            return 0
        at = bisect_right(self._first_documents, index) - 1
        span = self.spans[at]
        assert span.ends is not None
        return self._starts[at] + span.ends[index - self._first_documents[at]] - span.origin

    def blocks(self) -> Iterator[NDArray[Any]]:
        """All the ids, a bounded number at a time."""
        for span in self.spans:
            for start in range(0, len(span.ids), BLOCK):
                yield span.ids.read(start, start + BLOCK)

    def document_lengths(self) -> Iterator[NDArray[np.int64]]:
        """The ids in each document, a bounded number of documents at a time."""
        previous = 0
        for span, base in zip(self.spans, self._starts, strict=False):
            for start in range(0, len(span.ends or ()), BLOCK):
                assert span.ends is not None
                ends = span.ends.read(start, start + BLOCK).astype(np.int64) + (base - span.origin)
                yield np.diff(ends, prepend=previous)
                previous = ends[-1]

    def longest(self) -> int:
        """No document has more ids."""
        known = [span.longest for span in self.spans]
        if None in known:
            return max((int(lengths.max()) for lengths in self.document_lengths()), default=0)
        return max(filter(None, known), default=0)

    def hashes(self) -> Iterator[NDArray[np.uint64]]:
        for span in self.spans:
            if span.hashes:
                yield from (span.hashes.read(at, at + BLOCK) for at in range(0, len(span.hashes), BLOCK))

    def sample(self, pieces: int, size: int) -> Iterator[tuple[int, NDArray[Any]]]:
        """Positions and the ids there, evenly from the first id to the last; a small store in full."""
        last = max(0, self.tokens - size)
        for start in sorted({last * index // (pieces - 1) for index in range(pieces)} if last else {0}):
            yield start, self.read(start, min(start + size, self.tokens))
