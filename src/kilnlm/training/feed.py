"""This rank's micro batches, read a step ahead."""

from concurrent.futures import Future, ThreadPoolExecutor

from kilnlm.data.batch import Batch, Sampler
from kilnlm.inference.evaluation import micro_batches
from kilnlm.runtime.world import World

Pieces = list[tuple[range, Batch]]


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
