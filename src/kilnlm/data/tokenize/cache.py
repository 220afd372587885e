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
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import platformdirs

from kilnlm.runtime import console, ownership
from kilnlm.runtime.errors import UserError, did_you_mean
from kilnlm.runtime.files import checksum, read_json, remove_file, remove_folder, write_json
from kilnlm.runtime.locks import Lock, locked
from kilnlm.runtime.system.file_system import is_link, raise_open_file_limit, refuse_long_path

# Hashed into every name, so that a release never reads an entry in another release's format.
FORMAT_VERSION = 1
_ENTRY_FILE = "entry.json"
_NAME_HASH_DIGITS = 20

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
    folder = (
        cache_dir or os.environ.get("KILNLM_CACHE") or platformdirs.user_cache_dir("kilnlm", appauthor=False)
    )
    return Path(folder).expanduser()


@contextmanager
def explain_write_errors(cache: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        in_the_way = error.filename2 or error.filename
        if (
            isinstance(error, FileExistsError | IsADirectoryError)
            and in_the_way
            and Path(in_the_way) != cache
        ):
            raise UserError(
                f"{in_the_way} is in the way of the cache: {error.strerror}. Move it away."
            ) from None
        raise UserError(
            f"Cannot write to the cache at {cache}: {error.strerror}. Make room with `kilnlm cache`, or "
            "name another folder with --data.cache_dir or KILNLM_CACHE."
        ) from None


def entry_folder(cache: Path, kind: EntryKind, key: object) -> Path:
    """`key` is any JSON value."""
    key_hash = hashlib.sha256(json.dumps([FORMAT_VERSION, key], sort_keys=True).encode()).hexdigest()
    return cache / f"{kind}-{key_hash[:_NAME_HASH_DIGITS]}"


@contextmanager
def use_entry(cache: Path, kind: EntryKind, key: object, description: str) -> Iterator[Path]:
    """The entry's folder, made if need be and safe from `clear` meanwhile."""
    refuse_long_path(cache, "--data.cache_dir")
    raise_open_file_limit()  # each source holds a lock, and a mixture may have hundreds
    entry = entry_folder(cache, kind, key)
    with _lock_cache(cache):
        entry.mkdir(exist_ok=True)
        if _read_description(entry) is None:
            write_json(entry / _ENTRY_FILE, {"format_version": FORMAT_VERSION, "description": description})
        user_lock = Lock(entry / f"user-{uuid.uuid4().hex}.lock")
        user_lock.acquire()
    try:
        yield entry
    finally:
        user_lock.release()
        remove_file(user_lock.path)


def check_given_file(source_path: str) -> None:
    """Refuse a source in a `given` entry that is not what it was. Only its giver can make it again."""
    path = Path(source_path)
    entry = path.parent
    if not (entry.name.startswith("given-") and ownership.CACHE_ENTRY.fullmatch(entry.name)):
        return
    state = "missing"
    with suppress(OSError):
        if entry_folder(entry.parent, "given", checksum(path)) == entry:
            return
        state = "damaged"
    raise UserError(
        f"{path}, the cached copy of data that was given from Python, is {state}. "
        "Give the same data again, as in kilnlm.resume(run, data=...)."
    )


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
                way_out = "".join(lock.way_out() for lock in _held_locks(cache / name))
                console.say(f"Kept {name} ({entries[name].description}): a running job uses it.{way_out}")
            else:
                remove_folder(cache / name)
                removed.append(entries[name])
        for leftover in filter(ownership.is_draft, cache.iterdir()):  # from a `clear` that was killed
            if ownership.CACHE_ENTRY.match(leftover.name.removeprefix(".")):
                remove_folder(leftover)
    return removed


@contextmanager
def _lock_cache(cache: Path) -> Iterator[None]:
    with explain_write_errors(cache):
        cache.mkdir(parents=True, exist_ok=True)
        with locked(cache / ".kilnlm.lock"):
            yield


def _read_entries(cache: Path) -> list[CacheEntry]:
    """The folder may be shared with other things, so an entry needs both our name and a file of ours."""
    entries = []
    for path in cache.iterdir():
        if not ownership.CACHE_ENTRY.fullmatch(path.name) or is_link(path):
            continue
        own_files = [file for file in path.rglob("*") if not file.is_dir() and ownership.is_own_file(file)]
        if own_files:
            entries.append(
                CacheEntry(
                    name=path.name,
                    description=_read_description(path) or f"its {_ENTRY_FILE} is damaged",
                    bytes=sum(map(_file_size, own_files)),
                    last_used=path.stat().st_mtime,  # each use adds and removes a lock file
                    in_use=bool(_held_locks(path)),
                )
            )
    return sorted(entries, key=lambda entry: entry.last_used, reverse=True)


def _read_description(entry: Path) -> str | None:
    """None where the entry's file is missing or damaged. Nothing else depends on that file."""
    try:
        description = read_json(entry / _ENTRY_FILE).get("description")
    except UserError:
        return None
    return description if isinstance(description, str) else None


def _file_size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:  # a writer has just renamed it
        return 0


def _held_locks(entry: Path) -> list[Lock]:
    held = []
    for path in entry.glob("user-*.lock"):
        lock = Lock(path)
        if lock.acquire():
            lock.release()
        else:
            held.append(lock)
    return held
