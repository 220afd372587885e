"""Files, where the systems differ. Windows does not rename, replace or delete what any process has open or mapped."""

import errno
import os
import stat
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from io import FileIO
from pathlib import Path, PureWindowsPath

from kilnlm.runtime.errors import UserError

_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_BUSY_TIMEOUT_SECONDS = 30.0  # a virus scanner holds a new file for as long as it takes to read it
_BUSY_POLL_SECONDS = 0.02
_OPEN_FILE_LIMIT = 4096  # macOS starts a shell with 256, and allows 10,240
_WINDOWS_MAX_PATH_CHARS = 259
_INNER_PATH_CHARS = 130  # the longest in a run or a cache: the draft of a file, in the drafts of `model/`


def sync(path: Path, *, drive_cache: bool) -> None:
    """fsync a file, or a folder's list of names.

    On macOS that reaches only the drive's cache. `drive_cache` flushes this too, with all that was synced before.
    """
    if sys.platform == "win32":
        if not path.is_dir():  # a folder cannot be opened, and NTFS journals its names
            with path.open("r+b") as file:  # only a writable file can be synced
                os.fsync(file)
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        if sys.platform == "darwin" and drive_cache:
            import fcntl

            with suppress(OSError):  # network file systems lack it
                fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    finally:
        os.close(descriptor)


def can_delete_open_files() -> bool:
    return sys.platform != "win32"


def retry_while_open(action: Callable[[], object], *, wait: bool = True) -> None:
    """Flush, rename, replace or delete, once a virus scanner, an indexer or another job has let go of the file."""
    deadline = time.monotonic() + (_BUSY_TIMEOUT_SECONDS if wait else 0)
    while True:
        try:
            action()
            return
        except PermissionError as error:
            if can_delete_open_files():
                raise
            if time.monotonic() >= deadline:
                error.strerror = f"{error.strerror}; another program may have it open"
                raise
        time.sleep(_BUSY_POLL_SECONDS)


def read_at(file: FileIO, offset: int, size: int) -> bytes:
    """The caller keeps other threads off the file, as Windows has no `pread`."""
    if sys.platform == "win32":
        file.seek(offset)
        return file.read(size)
    return os.pread(file.fileno(), size, offset)


def is_link(path: Path | os.DirEntry[str]) -> bool:
    """A symbolic link, or on Windows a junction too."""
    if sys.platform == "win32":
        with suppress(OSError):
            if path.stat(follow_symlinks=False).st_reparse_tag == stat.IO_REPARSE_TAG_MOUNT_POINT:
                return True
    return path.is_symlink()


def is_hidden(entry: os.DirEntry[str]) -> bool:
    """By a leading dot, or on Windows as a hidden file of the system's, such as `desktop.ini`."""
    if sys.platform == "win32":
        protected = stat.FILE_ATTRIBUTE_HIDDEN | stat.FILE_ATTRIBUTE_SYSTEM
        if entry.stat(follow_symlinks=False).st_file_attributes & protected == protected:
            return True
    return entry.name.startswith(".")


def stored_name(path: str) -> str:
    """The last part of a stored path, which another system may have written."""
    return PureWindowsPath(path).name  # it takes both kinds of separator


def supports_flock(folder: Path) -> bool:
    """Whether the folder can hold a lock that ends with its holder."""
    if sys.platform == "win32":
        return True
    import fcntl

    with tempfile.TemporaryFile(dir=folder) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno not in _NO_FLOCK
    return True


def is_locked(path: Path) -> bool | None:
    """Whether a living process holds this lock file, which stays as it is. None on a file system without flock."""
    try:
        with path.open("rb") as file:
            if sys.platform == "win32":
                import msvcrt

                msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
                msvcrt.locking(file.fileno(), msvcrt.LK_UNLCK, 1)
            else:
                import fcntl

                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (FileNotFoundError, NotADirectoryError):
        return False
    except OSError as error:
        is_held = isinstance(error, PermissionError if sys.platform == "win32" else BlockingIOError)
        return True if is_held else None
    return False


def raise_open_file_limit() -> None:
    if sys.platform == "darwin":  # the limit is the whole process's, so Linux's higher one is left alone
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < _OPEN_FILE_LIMIT:
            with suppress(ValueError, OSError):  # above the hard limit
                resource.setrlimit(resource.RLIMIT_NOFILE, (_OPEN_FILE_LIMIT, hard))


def refuse_long_path(folder: Path, option: str) -> None:
    """Before any work, where the files inside would pass Windows' limit. `option` names another folder."""
    if sys.platform == "win32":
        room = _WINDOWS_MAX_PATH_CHARS - _INNER_PATH_CHARS
        if len(str(folder.absolute())) <= room:
            return
        import winreg

        settings = r"SYSTEM\CurrentControlSet\Control\FileSystem"
        with suppress(OSError), winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, settings) as key:
            if winreg.QueryValueEx(key, "LongPathsEnabled")[0]:
                return
        raise UserError(
            f"The files in {folder.absolute()} would have longer paths than Windows allows. Give {option} a path "
            f"of at most {room} characters, or turn on Windows' LongPathsEnabled setting."
        )
