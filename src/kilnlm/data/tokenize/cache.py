"""The cache folder: an entry for each token store and each trained tokenizer, named by what made it."""

import hashlib
import json
import os
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import platformdirs
from filelock import FileLock, Timeout

from kilnlm.runtime import console
from kilnlm.runtime.errors import UserError, did_you_mean
from kilnlm.runtime.files import UNFINISHED, read_json, remove_folder, write_json

# Part of every name, so that a release never reads an entry in another release's format.
FORMAT_VERSION = 1
_MARKER = "entry.json"
_NAME = re.compile(r"(tokens|tokenizer|given)-[0-9a-f]{20}")


@dataclass(frozen=True)
class Entry:
    name: str
    description: str
    bytes: int
    last_used: float
    """Seconds since the epoch."""
    in_use: bool


def cache_folder(cache_dir: str | None) -> Path:
    return Path(
        cache_dir or os.environ.get("KILNLM_CACHE") or platformdirs.user_cache_dir("kilnlm")
    ).expanduser()


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write to the cache at {folder}: {error.strerror}. Make room with `kilnlm cache`, or "
            "name another folder with --data.cache_dir or KILNLM_CACHE."
        ) from None


@contextmanager
def use_entry(folder: Path, kind: str, recipe: object, description: str) -> Iterator[Path]:
    """The folder of the entry that `recipe` makes, safe from `clear` for as long as the block runs."""
    key = hashlib.sha256(json.dumps([FORMAT_VERSION, recipe], sort_keys=True).encode()).hexdigest()
    entry = folder / f"{kind}-{key[:20]}"
    # The system drops a lock when its process dies, so a killed run leaves nothing "in use".
    claim = entry / f"user-{uuid.uuid4().hex}.lock"
    lock = FileLock(claim, thread_local=False)
    with writing_to(folder), _door(folder):
        entry.mkdir(exist_ok=True)
        if not (entry / _MARKER).exists():
            write_json(entry / _MARKER, {"format_version": FORMAT_VERSION, "description": description})
        lock.acquire()
    try:
        yield entry
    finally:
        lock.release()
        claim.unlink(missing_ok=True)


def list_entries(folder: Path) -> list[Entry]:
    """The most recently used first."""
    if not folder.is_dir():
        return []
    with writing_to(folder), _door(folder):
        return _entries(folder)


def clear(folder: Path, names: Iterable[str] | None = None) -> list[Entry]:
    """Remove these entries, or all, except those in use. Returns what was removed."""
    with writing_to(folder), _door(folder):
        entries = {entry.name: entry for entry in _entries(folder)}
        chosen = list(entries if names is None else dict.fromkeys(names))
        for name in chosen:
            if name not in entries:
                raise UserError(
                    f"The cache at {folder} has no entry {name}.{did_you_mean(name, entries)} "
                    "`kilnlm cache` lists them."
                )
        for name in chosen:
            if entries[name].in_use:
                console.say(f"Kept {name} ({entries[name].description}): a running job uses it.")
            else:
                remove_folder(folder / name)
        for left in folder.glob(f".*{UNFINISHED}"):  # by a `clear` that was killed
            if _NAME.match(left.name, 1):
                remove_folder(left)
    return [entries[name] for name in chosen if not entries[name].in_use]


def _door(folder: Path) -> FileLock:
    """Held while an entry is claimed or removed, so that the two cannot cross."""
    folder.mkdir(parents=True, exist_ok=True)
    return FileLock(folder / ".kilnlm.lock")


def _entries(folder: Path) -> list[Entry]:
    ours = [path for path in folder.iterdir() if _NAME.fullmatch(path.name) and (path / _MARKER).is_file()]
    entries = [
        Entry(
            name=path.name,
            description=str(read_json(path / _MARKER).get("description")),
            bytes=sum(map(_size, path.rglob("*"))),
            last_used=path.stat().st_mtime,  # each use adds and removes a lock file
            in_use=any(map(_is_locked, path.glob("user-*.lock"))),
        )
        for path in ours
    ]
    return sorted(entries, key=lambda entry: -entry.last_used)


def _size(path: Path) -> int:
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
