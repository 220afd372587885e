"""Files that are whole or absent: write beside, flush, rename."""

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


def flush(path: Path) -> None:
    """Push a file, or a folder's list of names, to the disk."""
    if os.name == "nt":
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _beside(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{UNFINISHED}")


@contextmanager
def atomic_path(path: Path) -> Iterator[Path]:
    """Yield the place of a file that takes the name `path` only if the block succeeds."""
    draft = _beside(path)
    try:
        yield draft
        flush(draft)
        draft.replace(path)
        flush(path.parent)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def atomic_file(path: Path) -> Iterator[IO[bytes]]:
    with atomic_path(path) as draft, draft.open("wb") as file:
        yield file


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield a folder that replaces `path` only if the block succeeds."""
    draft = _beside(path)
    draft.mkdir(parents=True)
    try:
        yield draft
        for file in draft.iterdir():
            flush(file)
        publish_folder(draft, path)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def publish_folder(draft: Path, path: Path) -> None:
    """Give a finished folder its name."""
    flush(draft)
    remove_folder(path)
    draft.rename(path)
    flush(path.parent)


def remove_folder(path: Path) -> None:
    """Rename first, so that a kill never leaves half a folder under its real name."""
    if path.exists():
        shutil.rmtree(path.rename(_beside(path)), ignore_errors=True)


def sweep_unfinished(folder: Path) -> None:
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
        raise UserError(f"{path} is not valid JSON: {first_line(error)}. Mend or replace the file.") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} should hold one JSON object. Mend or replace the file.")
    return value


def checksum(content: Path | bytes) -> str:
    if isinstance(content, bytes):
        return xxhash.xxh3_128_hexdigest(content)
    digest = xxhash.xxh3_128()
    with content.open("rb") as file:
        while block := file.read(1 << 22):
            digest.update(block)
    return digest.hexdigest()


def check_version(found: object, known: int, path: Path) -> None:
    """Refuse a stored format that this release cannot read."""
    if not isinstance(found, int) or not 1 <= found <= known:
        raise UserError(
            f"{path} has format version {found}, and this kilnlm reads up to {known}. Upgrade kilnlm."
        )
