"""The cache folder. Each entry is a folder, named by a hash of all that its content depends on.

    tokens-HASH/      the shards of one source (see partitions.py)
    tokenizer-HASH/   a trained BPE tokenizer
    given-HASH/       data that was given as Python objects

Two kinds of lock keep `kilnlm cache clear` from removing what a job uses. Each user of an entry holds a
`user-*.lock` file of its own inside it. One lock for the whole cache is held briefly while such a file is
taken, and while entries are checked and removed, so that the two cannot cross. The system drops the locks of
a process that dies, so a killed run leaves nothing in use.
"""

import hashlib
import json
import os
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import platformdirs
from filelock import FileLock, Timeout

from kilnlm.runtime import console
from kilnlm.runtime.errors import UserError, did_you_mean
from kilnlm.runtime.files import UNFINISHED, read_json, remove_folder, write_json

# Hashed into every name, so that a release never reads an entry in another release's format.
FORMAT_VERSION = 1
_ENTRY_FILE = "entry.json"
_NAME_HASH_DIGITS = 20
_ENTRY_NAME = re.compile(rf"(tokens|tokenizer|given)-[0-9a-f]{{{_NAME_HASH_DIGITS}}}")

EntryKind = Literal["tokens", "tokenizer", "given"]


@dataclass(frozen=True)
class CacheEntry:
    name: str
    description: str
    bytes: int
    last_used: float
    """Seconds since the epoch."""
    in_use: bool


def cache_folder(cache_dir: str | None) -> Path:
    folder = cache_dir or os.environ.get("KILNLM_CACHE") or platformdirs.user_cache_dir("kilnlm")
    return Path(folder).expanduser()


@contextmanager
def explain_write_errors(cache: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write to the cache at {cache}: {error.strerror}. Make room with `kilnlm cache`, or "
            "name another folder with --data.cache_dir or KILNLM_CACHE."
        ) from None


@contextmanager
def use_entry(cache: Path, kind: EntryKind, key: object, description: str) -> Iterator[Path]:
    """The entry's folder, made if need be and safe from `clear` meanwhile. `key` is any JSON value."""
    key_hash = hashlib.sha256(json.dumps([FORMAT_VERSION, key], sort_keys=True).encode()).hexdigest()
    entry = cache / f"{kind}-{key_hash[:_NAME_HASH_DIGITS]}"
    user_lock_path = entry / f"user-{uuid.uuid4().hex}.lock"
    user_lock = FileLock(user_lock_path, thread_local=False)
    with _lock_cache(cache):
        entry.mkdir(exist_ok=True)
        if not (entry / _ENTRY_FILE).exists():
            write_json(entry / _ENTRY_FILE, {"format_version": FORMAT_VERSION, "description": description})
        user_lock.acquire()
    try:
        yield entry
    finally:
        user_lock.release()
        user_lock_path.unlink(missing_ok=True)


def list_entries(cache: Path) -> list[CacheEntry]:
    """The most recently used first."""
    if not cache.is_dir():
        return []
    with _lock_cache(cache):
        return _read_entries(cache)


def clear(cache: Path, names: Iterable[str] | None = None) -> list[CacheEntry]:
    """Remove these entries, or all, except those in use. Returns what was removed."""
    with _lock_cache(cache):
        entries = {entry.name: entry for entry in _read_entries(cache)}
        chosen_names = list(entries if names is None else dict.fromkeys(names))
        for name in chosen_names:
            if name not in entries:
                raise UserError(
                    f"The cache at {cache} has no entry {name}.{did_you_mean(name, entries)} "
                    "`kilnlm cache` lists them."
                )
        removed = []
        for name in chosen_names:
            if entries[name].in_use:
                console.say(f"Kept {name} ({entries[name].description}): a running job uses it.")
            else:
                remove_folder(cache / name)
                removed.append(entries[name])
        for leftover in cache.glob(f".*{UNFINISHED}"):  # from a `clear` that was killed
            if _ENTRY_NAME.match(leftover.name.removeprefix(".")):
                remove_folder(leftover)
    return removed


@contextmanager
def _lock_cache(cache: Path) -> Iterator[None]:
    with explain_write_errors(cache):
        cache.mkdir(parents=True, exist_ok=True)
        with FileLock(cache / ".kilnlm.lock"):
            yield


def _read_entries(cache: Path) -> list[CacheEntry]:
    """The folder may be shared with other things, so an entry needs both our name and our file."""
    entries = [
        CacheEntry(
            name=path.name,
            description=str(read_json(path / _ENTRY_FILE).get("description")),
            bytes=sum(_file_size(file) for file in path.rglob("*")),
            last_used=path.stat().st_mtime,  # each use adds and removes a lock file
            in_use=any(_is_locked(lock) for lock in path.glob("user-*.lock")),
        )
        for path in cache.iterdir()
        if _ENTRY_NAME.fullmatch(path.name) and (path / _ENTRY_FILE).is_file()
    ]
    return sorted(entries, key=lambda entry: entry.last_used, reverse=True)


def _file_size(path: Path) -> int:
    try:
        return 0 if path.is_dir() else path.stat().st_size
    except FileNotFoundError:  # a writer has just renamed it
        return 0


def _is_locked(path: Path) -> bool:
    try:
        with FileLock(path, timeout=0):
            return False
    except Timeout:
        return True
