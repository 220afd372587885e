"""The one place that replaces, renames and deletes, and does so only to what `ownership.py` knows as kilnlm's.

Writes are atomic: a file or folder is written as a draft, fsynced and renamed, so it is whole or absent.
"""

import filecmp
import json
import os
import shutil
import time
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import xxhash

from kilnlm.runtime import console, ownership
from kilnlm.runtime.errors import UserError, first_line
from kilnlm.runtime.system.file_system import is_link, retry_while_open, sync

UNFINISHED = ownership.DRAFT_SUFFIX

_INDEX_FILES = ("manifest.json", "config.json")  # of a checkpoint, and of a model
_MAX_DRAFT_NAME_CHARS = 50  # so that a draft's name fits in 255 bytes
_ABANDONED_SECONDS = 24 * 3600
_CHECKSUM_BLOCK_BYTES = 4 * 2**20


class ForeignFile(UserError):
    """Something that kilnlm did not write has a name that it needs."""

    def __str__(self) -> str:
        return f"{self.args[0]} was not written by kilnlm, so it is not replaced. Move it away."


def flush(path: Path) -> None:
    """fsync a file, or a folder's list of names."""
    is_in_draft = any(map(ownership.is_draft, path.parents))  # which is flushed in turn, when it is published
    retry_while_open(lambda: sync(path, drive_cache=not is_in_draft))


def _rename(path: Path, to: Path, *, wait: bool = True) -> None:
    retry_while_open(lambda: path.rename(to), wait=wait)


def _delete(path: Path) -> None:
    retry_while_open(lambda: path.unlink(missing_ok=True))


def _replace(draft: Path, target: Path) -> None:
    try:
        draft.replace(target)
    except PermissionError:
        # A job may write a shard again while another reads it, which on Windows keeps it from being replaced.
        if not _is_same_content(draft, target):
            raise


def _discard(draft: Path) -> None:
    """What cannot be deleted now is left to `remove_unfinished`."""
    if draft.is_dir():
        shutil.rmtree(draft, ignore_errors=True)
    else:
        with suppress(OSError):
            draft.unlink()


def _draft_path(folder: Path, name: str) -> Path:
    """`folder` must be on the file system of the target, as a rename is atomic only within one."""
    return folder / f".{_short_name(name)}.{uuid.uuid4().hex[:8]}{UNFINISHED}"


def _short_name(name: str) -> str:
    return name if len(name) <= _MAX_DRAFT_NAME_CHARS else checksum(os.fsencode(name))


def _through_link(path: Path) -> Path:
    """A rename onto a link would replace the link, and not what it points to."""
    return Path(os.path.realpath(path)) if is_link(path) else path


def may_write(path: Path) -> bool:
    return not os.path.lexists(path) or ownership.is_own_file(path)


@contextmanager
def atomic_path(path: Path, *, named_by_user: bool = False) -> Iterator[Path]:
    """Yield a draft of a file, which takes the name `path` only if the block succeeds.

    A file that kilnlm did not write is replaced only if the user named it as the output.
    """
    if not (named_by_user or may_write(path)):
        raise ForeignFile(path)
    target = _through_link(path)
    draft = _draft_path(target.parent, target.name)
    try:
        yield draft
        flush(draft)
        retry_while_open(lambda: _replace(draft, target))
        flush(target.parent)
    finally:
        _discard(draft)


@contextmanager
def atomic_file(path: Path, *, named_by_user: bool = False) -> Iterator[IO[bytes]]:
    """As `atomic_path`, with the draft open."""
    with atomic_path(path, named_by_user=named_by_user) as draft, draft.open("wb") as file:
        yield file


@contextmanager
def draft_folder(parent: Path, name: str) -> Iterator[Path]:
    """Scratch space, which `remove_unfinished` finds if this process is killed."""
    draft = _draft_path(parent, name)
    draft.mkdir(parents=True)
    try:
        yield draft
    finally:
        _discard(draft)


@contextmanager
def atomic_folder(path: Path, *, replaces: Collection[str] = ()) -> Iterator[Path]:
    """Yield a draft of a folder, which is published at `path` only if the block succeeds."""
    path = _through_link(path)
    # A folder that exists stays the same folder: it may be a mount point, or a shell's working directory.
    with draft_folder(path if path.is_dir() else path.parent, path.name) as draft:
        yield draft
        for file in draft.rglob("*"):
            flush(file)
        publish_folder(draft, path, replaces)


