"""Runs a sweep's runs, each as a `kilnlm train` of its own, a few at a time."""

import os
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kilnlm.config.yaml_files import as_yaml
from kilnlm.experiments.slots import Sharing
from kilnlm.reporting.run_status import is_running
from kilnlm.runs.folder import RunFolder
from kilnlm.runtime import clock, console
from kilnlm.runtime.errors import Stopped
from kilnlm.runtime.signals import stop_requests
from kilnlm.runtime.system import host

_POLL_SECONDS = 0.1


@dataclass
class PooledRun:
    folder: RunFolder
    keys: dict[str, Any]
    log: Path
    seconds: float = 1.0
    """As planned."""
    process: subprocess.Popen[bytes] | None = None
    log_start: int = 0
    error: str | None = None
    was_stopped: bool = False


def run_all(runs: Sequence[PooledRun], sharing: Sharing, on_end: Callable[[PooledRun], None]) -> bool:
    """Returns whether each ran to its end, or failed. A signal makes those under way save and stop."""
    waiting = deque(sorted(runs, key=lambda run: -run.seconds))
    active: dict[int, PooledRun] = {}
    ended: list[PooledRun] = []
    with (
        tempfile.TemporaryDirectory(prefix="kilnlm-") as scratch,
        stop_requests() as stop,
        console.progress("Sweep") as progress,
    ):
        try:
            while (waiting or active) and not stop.reason:
                for slot in range(sharing.slots):
                    if slot not in active and waiting:
                        active[slot] = waiting.popleft()
                for slot, run in list(active.items()):
                    if _advance(run, Path(scratch, f"{slot}.yaml"), sharing.environment(slot)):
                        ended.append(active.pop(slot))
                        on_end(run)
                done = sum(run.seconds for run in ended) / sum(run.seconds for run in runs)
                progress(done, f"{len(ended)} of {len(runs)} runs")
                time.sleep(_POLL_SECONDS)
        finally:
            _stop([run.process for run in active.values() if run.process])
    return len(ended) == len(runs) and not any(run.was_stopped for run in runs)


def _advance(run: PooledRun, config_file: Path, environment: dict[str, str]) -> bool:
    """Start it, or see whether it has ended. One that another process holds, as after a kill, is waited for."""
    if run.process is None:
        if not is_running(run.folder):
            _start(run, config_file, environment)
        return False
    status = run.process.poll()
    if status is None:
        return False
    if status and is_running(run.folder):  # another sweep came first
        run.process = None
        return False
    run.was_stopped = status == Stopped.exit_status
    if status and not run.was_stopped:
        run.error = _last_words(run) if status > 0 else f"It was killed by signal {-status}."
    return True


def _start(run: PooledRun, config_file: Path, environment: dict[str, str]) -> None:
    config_file.write_text(as_yaml(run.keys | {"out": str(run.folder.path)}), "utf-8")
    inherited = {name: value for name, value in os.environ.items() if name != clock.STARTED_VARIABLE}
    run.log.parent.mkdir(exist_ok=True)
    with run.log.open("ab") as log:
        run.log_start = log.tell()
        run.process = subprocess.Popen(
            # -P keeps the working folder off sys.path, where a user's file could shadow a module.
            [sys.executable, "-P", "-m", "kilnlm", "train", str(config_file)],
            env=inherited | environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=log,
        )


def _last_words(run: PooledRun) -> str:
    """kilnlm's message, or the last line of a traceback."""
    text = run.log.read_bytes()[run.log_start :].decode("utf-8", "replace").strip()
    _, found, message = f"\n{text}".rpartition("\nError: ")
    return message if found else text.rpartition("\n")[2]


def _stop(processes: list[subprocess.Popen[bytes]]) -> None:
    if not host.is_windows():  # there this would kill them, and they have had the console's Ctrl-C
        for process in processes:
            process.terminate()
    for process in processes:
        process.wait()
