"""The files that a path, a folder or a glob names."""

import glob
import os
from pathlib import Path

from kilnlm.data.readers.notices import say_files
from kilnlm.runtime.errors import UserError, did_you_mean


def local_path(path: str) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 - pathlib's raises for an unknown user


def list_files(path: str) -> list[Path]:
    """In an order that depends on the names alone. Hidden files inside folders are left out."""
    if not path.strip():
        raise UserError("A data path is empty. Give --data a file, a folder or a glob.")
    root = local_path(path)
    try:
        if root.is_file():
            return [root]
        matches = [root] if root.exists() else map(Path, glob.glob(str(root), recursive=True))  # noqa: PTH207
        if not (pending := sorted(matches, reverse=True)):
            raise UserError(_nothing_at(path, root))
        files, hidden, special = _walk(pending)
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}. Check the path.") from None
    if special == [root]:
        raise UserError(f"{path} is a pipe or a device, which cannot be read twice. Save it to a file.")
    say_files("Skipped", "hidden file{0} or folder{0}", hidden)
    say_files("Skipped", "broken link{0} or special file{0}", special)
    if not files:
        raise UserError(f"There are no files to read in {path}. Check the path.")
    return files


def _walk(pending: list[Path]) -> tuple[list[Path], list[Path], list[Path]]:
    hidden: list[Path] = []
    files, special = set(), []
    entered = set()  # links may lead in a circle
    while pending:
        path = pending.pop()
        if path.is_file():
            files.add(path)
        elif not path.is_dir():
            special.append(path)
        elif (real := path.resolve()) not in entered:
            entered.add(real)
            for child in sorted(path.iterdir(), reverse=True):
                (hidden if child.name.startswith(".") else pending).append(child)
    return sorted(files), sorted(hidden), special


def _nothing_at(path: str, root: Path) -> str:
    if "://" in path:
        return f"{path} is a URL. Download it first, or name a Hub data set as hf:org/name."
    if glob.has_magic(path):
        return f"No file matches {path}. Check the pattern; ** matches folders at any depth."
    beside = [child.name for child in root.parent.iterdir()] if root.parent.is_dir() else []
    return f"There is no file or folder {path}.{did_you_mean(root.name, beside) or ' Check the path.'}"