def publish_folder(draft: Path, path: Path, replaces: Collection[str] = ()) -> None:
    """Give a finished draft its name. Its files must have been flushed.

    If the folder exists, the files are moved into it, and its other files stay. The caller vouches that kilnlm wrote
    those in `replaces`, which are deleted. Any other file that is in the way is set aside.
    """
    flush(draft)
    if not path.is_dir():
        if os.path.lexists(path):
            raise ForeignFile(path)
        _rename(draft, path)
        flush(path.parent)
        return
    names = [file.name for file in draft.iterdir()]
    in_the_way = [
        name
        for name in names
        if not (name in replaces or may_write(path / name) or _is_same_content(draft / name, path / name))
    ]
    if in_the_way:
        aside = _aside_path(path, "replaced")
        _move_files(path, in_the_way, aside)
        console.warn(
            f"These files of {path} may hold your changes, so they are kept in {aside}: {', '.join(in_the_way)}"
        )
    for name in sorted({*replaces, *names}, key=_index_first):
        _delete(path / name)
    for name in sorted(names, key=_index_first, reverse=True):
        _rename(draft / name, path / name)
    flush(path)
    retry_while_open(draft.rmdir)


def _is_same_content(one: Path, other: Path) -> bool:
    return one.is_file() and other.is_file() and filecmp.cmp(one, other, shallow=False)


def _index_first(name: str) -> int:
    """A folder counts as whole by its index, which is therefore the first file to go and the last to come."""
    return _INDEX_FILES.index(name) if name in _INDEX_FILES else len(_INDEX_FILES)


def _aside_path(folder: Path, label: str) -> Path:
    return folder.with_name(f"{label}-{folder.name}-{time.time_ns()}")


def _move_files(folder: Path, names: Collection[str], to: Path) -> None:
    for name in sorted(names, key=_index_first):
        (to / name).parent.mkdir(parents=True, exist_ok=True)
        _rename(folder / name, to / name)


def _move_own_files(folder: Path, to: Path, *, wait: bool = True) -> None:
    """In one rename where all are ours, so that a kill never leaves half a folder under its real name."""
    files = [path for path in folder.rglob("*") if is_link(path) or not path.is_dir()]
    own = [file.relative_to(folder).as_posix() for file in files if ownership.is_own_file(file)]
    if len(own) == len(files):
        _rename(folder, to, wait=wait)
    else:
        _move_files(folder, own, to)


def set_aside(folder: Path, label: str) -> Path:
    """Free the folder's name of kilnlm's files, and keep them beside it."""
    aside = _aside_path(folder, label)
    _move_own_files(folder, aside)
    return aside


def remove_folder(path: Path, *, wait: bool = True) -> None:
    """Delete kilnlm's files in a folder, and the folder unless it holds others. A link is the user's, and stays.

    Without `wait`, a folder that Windows finds in use raises PermissionError at once.
    """
    if path.is_dir() and not is_link(path):
        trash = _draft_path(path.parent, path.name)
        _move_own_files(path, trash, wait=wait)
        _discard(trash)


def remove_file(path: Path) -> None:
    if ownership.is_own_file(path):
        _delete(path)


def move_file(source: Path, path: Path) -> None:
    """From a draft to its place."""
    with atomic_path(path) as draft:
        _rename(source, draft)


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def remove_unfinished(folder: Path, *, of: str | None = None) -> None:
    """Delete the drafts that killed writers left. The caller must hold the folder's lock.

    Where there is no lock, `of` limits this to the drafts of one name, and to those that are long abandoned.
    """
    for path in filter(ownership.is_draft, folder.glob(f".*{UNFINISHED}")):
        with suppress(OSError):  # another process may be at the same work
            if (
                of is None
                or _is_draft_of(path, of)
                or time.time() - path.stat().st_mtime > _ABANDONED_SECONDS
            ):
                _discard(path)


def _is_draft_of(draft: Path, name: str) -> bool:
    return draft.name.rsplit(".", 2)[0] == f".{_short_name(name)}"


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as file:
        file.write(text.encode())


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    """Read a file that holds one JSON object, in UTF-8, -16 or -32, with or without a byte-order mark."""
    try:
        value = json.loads(path.read_bytes())
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Check the path.") from None
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is not valid JSON: {first_line(error)}. Fix or replace the file.") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} should hold one JSON object. Fix or replace the file.")
    return value


def checksum(content: Path | bytes) -> str:
    """XXH3-128, which detects damage. It is no defence against tampering."""
    if isinstance(content, bytes):
        return xxhash.xxh3_128_hexdigest(content)
    digest = xxhash.xxh3_128()
    with content.open("rb") as file:
        while block := file.read(_CHECKSUM_BLOCK_BYTES):
            digest.update(block)
    return digest.hexdigest()


def check_version(found: object, known: int, path: Path) -> None:
    """Refuse a stored format that this release cannot read."""
    if not isinstance(found, int) or found < 1:
        raise UserError(f"{path} is damaged: its format version is {found!r:.40}. Fix or replace it.")
    if found > known:
        raise UserError(
            f"{path} has format version {found}, and this kilnlm reads up to {known}. Upgrade kilnlm."
        )
