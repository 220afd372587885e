"""Exact deduplication by 64-bit content hash, in bounded memory."""

import sqlite3
from collections.abc import Iterable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kilnlm.data.store.token_store import TokenStore

_SQLITE_CACHE_KIB = 32_000
_HASHES_PER_BUCKET = 1 << 20  # 8 MiB, sorted in memory


class SeenHashes:
    """A set of 64-bit hashes that spills to disk."""

    def __init__(self, initial: Iterable[NDArray[np.uint64]] = ()) -> None:
        # An empty name gives a temporary database, which SQLite deletes however the process ends.
        self._database = sqlite3.connect("", check_same_thread=False)
        self._database.executescript(
            f"PRAGMA journal_mode = OFF; PRAGMA cache_size = -{_SQLITE_CACHE_KIB};"
            "CREATE TABLE seen (hash INTEGER PRIMARY KEY)"
        )
        for hashes in initial:
            for content_hash in hashes.tolist():
                self.add(content_hash)

    def add(self, content_hash: int) -> bool:
        """Whether the hash is new."""
        signed = content_hash - 2**63  # SQLite has no unsigned integers
        try:
            return self._database.execute("INSERT OR IGNORE INTO seen VALUES (?)", (signed,)).rowcount > 0
        except sqlite3.OperationalError as error:
            raise OSError(
                0, f"the hashes for --data.drop_duplicates do not fit in TMPDIR ({error})"
            ) from None

    def close(self) -> None:
        self._database.close()


class DuplicateCounts(NamedTuple):
    in_training: int
    """Training documents that repeat an earlier one."""
    validation_in_training: int
    """Validation documents that are also trained on: contamination."""


def count_duplicates(train: TokenStore, val: TokenStore) -> DuplicateCounts:
    """Equal hashes fall into the same bucket, so buckets are written to disk and counted one at a time."""
    num_buckets = 1 + (train.num_documents + val.num_documents) // _HASHES_PER_BUCKET
    in_training = validation_in_training = 0
    with TemporaryDirectory(prefix="kilnlm-", ignore_cleanup_errors=True) as scratch:
        train_buckets = _write_buckets(train, num_buckets, Path(scratch, "train"))
        val_buckets = _write_buckets(val, num_buckets, Path(scratch, "val"))
        for train_bucket, val_bucket in zip(train_buckets, val_buckets, strict=True):
            train_hashes = np.fromfile(train_bucket, "<u8")
            train_hashes.sort()
            in_training += int((train_hashes[1:] == train_hashes[:-1]).sum())

            val_hashes = np.fromfile(val_bucket, "<u8")
            matches = train_hashes.searchsorted(val_hashes, "right") - train_hashes.searchsorted(val_hashes)
            validation_in_training += int(np.count_nonzero(matches))
    return DuplicateCounts(in_training, validation_in_training)


def _write_buckets(store: TokenStore, num_buckets: int, folder: Path) -> list[Path]:
    """One file for each value of hash % num_buckets."""
    folder.mkdir()
    paths = [folder / str(bucket) for bucket in range(num_buckets)]
    for path in paths:
        path.touch()
    for hashes in store.iter_document_hashes():
        buckets = hashes % np.uint64(num_buckets)
        order = np.argsort(buckets)
        bucket_starts = np.searchsorted(buckets[order], np.arange(1, num_buckets, dtype=np.uint64))
        for path, bucket_hashes in zip(paths, np.split(hashes[order], bucket_starts), strict=True):
            with path.open("ab") as file:
                file.write(bucket_hashes.data)
    return paths
