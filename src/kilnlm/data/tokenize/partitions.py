"""Tokenizing a source into its cache entry, by any number of processes that do not talk to each other.

The source's files are grouped into partitions. Each has a folder, `part-NNNNNN`, of numbered shards:

1. A shard is renamed into place when complete, so reading one needs no lock.
2. Only the process that holds the folder's `lock` file writes. Nobody waits for that lock: a process that
   finds it taken works on another partition, or polls for the shard.
3. Such a process also leaves a `NNNNNN.wanted` file. A stream holds its lock while it idles, and writes on
   when it sees that file.
4. The system drops the lock of a process that dies. The next holder resumes after the last shard, and writes
   the same bytes that the first would have.

So ranks split the files, runs share a cache, and the work of a killed job is taken over.
"""

import threading
import time
from collections.abc import Generator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path

from kilnlm.data.store.checksums import is_untouched, write_checksum
from kilnlm.data.store.file_arrays import FilePool
from kilnlm.data.store.shards import DamagedShard, ReadPosition, Shard, read_shard
from kilnlm.data.store.tokenized_source import join_shards
from kilnlm.data.tokenize.cache import explain_write_errors
from kilnlm.data.tokenize.chunks import SourceReader
from kilnlm.data.tokenize.duplicates import SeenHashes
from kilnlm.data.tokenize.encoding import ChunkEncoder
from kilnlm.data.tokenize.shard_writer import ShardWriter
from kilnlm.runtime import console, notices
from kilnlm.runtime.errors import UserError
from kilnlm.runtime.files import remove_file, remove_unfinished
from kilnlm.runtime.locks import Lock
from kilnlm.runtime.system.file_system import retry_while_open

# These three decide which files an entry holds, so they are part of the cache's format.
PARTITION_BYTES = 32_000_000  # of stored files
SHARD_BYTES = 32_000_000  # of text
FIRST_SHARD_BYTES = 1_000_000  # the source's first shards double from here, so that a stream starts soon
POLL_SECONDS = 0.03
# So much of a source's shards is verified at every start. Of the rest, only files that were touched are.
ALWAYS_VERIFIED_BYTES = 64_000_000


@dataclass
class TokenizeJob:
    """One source to tokenize into the cache entry at `folder`."""

    source_name: str
    folder: Path
    reader: SourceReader
    encoder: ChunkEncoder
    file_pool: FilePool
    val_fraction: float
    drop_duplicates: bool
    cancelled: threading.Event = field(default_factory=threading.Event)
    loaded_bytes: int = 0
    """The size of the shards that this process has loaded."""

    def partitions(self) -> list["Partition"]:
        inputs = self.reader.inputs
        if self.drop_duplicates or self.reader.max_documents is not None:
            # Whether a document is kept depends on all those before it.
            return [Partition(self, 0, len(inputs))]
        starts = [0]
        size = 0
        for index, file in enumerate(inputs):
            if size >= PARTITION_BYTES:
                starts.append(index)
                size = 0
            size += file.size
        return [Partition(self, start, stop) for start, stop in pairwise([*starts, len(inputs)])]


