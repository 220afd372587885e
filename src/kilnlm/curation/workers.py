"""Tasks that any number of ranks share without talking, each rank with its own pool of processes.

A task is done when its marker file exists. Only the holder of its lock works on it, and the system drops the lock of a
rank that dies. So ranks split the work, and a killed job is taken over, as in `data/tokenize/partitions.py`.
"""

import os
import signal
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import loky
import psutil

from kilnlm.runtime.errors import KilnError
from kilnlm.runtime.files import write_text
from kilnlm.runtime.locks import Lock

_POLL_SECONDS = 0.05
_PARENT_POLL_SECONDS = 0.5
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "RAYON_NUM_THREADS"), "1")


class Call(NamedTuple):
    function: Callable[[], Any]
    """It runs in a worker, and may run twice."""
    recover: Callable[[], None] | None = None
    """Runs here in its place, if the function ends its process."""


@dataclass(frozen=True, eq=False)
class Task:
    marker: Path
    calls: Callable[[], Iterable[Call]]


def _start_worker(parent_id: int) -> None:
    def exit_with_parent(parent: psutil.Process) -> None:
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(_PARENT_POLL_SECONDS)

    def watch() -> None:
        try:
            exit_with_parent(psutil.Process(parent_id))
        finally:
            os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole process group
    threading.Thread(target=watch, daemon=True).start()


class Workers:
    """On loky's pool, which unlike Python's own does not import the caller's script again."""

    def __init__(self, count: int) -> None:
        self.count = count
        self._running: dict[Future[Any], tuple[Task, Call]] = {}
        self._locks: dict[Task, Lock] = {}
        self._unfinished = Counter[Task]()

    def _pool(self) -> Any:
        """The same one, unless it is broken."""
        return loky.get_reusable_executor(
            self.count, initializer=_start_worker, initargs=(os.getpid(),), env=_ONE_THREAD
        )

    def survives(self, function: Callable[[], Any]) -> bool:
        """Run it with nothing beside it."""
        try:
            self._pool().submit(function).result()
        except BrokenExecutor:
            return False
        return True

    def share(self, tasks: list[Task], on_progress: Callable[[float], None]) -> None:
        """Returns once this rank and any others have done them all."""
        pending = tasks
        try:
            while pending := [task for task in pending if not task.marker.exists()]:
                done = len(tasks) - len(pending)
                for task in pending:
                    if self._start(task):
                        done += 1
                        on_progress((done - len(self._locks)) / len(tasks))
                if not self._running:
                    time.sleep(_POLL_SECONDS)  # other ranks hold all that is left
                self._wait_until_at_most(0)
        except BaseException:
            self._pool().shutdown(kill_workers=True)
            for lock in self._locks.values():
                lock.release()
            raise
        on_progress(1)

    def _start(self, task: Task) -> bool:
        self._wait_until_at_most(self.count)  # before the lock, so that an idle rank can take the task
        lock = Lock(task.marker.with_suffix(".lock"))
        if not lock.acquire():
            return False
        if task.marker.exists():
            lock.release()
            return True
        self._locks[task] = lock
        self._unfinished[task] = 1  # for the making of its calls
        for call in task.calls():
            self._wait_until_at_most(self.count)
            self._unfinished[task] += 1
            try:
                future = self._pool().submit(call.function)
            except BrokenExecutor as error:  # it broke just now
                future = Future()
                future.set_exception(error)
            self._running[future] = task, call
        self._finish_one(task)
        return True

    def _wait_until_at_most(self, count: int) -> None:
        while len(self._running) > count:
            finished, _ = wait(self._running, return_when=FIRST_COMPLETED)
            if any(isinstance(future.exception(), BrokenExecutor) for future in finished):
                finished, _ = wait(self._running)  # one worker's end takes all calls with it
            for future in finished:
                task, call = self._running.pop(future)
                if isinstance(future.exception(), BrokenExecutor):
                    self.run_alone(call)
                else:
                    future.result()
                self._finish_one(task)

    def run_alone(self, call: Call) -> None:
        if self.survives(call.function):
            return
        if call.recover is None:
            raise KilnError(
                "A worker process was killed twice, most likely for lack of memory. Give --data.workers a lower "
                "number: the same command then resumes."
            )
        call.recover()

    def _finish_one(self, task: Task) -> None:
        self._unfinished[task] -= 1
        if self._unfinished[task] == 0:
            write_text(task.marker, "")
            self._locks.pop(task).release()
            del self._unfinished[task]
