"""Filling the cache. Whichever process holds a part's lock writes its shards; the others pick them up.

That one rule lets ranks split the files, lets runs share a cache, and lets a killed job's work be taken over.
"""

import threading
import time
from collections.abc import Generator
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock, Timeout

from kilnlm.data.store.file_arrays import OpenFiles
from kilnlm.data.store.shards import Shard, ShardWriter, read_shard
from kilnlm.data.store.token_store import Store
from kilnlm.data.tokenize.cache import writing_to
from kilnlm.data.tokenize.chunks import Cursor, Reader
from kilnlm.data.tokenize.duplicates import Seen
from kilnlm.data.tokenize.encoding import Encoder
from kilnlm.runtime import console
from kilnlm.runtime.files import sweep_unfinished

PART_BYTES = 32_000_000
FIRST_SHARD_BYTES = 1_000_000  # doubling from here, so that a stream starts soon
SHARD_BYTES = 32_000_000
POLL_SECONDS = 0.03


@dataclass
class Job:
    """One source to tokenise."""

    name: str
    folder: Path
    reader: Reader
    encoder: Encoder
    files: OpenFiles
    val_fraction: float
    drop_duplicates: bool
    cancelled: threading.Event = field(default_factory=threading.Event)

    def parts(self) -> list["Part"]:
        """Runs of inputs that can be tokenised apart, unless a document's fate depends on those before."""
        inputs, starts, size = self.reader.inputs, [0], 0
        in_order = self.drop_duplicates or self.reader.max_rows is not None
        for index, one in enumerate(inputs):
            if size >= PART_BYTES and not in_order:
                starts.append(index)
                size = 0
            size += PART_BYTES if one.size is None else one.size
        return [
            Part(self, start, stop) for start, stop in zip(starts, [*starts[1:], len(inputs)], strict=True)
        ]


class Part:
    def __init__(self, job: Job, start: int, stop: int) -> None:
        self.shards: list[Shard] = []
        self._job, self._start, self._stop = job, start, stop
        self._folder = job.folder / f"part-{start:06}"
        self._claim = ExitStack()
        self._writing: Generator[int] | None = None

    @property
    def done(self) -> bool:
        return bool(self.shards) and self.shards[-1].last

    @property
    def share_done(self) -> float:
        """Of the whole source."""
        return self.shards[-1].fraction - self._job.reader.share_before(self._start) if self.shards else 0.0

    @property
    def wanted_elsewhere(self) -> bool:
        """Whether another process waits for the shard that this one is to write next."""
        return self._writing is not None and self._next(".wanted").exists()

    def load(self) -> bool:
        """Take the next shard from the disk, if it is there."""
        if self.done:
            return False
        try:
            self.shards.append(read_shard(self._next(), self._job.files))
        except FileNotFoundError:
            return False
        except (ValueError, KeyError, TypeError):
            if self._writing is not None:
                console.warn(f"The cached shard {self._next()} is damaged, and is made again.")
            return False
        if self.done:
            self.release()
        return True

    def advance(self) -> bool:
        """Get one more shard, writing it if need be. False if it is for another process to write."""
        if self.load():
            return True
        with writing_to(self._job.folder.parent):
            if self._writing is None:
                self._folder.mkdir(exist_ok=True)
                try:
                    self._claim.enter_context(FileLock(self._folder / "lock", timeout=0, thread_local=False))
                except Timeout:
                    self._next(".wanted").touch()
                    return False
                sweep_unfinished(self._folder)
                self._writing = self._claim.enter_context(closing(self._write()))
                if self.load():
                    return True
            if len(self.shards) in self._writing:  # runs the writer up to that shard
                self._next(".wanted").unlink(missing_ok=True)
            return self.load()

    def release(self) -> None:
        self._claim.close()
        self._writing = None

    def _next(self, suffix: str = ".shard") -> Path:
        return self._folder / f"{len(self.shards):06}{suffix}"

    def _write(self) -> Generator[int]:
        """Write shards, and yield their numbers, from the last one that ended between two documents."""
        job, cursor, number = self._job, Cursor(self._start), 0
        for index, shard in enumerate(self.shards):
            if shard.cursor is not None:
                cursor, number = shard.cursor, index + 1
        with ExitStack() as stack:
            seen = None
            if job.drop_duplicates:
                written = Store(span for shard in self.shards[:number] for span in (shard.kept, shard.held))
                seen = stack.enter_context(closing(Seen(written.hashes())))
            bundles = stack.enter_context(
                closing(job.reader.bundles(cursor, self._stop, seen, job.encoder.recut))
            )
            writer = ShardWriter(job.val_fraction, 0)
            for bundle, tokens in stack.enter_context(closing(job.encoder.encode_all(bundles, job.name))):
                if job.cancelled.is_set():
                    return
                writer.add(bundle, tokens)
                full = SHARD_BYTES if self._start else min(SHARD_BYTES, FIRST_SHARD_BYTES << min(number, 32))
                if bundle.last or writer.size >= full:
                    writer.write(self._folder / f"{number:06}.shard")
                    writer = ShardWriter(job.val_fraction, writer.open_tokens)
                    yield number
                    number += 1


def complete(parts: list[Part], name: str) -> list[Shard]:
    """All the shards, once this process and any others have written those that are missing."""
    for part in parts:
        while part.load():
            pass
    if not all(part.done for part in parts):
        with console.progress(f"Tokenising {name}") as show, ExitStack() as stack:
            tokens = sum(len(shard.kept.ids) + len(shard.held.ids) for part in parts for shard in part.shards)
            for part in parts:
                stack.callback(part.release)
            while unfinished := [part for part in parts if not part.done]:
                for part in unfinished:
                    while not part.done and part.advance():
                        tokens += len(part.shards[-1].kept.ids) + len(part.shards[-1].held.ids)
                        show(
                            min(1.0, sum(one.share_done for one in parts)), f"{console.count(tokens)} tokens"
                        )
                if not all(part.done for part in unfinished):
                    time.sleep(POLL_SECONDS)
    return [shard for part in parts for shard in part.shards]
