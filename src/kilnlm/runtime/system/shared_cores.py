"""Keeping a fair share of the speed while other programs use the same cores. For Linux.

OpenMP's threads spin while they wait for each other, which is 6 to 10% quicker than sleeping on a quiet machine. On a
busy one they spin their time slices away, waiting for a thread that is not running. libgomp reads GOMP_SPINCOUNT only
as it is loaded, but its manual says that it all but stops spinning while it has more threads than there are CPUs. So
while the cores are contended, a second team of threads is kept, asleep.

The number of working threads stays the same, and with it every bit of the results.
"""

import ctypes
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import torch

_WATCH_SECONDS = 0.3
# The time that this process's threads spent waiting for a core, over the time that passed.
_CONTENDED_ABOVE = 0.15
_QUIET_BELOW = 0.05


@contextmanager
def sharing_cores() -> Iterator[None]:
    threads = torch.get_num_threads()
    if sys.platform != "linux" or threads == 1:
        yield
        return
    is_done = threading.Event()
    watcher = threading.Thread(target=_watch, args=(threads, is_done), name="kilnlm-cores", daemon=True)
    watcher.start()
    try:
        yield
    finally:
        is_done.set()
        watcher.join()


def _watch(threads: int, is_done: threading.Event) -> None:
    before, is_sleeping = _seconds_waited(), False
    with ExitStack() as stack:
        while not is_done.wait(_WATCH_SECONDS):
            now = _seconds_waited()
            waiting = sum(seconds - before.get(thread, 0) for thread, seconds in now.items()) / _WATCH_SECONDS
            before = now
            if waiting > _CONTENDED_ABOVE and not is_sleeping:
                stack.enter_context(without_spinning(threads))
                is_sleeping = True
            elif waiting < _QUIET_BELOW:
                stack.close()
                is_sleeping = False


def _seconds_waited() -> dict[str, float]:
    """On a run queue, by each thread so far. Empty where the kernel keeps no such count."""
    waited = {}
    with suppress(OSError):  # a thread may end meanwhile
        for thread in Path("/proc/self/task").iterdir():
            with suppress(OSError):
                waited[thread.name] = int((thread / "schedstat").read_bytes().split()[1]) / 1e9
    return waited


@contextmanager
def without_spinning(threads: int) -> Iterator[None]:
    """A team lasts as long as the thread that started it."""
    is_started, is_done = threading.Event(), threading.Event()
    team_size = max(2, (os.cpu_count() or 1) - threads + 2)  # its first thread does not count

    def keep_team() -> None:
        with suppress(AttributeError):  # a build of torch without OpenMP
            do_nothing = ctypes.CDLL(None).getpid
            ctypes.CDLL(torch._C.__file__).GOMP_parallel(do_nothing, None, team_size, 0)
        is_started.set()
        is_done.wait()

    keeper = threading.Thread(target=keep_team, name="kilnlm-idle-team", daemon=True)
    keeper.start()
    is_started.wait()
    try:
        yield
    finally:
        is_done.set()
        keeper.join()
