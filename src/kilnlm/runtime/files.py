"""Atomic writes: a file or folder is written under a temporary name, fsynced and renamed, so it is whole or absent."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import xxhash

from kilnlm.runtime.errors import UserError, first_line

UNFINISHED = ".unfinished"
"""The suffix of every temporary name."""

_CHECKSUM_BLOCK_BYTES = 4 * 2**20


def flush(path: Path) -> None:
    """fsync a file, or a folder's list of names."""
    if os.name == "nt":  # Windows cannot open a folder, or sync a file that is open for reading only
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _temporary_path(path: Path) -> Path:
    """In the same folder, as a rename is atomic only within one file system."""
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{UNFINISHED}")


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file, which takes the name `path` only if the block succeeds."""
    temporary = _temporary_path(path)
    try:
        yield temporary
        flush(temporary)
        temporary.replace(path)
        flush(path.parent)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def atomic_file(path: Path) -> Iterator[IO[bytes]]:
    """Yield an open file, which takes the name `path` only if the block succeeds."""
    with atomic_path(path) as temporary, temporary.open("wb") as file:
        yield file


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield a folder that replaces `path` only if the block succeeds."""
    temporary = _temporary_path(path)
    temporary.mkdir(parents=True)
    try:
        yield temporary
        for file in temporary.iterdir():
            flush(file)
        publish_folder(temporary, path)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def publish_folder(temporary: Path, path: Path) -> None:
    """Rename a finished folder to `path`, replacing what is there. Its files must have been flushed."""
    flush(temporary)
    remove_folder(path)
    temporary.rename(path)
    flush(path.parent)


def remove_folder(path: Path) -> None:
    """Rename first, so that a kill never leaves half a folder under its real name."""
    if path.exists():
        shutil.rmtree(path.rename(_temporary_path(path)), ignore_errors=True)


def remove_unfinished(folder: Path) -> None:
    """Delete what killed writers left. The caller must hold the folder's lock."""
    for path in folder.glob(f".*{UNFINISHED}"):
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)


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
    if not isinstance(found, int) or not 1 <= found <= known:
        raise UserError(
            f"{path} has format version {found}, and this kilnlm reads up to {known}. Upgrade kilnlm."
        )