class Partition:
    """Consecutive inputs of a source, and those of their shards that this process has loaded."""

    def __init__(self, job: TokenizeJob, start_input: int, stop_input: int) -> None:
        self.shards: list[Shard] = []
        self._job = job
        self._start_input = start_input
        self._stop_input = stop_input
        self._folder = job.folder / f"part-{start_input:06}"
        self._lock: Lock | None = None
        self._lock_and_writer = ExitStack()
        self._writer: Generator[int] | None = None
        """`_write_shards`, suspended between two shards. None unless this process holds the lock."""

    @property
    def is_complete(self) -> bool:
        return bool(self.shards) and self.shards[-1].info.is_last

    @property
    def source_fraction_done(self) -> float:
        """The fraction of the whole source that the loaded shards cover."""
        if not self.shards:
            return 0.0
        return self.shards[-1].info.source_fraction - self._job.reader.source_fraction(self._start_input)

    @property
    def is_wanted_elsewhere(self) -> bool:
        """Whether another process waits for the shard that this one is to write next."""
        return self._writer is not None and self._wanted_path().exists()

    def load_next_shard(self) -> bool:
        """False if it is not on the disk, or is damaged."""
        if self.is_complete:
            return False
        path = self._shard_path(len(self.shards))
        try:
            self.shards.append(self._read_shard(path))
        except FileNotFoundError:
            return False
        except DamagedShard as damage:
            if self._writer is not None:
                notices.note(f"The cached shard {path} {damage}. It is made again.")
            return False
        except OSError as error:
            raise UserError(
                f"Cannot read {error.filename or path}: {error.strerror}. Delete it, and it is made again."
            ) from None
        if self.is_complete:
            self.release_lock()
        return True

    def load_or_write_next_shard(self) -> bool:
        """False if it is for another process to write."""
        if self.load_next_shard():
            return True
        with explain_write_errors(self._job.folder.parent):
            if self._writer is None:
                if not self._try_lock():
                    retry_while_open(self._wanted_path().touch)
                    return False
                remove_unfinished(self._folder)
                self._writer = self._lock_and_writer.enter_context(closing(self._write_shards()))
                if self.load_next_shard():  # the previous holder wrote it in the meantime
                    return True
            # A writer that resumes inside a long document first writes some earlier shards again.
            for written in self._writer:
                if written == len(self.shards):
                    remove_file(self._wanted_path())
                    break
            return self.load_next_shard()

    def release_lock(self) -> None:
        self._lock_and_writer.close()
        self._writer = None

    def _read_shard(self, path: Path) -> Shard:
        job = self._job
        is_early = job.loaded_bytes < ALWAYS_VERIFIED_BYTES
        verify = is_early or not is_untouched(path)
        shard = read_shard(path, job.file_pool, verify=verify)
        if verify and not is_early:
            with suppress(OSError):  # it only spares the next start this read
                write_checksum(path)
        job.loaded_bytes += path.stat().st_size
        return shard

    def _try_lock(self) -> bool:
        self._folder.mkdir(exist_ok=True)
        if self._lock is None:
            self._lock = Lock(self._folder / "lock")
        if not self._lock.acquire():
            return False
        self._lock_and_writer.callback(self._lock.release)
        return True

    def _shard_path(self, number: int) -> Path:
        return self._folder / f"{number:06}.shard"

    def _wanted_path(self) -> Path:
        return self._shard_path(len(self.shards)).with_suffix(".wanted")

    def _write_shards(self) -> Generator[int]:
        """Read, encode and write the rest of the partition. Yields the number of each shard written."""
        job = self._job
        number, position = self._find_resume_point()
        with ExitStack() as stack:
            seen = None
            if job.drop_duplicates:
                seen = SeenHashes(join_shards(self.shards[:number]).iter_document_hashes())
                stack.callback(seen.close)
            chunks = job.reader.read_chunks(position, self._stop_input, seen, job.encoder.split_long_text)
            stack.callback(chunks.close)
            encoded = job.encoder.encode_chunks(chunks, job.source_name)
            stack.callback(encoded.close)

            writer = ShardWriter(job.val_fraction)
            for chunk, tokens in encoded:
                if job.cancelled.is_set():
                    return
                writer.add(chunk, tokens)
                if chunk.is_last or writer.input_bytes >= self._target_shard_bytes(number):
                    writer.write(self._shard_path(number))
                    writer = ShardWriter(job.val_fraction, writer.unfinished_tokens)
                    yield number
                    number += 1

    def _find_resume_point(self) -> tuple[int, ReadPosition]:
        """The number and the start of the shard after the last one that ended between two documents."""
        for number in reversed(range(len(self.shards))):
            position = self.shards[number].info.resume_position
            if position is not None:
                return number + 1, position
        return 0, ReadPosition(self._start_input)

    def _target_shard_bytes(self, number: int) -> int:
        if self._start_input > 0:
            return SHARD_BYTES
        return min(SHARD_BYTES, FIRST_SHARD_BYTES * 2**number)


def tokenize_all(job: TokenizeJob) -> list[Shard]:
    """All the source's shards, once this process and any others have written those that the cache lacks."""
    partitions = job.partitions()
    for partition in partitions:
        while partition.load_next_shard():
            pass
    if not all(partition.is_complete for partition in partitions):
        _write_missing_shards(partitions, job.source_name)
    return [shard for partition in partitions for shard in partition.shards]


def _write_missing_shards(partitions: list[Partition], source_name: str) -> None:
    num_tokens = sum(shard.num_tokens for partition in partitions for shard in partition.shards)
    with console.progress(f"Tokenizing {source_name}") as show_progress, ExitStack() as stack:
        for partition in partitions:
            stack.callback(partition.release_lock)
        while True:
            for partition in partitions:
                while not partition.is_complete and partition.load_or_write_next_shard():
                    num_tokens += partition.shards[-1].num_tokens
                    fraction = sum(each.source_fraction_done for each in partitions)
                    show_progress(min(1.0, fraction), f"{console.format_count(num_tokens)} tokens")
            if all(partition.is_complete for partition in partitions):
                return
            time.sleep(POLL_SECONDS)  # other processes hold the locks of all that is left
