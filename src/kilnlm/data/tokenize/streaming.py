"""A source that is tokenised behind the run, a bounded way ahead of what the run has asked for."""

import threading
from bisect import bisect_right
from collections.abc import Callable

from kilnlm.data.store.shards import Shard
from kilnlm.data.store.token_store import Store
from kilnlm.data.store.tokenized_source import Tokenised, describe_skip, stores_of
from kilnlm.data.tokenize.shard_jobs import POLL_SECONDS, Job, Part
from kilnlm.runtime import console
from kilnlm.runtime.errors import KilnError

Splitter = Callable[[Store, Store], tuple[Store, Store, bool]]
_CLOSE_SECONDS = 5.0


class Stream:
    """Its head, the first shards that cover `head_bytes`, is split as a whole source would be.

    Later shards only add to the training store, so nothing that a run has seen ever changes.
    """

    def __init__(self, job: Job, split: Splitter, head_bytes: int, window: int, needed: int | None) -> None:
        self.name = job.name
        self._job, self._parts, self._split = job, job.parts(), split
        self._head_bytes, self._window, self._needed = head_bytes, window, needed
        self._shards: list[Shard] = []
        self.head = self._train = self._held = Store([])
        self._by_hash = True
        self._marks = [(0, 0.0)]  # training tokens, and the share of the source that gave them
        self._reasons: set[str] = set()
        self._changed = threading.Condition()
        self._starved, self._ahead = False, 0
        self.ended = False
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._run, name="kilnlm-stream", daemon=True)
        self._thread.start()

    def wait(self, enough: Callable[[Store], bool]) -> Store:
        """The training store, once it is enough or the source has ended."""
        with self._changed:
            while not self.ended and not (self._has_head and enough(self._train)):
                if self._error is not None:
                    raise self._error
                self._starved = True
                self._changed.notify_all()
                self._changed.wait()
            return self._train

    def read_to(self, tokens: int | None) -> None:
        """Wait, with a progress bar, for so many training tokens or for the end."""
        with console.progress(f"Tokenising {self.name}") as show:

            def enough(store: Store) -> bool:
                share = max(self._marks[-1][1], store.tokens / tokens if tokens else 0)
                show(min(1.0, share), f"{console.count(store.tokens)} tokens")
                return tokens is not None and store.tokens >= tokens

            enough(self.wait(enough))

    def read_ahead_of(self, tokens: int) -> None:
        with self._changed:
            ahead = tokens + self._window
            self._ahead = max(self._ahead, ahead if self._needed is None else min(ahead, self._needed))
            self._changed.notify_all()

    def fraction_at(self, token: int) -> float:
        """The share of the source behind a training token that has been waited for. Below 1."""
        after = bisect_right(self._marks, token, key=lambda mark: mark[0], hi=len(self._marks) - 1)
        (low, start), (high, stop) = self._marks[max(1, after) - 1], self._marks[max(1, after)]
        return min(start + (stop - start) * (token - low) / max(1, high - low), 1 - 1e-9)

    def expected_tokens(self) -> float:
        """For the whole source, judged by its head alone."""
        self.wait(lambda _: True)
        tokens, share = self._marks[1]
        return max(tokens, 1) / max(share, 1e-12)

    def so_far(self) -> Tokenised:
        self.wait(lambda _: True)
        with self._changed:
            shards = list(self._shards)
            return Tokenised(self.name, stores_of(shards)[0], self._train, self._held, self._by_hash, shards)

    def close(self) -> None:
        with self._changed:
            self._job.cancelled.set()
            self._error = KilnError(f"The stream {self.name} is closed.")
            self._changed.notify_all()
        self._thread.join(_CLOSE_SECONDS)  # it may be stuck in a download

    @property
    def _has_head(self) -> bool:
        return len(self._marks) > 1

    def _run(self) -> None:
        try:
            for part in self._parts:
                try:
                    while not part.done:
                        if not self._await_demand(part):
                            return
                        if part.advance():
                            self._add(part.shards[-1], part.done and part is self._parts[-1])
                        else:
                            self._job.cancelled.wait(POLL_SECONDS)
                finally:
                    part.release()
        except BaseException as error:  # raised in the run, if it comes to need more
            with self._changed:
                self._error = error
                self._changed.notify_all()

    def _await_demand(self, part: Part) -> bool:
        with self._changed:
            while not self._job.cancelled.is_set():
                if (
                    self._starved
                    or not self._has_head
                    or self._train.tokens < self._ahead
                    or part.wanted_elsewhere
                ):
                    return True
                self._changed.wait(4 * POLL_SECONDS)
        return False

    def _add(self, shard: Shard, last: bool) -> None:
        with self._changed:
            self._shards.append(shard)
            if self._has_head:
                # Documents that the hash holds out may repeat those of the head, so they stay out.
                more = [shard.kept] if self._by_hash else [shard.held, shard.kept]
                self._train = Store(self._train.spans + more)
                for reason in shard.skips.counts.keys() - self._reasons:
                    console.say(f"{self.name}: skipped {describe_skip(shard.skips, reason)}")
            elif last or sum(one.size for one in self._shards) > self._head_bytes:
                self._train, self._held, self._by_hash = self._split(*stores_of(self._shards)[1:])
                self.head = self._train
            else:
                return
            self._reasons |= {reason for one in self._shards for reason in one.skips.counts}
            self._marks.append((self._train.tokens, max(shard.fraction, self._marks[-1][1])))
            self._starved, self.ended = False, last
            self._changed.notify_all()
