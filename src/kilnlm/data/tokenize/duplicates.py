"""Finding equal document hashes in bounded memory."""

import sqlite3
from collections.abc import Iterable
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from numpy.typing import NDArray

from kilnlm.data.store.token_store import Store

_BUCKET_HASHES = 1 << 20


class Seen:
    """A set of 64-bit hashes, which SQLite spills to a nameless temporary file."""

    def __init__(self, known: Iterable[NDArray[np.uint64]] = ()) -> None:
        self._database = sqlite3.connect("", check_same_thread=False)
        self._database.executescript(
            "PRAGMA journal_mode = OFF; PRAGMA cache_size = -32000;"
            "CREATE TABLE seen (hash INTEGER PRIMARY KEY)"
        )
        for value in chain.from_iterable(block.tolist() for block in known):
            self.add(value)

    def add(self, value: int) -> bool:
        """Whether the hash is new."""
        try:
            return (
                self._database.execute("INSERT OR IGNORE INTO seen VALUES (?)", (value - 2**63,)).rowcount > 0
            )
        except sqlite3.OperationalError as error:
            raise OSError(
                0, f"the hashes for --data.drop_duplicates do not fit in TMPDIR ({error})"
            ) from None

    def close(self) -> None:
        self._database.close()


def count_repeats(train: Store, held: Store) -> tuple[int, int]:
    """Training documents that repeat an earlier one, and held-out documents that are in training too."""
    buckets = 1 + (train.documents + held.documents) // _BUCKET_HASHES
    repeats = leaked = 0
    with TemporaryDirectory(prefix="kilnlm-") as scratch:
        for role, store in (("train", train), ("held", held)):
            for hashes in store.hashes():
                homes = hashes % np.uint64(buckets)
                order = np.argsort(homes)
                edges = np.searchsorted(homes[order], np.arange(1, buckets, dtype=np.uint64))
                for bucket, part in enumerate(np.split(hashes[order], edges)):
                    with Path(scratch, f"{role}-{bucket}").open("ab") as file:
                        file.write(part.data)
        for bucket in range(buckets):
            paths = (Path(scratch, f"{role}-{bucket}") for role in ("train", "held"))
            trained, kept = (
                np.fromfile(path, "<u8") if path.exists() else np.empty(0, "<u8") for path in paths
            )
            trained.sort()
            repeats += int((trained[1:] == trained[:-1]).sum())
            leaked += int((trained.searchsorted(kept, "right") > trained.searchsorted(kept)).sum())
    return repeats, leaked
