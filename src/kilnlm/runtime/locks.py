"""Locks between processes, also on a file system without `flock`, as Lustre is unless mounted with it.

The system drops an `flock` when its holder dies. Without it, a lock is a file that exists, and one that a killed job
left on another node cannot be told from one that is held. Whoever meets such a lock is told which file to delete.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import BaseFileLock, FileLock, SoftFileLock, Timeout

from kilnlm.runtime import console
from kilnlm.runtime.files import remove_file
from kilnlm.runtime.system.file_system import can_delete_open_files, supports_flock

_QUIET_WAIT_SECONDS = 10


class Lock:
    """Its folder must exist. Any thread may release it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.outlives_holder = not supports_flock(path.parent)
        kind = SoftFileLock if self.outlives_holder else FileLock
        self._lock: BaseFileLock = kind(path, thread_local=False)
        self._waiting_since: float | None = None
        self._has_warned = False

    def acquire(self, timeout: float = 0) -> bool:
        """False if another process still holds it after `timeout` seconds."""
        try:
            self._lock.acquire(timeout=timeout)
        except Timeout:
            self._warn_if_stuck()
            return False
        self._waiting_since = None
        return True

    def release(self) -> None:
        self._lock.release()

    def remove_file(self) -> None:
        """Before `release`, to leave nothing behind. Without flock, and on Windows, `release` does that itself."""
        if can_delete_open_files() and not self.outlives_holder:
            remove_file(self.path)

    def way_out(self) -> str:
        """A sentence to append where the lock could not be had. Empty where its holder is sure to be alive."""
        if not self.outlives_holder:
            return ""
        return (
            " This file system has no flock, so a killed job leaves its lock. "
            f"If no job is running, delete {self.path}."
        )

    def _warn_if_stuck(self) -> None:
        now = time.monotonic()
        if self._waiting_since is None:
            self._waiting_since = now
        if self.outlives_holder and not self._has_warned and now - self._waiting_since >= _QUIET_WAIT_SECONDS:
            self._has_warned = True
            console.warn(f"Waiting for another job.{self.way_out()}")


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Wait for the lock as long as it takes."""
    lock = Lock(path)
    while not lock.acquire(timeout=1):
        pass
    try:
        yield
    finally:
        lock.release()
