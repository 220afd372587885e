"""A source that a background thread tokenizes during training, a bounded way ahead of the sampler."""

import threading
from bisect import bisect_right
from collections.abc import Callable
from typing import NamedTuple

from kilnlm.data.store.shards import Shard
from kilnlm.data.store.token_store import TokenStore
from kilnlm.data.store.tokenized_source import TokenizedSource, join_shards, split_shards_by_hash
from kilnlm.data.store.validation_split import Split
from kilnlm.data.tokenize.partitions import POLL_SECONDS, Partition, TokenizeJob
from kilnlm.runtime import console
from kilnlm.runtime.errors import KilnError

_IDLE_POLL_SECONDS = 4 * POLL_SECONDS  # how often an idle stream looks for another process's `.wanted` file
_INTERRUPT_POLL_SECONDS = 0.5  # on Windows, Ctrl-C does not end a wait
_CLOSE_TIMEOUT_SECONDS = 5.0  # the thread may be stuck in a download
_JUST_BELOW_ONE = 1 - 1e-9
_TINY_FRACTION = 1e-12


class _Progress(NamedTuple):
    train_tokens: int
    source_fraction: float
    """The fraction of the source that gave those tokens."""


class TokenStream:
    """A training store that grows at its end, so nothing that a run has seen ever changes.

    The head, the first shards that cover `head_bytes`, is split into training and validation data by
    `split_head`. Later shards add to the training data only.
    """

    def __init__(
        self,
        job: TokenizeJob,
        *,
        head_bytes: int,
        read_ahead_tokens: int,
        needed_tokens: int | None,
    ) -> None:
        self.name = job.source_name
        self._job = job
        self._head_bytes = head_bytes
        self._read_ahead_tokens = read_ahead_tokens
        self._needed_tokens = needed_tokens

        # The state that both threads use. It is changed under this condition.
        self._changed = threading.Condition()
        self._shards: list[Shard] = []
        self._split = Split(TokenStore([]), TokenStore([]), by_hash=True)
        self.head = TokenStore([])
        """The training data of the head."""
        self._num_head_shards = 0
        self._progress = [_Progress(0, 0.0)]
        """At the start, after the head, and after each later shard."""
        self._reported_skip_reasons: set[str] = set()
        self._consumer_is_waiting = False
        self._target_tokens = 0
        self.has_ended = False
        self._error: BaseException | None = None

        self._thread = threading.Thread(target=self._produce, name="kilnlm-stream", daemon=True)
        self._thread.start()

    # The consumer's side

    def split_head(self, split: Callable[..., Split]) -> None:
        """Before any token is used. `split` takes the head's hash split, and `is_whole_source`."""
        self._wait_for_head()
        with self._changed:
            head_shards = self._shards[: self._num_head_shards]
            later_shards = self._shards[self._num_head_shards :]  # that another process has asked for
            is_whole_source = self.has_ended and not later_shards
            self._start_from_head(split(split_shards_by_hash(head_shards), is_whole_source=is_whole_source))
            for shard in later_shards:
                self._extend_training_data(shard)

    def wait_until(self, is_enough: Callable[[TokenStore], bool]) -> TokenStore:
        """The training store, once it is enough or the source has ended."""
        with self._changed:
            while not self.has_ended:
                if self._has_head and is_enough(self._split.train):
                    break
                if self._error is not None:
                    raise self._error
                self._consumer_is_waiting = True
                self._changed.notify_all()
                self._changed.wait(_INTERRUPT_POLL_SECONDS)
            return self._split.train

    def wait_with_progress_bar(self, train_tokens: int | None) -> None:
        """For so many training tokens, or with None for the end of the source."""
        with console.progress(f"Tokenizing {self.name}") as show_progress:

            def show(store: TokenStore) -> None:
                fraction = self._progress[-1].source_fraction
                if train_tokens:
                    fraction = max(fraction, store.num_tokens / train_tokens)
                show_progress(min(1.0, fraction), f"{console.format_count(store.num_tokens)} tokens")

            def is_enough(store: TokenStore) -> bool:
                show(store)
                return train_tokens is not None and store.num_tokens >= train_tokens

            show(self.wait_until(is_enough))

    def read_ahead_of(self, train_tokens: int) -> None:
        """Have the thread tokenize one window beyond this position, but not beyond what the run needs."""
        target = train_tokens + self._read_ahead_tokens
        if self._needed_tokens is not None:
            target = min(target, self._needed_tokens)
        with self._changed:
            self._target_tokens = max(self._target_tokens, target)
            self._changed.notify_all()

    def source_fraction_at(self, token: int) -> float:
        """The fraction of the source before a training token that has been waited for. Always below 1.

        It is interpolated within the token's shard, so it does not depend on how far the thread has read.
        """
        last = len(self._progress) - 1
        index = max(1, bisect_right(self._progress, token, key=lambda point: point.train_tokens, hi=last))
        before, after = self._progress[index - 1], self._progress[index]
        shard_fraction = after.source_fraction - before.source_fraction
        shard_tokens = max(1, after.train_tokens - before.train_tokens)
        fraction = before.source_fraction + shard_fraction * (token - before.train_tokens) / shard_tokens
        return min(fraction, _JUST_BELOW_ONE)

    def estimate_train_tokens(self) -> float:
        """For the whole source. It is extrapolated from the head alone, so a resume gets the same figure."""
        self._wait_for_head()
        head = self._progress[1]
        return max(head.train_tokens, 1) / max(head.source_fraction, _TINY_FRACTION)

    def snapshot(self) -> TokenizedSource:
        """What has been tokenized so far, which includes the head."""
        self._wait_for_head()
        with self._changed:
            shards = list(self._shards)
            return TokenizedSource(self.name, join_shards(shards), self._split, shards)

    def close(self) -> None:
        with self._changed:
            self._job.cancelled.set()
            self._error = KilnError(f"The stream {self.name} is closed.")
            self._changed.notify_all()
        self._thread.join(_CLOSE_TIMEOUT_SECONDS)

    @property
    def _has_head(self) -> bool:
        return len(self._progress) > 1

    def _wait_for_head(self) -> None:
        self.wait_until(lambda store: True)

    # The background thread's side

    def _produce(self) -> None:
        try:
            partitions = self._job.partitions()
            for partition in partitions:
                try:
                    self._produce_partition(partition, is_last=partition is partitions[-1])
                finally:
                    partition.release_lock()
        except BaseException as error:  # raised in the consumer, if it comes to need more
            with self._changed:
                self._error = error
                self._changed.notify_all()

    def _produce_partition(self, partition: Partition, *, is_last: bool) -> None:
        while not partition.is_complete and self._wait_for_demand(partition):
            if partition.load_or_write_next_shard():
                self._add_shard(partition.shards[-1], ends_source=is_last and partition.is_complete)
            else:
                self._job.cancelled.wait(POLL_SECONDS)

    def _wait_for_demand(self, partition: Partition) -> bool:
        """Until someone needs another shard. False if the stream is closed first."""
        with self._changed:
            while not self._job.cancelled.is_set():
                if (
                    self._consumer_is_waiting
                    or not self._has_head
                    or self._split.train.num_tokens < self._target_tokens
                    or partition.is_wanted_elsewhere
                ):
                    return True
                self._changed.wait(_IDLE_POLL_SECONDS)
        return False

    def _add_shard(self, shard: Shard, *, ends_source: bool) -> None:
        with self._changed:
            self._shards.append(shard)
            if self._has_head:
                self._extend_training_data(shard)
            elif ends_source or sum(each.info.input_bytes for each in self._shards) > self._head_bytes:
                self._num_head_shards = len(self._shards)
                self._start_from_head(split_shards_by_hash(self._shards))
            else:
                return
            self._consumer_is_waiting = False
            self.has_ended = ends_source
            self._changed.notify_all()

    def _start_from_head(self, split: Split) -> None:
        self._split = split
        self.head = split.train
        head_shards = self._shards[: self._num_head_shards]
        head_progress = _Progress(split.train.num_tokens, head_shards[-1].info.source_fraction)
        self._progress = [_Progress(0, 0.0), head_progress]
        for shard in head_shards:  # the summary that is printed on opening covers these
            self._reported_skip_reasons.update(shard.info.skipped.counts, shard.info.skipped.warnings.counts)

    def _extend_training_data(self, shard: Shard) -> None:
        # Documents that the hash selects may repeat the head's validation documents, so they are not trained
        # on.
        added = [shard.train] if self._split.by_hash else [shard.val, shard.train]
        self._split = self._split._replace(train=TokenStore(self._split.train.segments + added))
        source_fraction = max(shard.info.source_fraction, self._progress[-1].source_fraction)
        self._progress.append(_Progress(self._split.train.num_tokens, source_fraction))
        shard.info.skipped.tell(self.name, shard.info.input_bytes, self._reported_skip_reasons)
