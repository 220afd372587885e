"""This rank's micro batches, read a step ahead."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np

from kilnlm.data.sampling.batch import IGNORE_INDEX, Batch, Sampler, split_range
from kilnlm.runtime.distributed import World

Pieces = list[tuple[range, Batch]]


def micro_batches(
    read: Callable[[range], Batch], rows: range, world: World, most: int
) -> Iterator[tuple[range, Batch]]:
    """This rank's share of `rows`. Every rank gets as many pieces, of one shape, filled up with empty rows."""
    share = -(-len(rows) // world.size)
    size = -(-share // -(-share // most)) if share else 1
    mine = rows[world.rank * share : (world.rank + 1) * share]
    for places in split_range(range(share), size):
        piece = mine[places.start : places.stop]
        yield piece, _filled(read(piece), size)


def _filled(batch: Batch, size: int) -> Batch:
    if not (missing := size - len(batch.lengths)):
        return batch
    below = ((0, missing), (0, 0))
    return Batch(
        np.pad(batch.inputs, below),
        np.pad(batch.targets, below, constant_values=IGNORE_INDEX),
        np.pad(batch.lengths, (0, missing)),
        None if batch.documents is None else np.pad(batch.documents, below),
    )


class Feed:
    def __init__(self, sampler: Sampler, world: World, micro_batch_size: int) -> None:
        self.sampler, self.world, self.micro_batch_size = sampler, world, micro_batch_size
        self._thread = ThreadPoolExecutor(1, "kilnlm-feed")
        self._ahead: dict[range, Future[Pieces]] = {}

    def read(self, rows: range) -> Pieces:
        return list(micro_batches(self.sampler.batch, rows, self.world, self.micro_batch_size))

    def take(self, rows: range, more: bool) -> Pieces:
        """A batch is a pure function of its rows, so a wrong guess at the next ones only wastes a read."""
        pieces = self._ahead[rows].result() if rows in self._ahead else self.read(rows)
        following = range(rows.stop, rows.stop + len(rows))
        self._ahead = {following: self._thread.submit(self.read, following)} if more else {}
        return pieces

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
