"""Which row each position of a run gets."""

from functools import lru_cache
from typing import Protocol

from kilnlm.data.sampling.batch import Batch
from kilnlm.data.sampling.order import Interleave, Permutation
from kilnlm.data.sampling.packing import Cutter, Row
from kilnlm.data.store.token_store import Store
from kilnlm.data.tokenize.streaming import Stream

_permutation = lru_cache(maxsize=256)(Permutation)


class Feed(Protocol):
    """The endless rows of one source."""

    @property
    def rows(self) -> int | None: ...

    def row(self, position: int) -> Row: ...

    def epochs_at(self, position: int) -> float: ...


class StoreFeed:
    """Every row once an epoch, in another order each time."""

    def __init__(self, store: Store, cutter: Cutter, key: str) -> None:
        self._store, self._key = store, key
        self.rows = cutter.count(store)

    def row(self, position: int) -> Row:
        epoch, index = divmod(position, self.rows)
        return self._store, _permutation(self.rows, self._key, epoch)(index)

    def epochs_at(self, position: int) -> float:
        return position / self.rows


class StreamFeed:
    """The first epoch is shuffled window by window, each once it is whole; later ones as a store is."""

    rows = None

    def __init__(self, stream: Stream, cutter: Cutter, key: str, window_tokens: int) -> None:
        self._stream, self._cutter, self._key = stream, cutter, key
        self._window = max(1, window_tokens // cutter.seq_len)
        self._reached = 0, Store([])

    def reach(self, rows: int) -> Store:
        """A store with at least so many rows, or else the whole source."""
        reached, store = self._reached
        if rows > reached:
            store = self._stream.wait(lambda store: self._cutter.count(store) >= rows)
            if self._cutter.count(store) >= rows:
                self._stream.read_ahead_of(self._cutter.bounds(store, rows - 1)[1])
            self._reached = rows, store
        return store

    def row(self, position: int) -> Row:
        first = position - position % self._window
        store = self.reach(first + self._window)
        rows = self._cutter.count(store)
        if position >= rows:
            return StoreFeed(store, self._cutter, self._key).row(position)
        shuffle = _permutation(min(self._window, rows - first), self._key, "window", first)
        return store, first + shuffle(position - first)

    def epochs_at(self, position: int) -> float:
        store = self.reach(position + 1)
        rows = self._cutter.count(store)
        if position >= rows:
            return position / rows
        return self._stream.fraction_at(self._cutter.bounds(store, position)[0])


class MixedSampler:
    """Takes rows from feeds in proportion to their weights. One feed may stand for several sources."""

    def __init__(
        self,
        feeds: list[Feed],
        names: list[list[str]],
        weights: list[float],
        sizes: list[float],
        cutter: Cutter,
    ) -> None:
        self._feeds, self._names, self._sizes, self._cutter = feeds, names, sizes, cutter
        self._interleave = Interleave(weights)
        rows = [feed.rows for feed in feeds]
        self.sequences_per_epoch = None if None in rows else sum(filter(None, rows))

    def batch(self, positions: range) -> Batch:
        picks = map(self._interleave, positions)
        return self._cutter.batch([self._feeds[feed].row(position) for feed, position in picks])

    def epochs_at(self, position: int) -> float:
        if self.sequences_per_epoch is not None:
            return position / self.sequences_per_epoch
        total = sum(self._sizes)
        return sum(
            size / total * done for size, done in zip(self._sizes, self._epochs(position), strict=True)
        )

    def source_epochs_at(self, position: int) -> dict[str, float]:
        return {
            name: done
            for names, done in zip(self._names, self._epochs(position), strict=True)
            for name in names
        }

    def _epochs(self, position: int) -> list[float]:
        counts = self._interleave.counts(position)
        return [feed.epochs_at(count) for feed, count in zip(self._feeds, counts, strict=True)]
