"""A rank's part of a global batch, cut into micro batches and read one step ahead."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from kilnlm.data.sampling.batch import IGNORE_INDEX, Batch, Sampler, split_range
from kilnlm.data.sampling.candidates import CandidateSampler
from kilnlm.runtime.arithmetic import ceil_div
from kilnlm.runtime.distributed import World


class MicroBatch(NamedTuple):
    positions: range
    """Of its sequences in the run. There are fewer than the batch holds where it was padded."""
    batch: Batch


def even_micro_batch_size(sequences: int, max_size: int) -> int:
    """The smallest size that needs no more micro batches than `max_size` does, so that all are about full."""
    accumulation_steps = ceil_div(sequences, max_size)
    return ceil_div(sequences, accumulation_steps)


def micro_batches(
    read: Callable[[range], Batch], positions: range, world: World, max_size: int
) -> Iterator[MicroBatch]:
    """This rank's part of `positions`.

    Every rank gets as many micro batches, all of one shape and padded with empty sequences, as each forward and
    backward pass may hold collectives.
    """
    if not positions:
        return
    per_rank = ceil_div(len(positions), world.size)
    size = even_micro_batch_size(per_rank, max_size)
    mine = positions[world.rank * per_rank : (world.rank + 1) * per_rank]
    for indices in split_range(range(per_rank), size):
        chosen = mine[indices.start : indices.stop]
        yield MicroBatch(chosen, _pad_to(read(chosen), size))


def _pad_to(batch: Batch, size: int) -> Batch:
    missing = size - len(batch.lengths)
    if missing == 0:
        return batch
    padding = ((0, missing), (0, 0))
    return Batch(
        np.pad(batch.inputs, padding),
        np.pad(batch.targets, padding, constant_values=IGNORE_INDEX),
        np.pad(batch.lengths, (0, missing)),
        None if batch.documents is None else np.pad(batch.documents, padding),
    )


class Prefetcher:
    """Reads the next step's micro batches on a thread, while this step computes."""

    def __init__(
        self,
        sampler: Sampler,
        world: World,
        micro_batch_size: int,
        candidates: CandidateSampler | None = None,
    ) -> None:
        self._candidates = candidates
        self._sampler = sampler
        self._world = world
        self._micro_batch_size = micro_batch_size
        self._thread = ThreadPoolExecutor(1, "kilnlm-prefetch")
        self._prefetched: dict[range, Future[list[MicroBatch]]] = {}

    def read(self, positions: range) -> list[MicroBatch]:
        read = micro_batches(self._sampler.batch, positions, self._world, self._micro_batch_size)
        if self._candidates is None:
            return list(read)
        return [
            MicroBatch(where, self._candidates.attach(batch, where.start + np.arange(len(batch.lengths))))
            for where, batch in read
        ]

    def take(self, positions: range, *, prefetch_next: bool) -> list[MicroBatch]:
        """A batch is a pure function of its positions, so a wrong guess at the next ones only wastes a read."""
        future = self._prefetched.get(positions)
        taken = future.result() if future else self.read(positions)
        self._prefetched = {}
        if prefetch_next:
            following = range(positions.stop, positions.stop + len(positions))
            self._prefetched[following] = self._thread.submit(self.read, following)
        return taken

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)
