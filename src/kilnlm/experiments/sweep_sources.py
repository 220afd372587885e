"""Knowing a sweep's data again without tokenizing it, so that no run is ranked beside runs on other data."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from kilnlm.config.keys import SOURCE_KEYS
from kilnlm.config.schema import Config
from kilnlm.data.readers.discovery import list_files
from kilnlm.data.readers.hf_datasets import is_hub_source
from kilnlm.experiments.sweep_folder import SweepRecord
from kilnlm.runtime.errors import UserError
from kilnlm.runtime.files import checksum

_END_BYTES = 65_536


def source_digests(configs: Iterable[Config]) -> dict[str, str]:
    """By the path of each local source: of the size and both ends of its files, as a corpus may hold terabytes."""
    digests = {}
    for path in {source.path for config in configs for source in (*config.data.train, *config.data.val)}:
        with suppress(UserError, OSError):  # planning explains that
            if not is_hub_source(path):
                digests[path] = checksum(" ".join(map(_digest_of_ends, list_files(path))).encode())
    return digests


def follow_sources(record: SweepRecord, digests: dict[str, str], sweep: Path) -> None:
    """Refuses data that has changed. Where it has only moved, the record gets the new path."""
    for path, digest in digests.items():
        if record.sources.get(path, digest) != digest:
            raise UserError(
                f"{path} has changed since the runs in {sweep} were trained, so new ones would not compare with them. "
                "Restore it, or choose another --out."
            )
    new_path_of = {digest: path for path, digest in digests.items() if path not in record.sources}
    moved = {
        path: new_path_of[digest]
        for path, digest in record.sources.items()
        if path not in digests and digest in new_path_of
    }
    for given in record.runs.values():
        for source in (source for key in SOURCE_KEYS for source in given.get(key, ())):
            source["path"] = moved.get(source["path"], source["path"])
    record.sources = {path: digest for path, digest in record.sources.items() if path not in moved} | digests


def _digest_of_ends(path: Path) -> str:
    with path.open("rb") as file:
        head = file.read(_END_BYTES)
        size = file.seek(0, os.SEEK_END)
        file.seek(max(len(head), size - _END_BYTES))
        return f"{size}:{checksum(head + file.read())}"
