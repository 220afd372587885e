"""Runs the checks in a worker process, and starts a new one for the rest when a check crashes or hangs."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from kilnlm.diagnostics.outcome import CHECKS, Outcome
from kilnlm.runtime import console

CHECK_TIMEOUT_SECONDS = 180.0  # the first compilation takes minutes on a slow host
# A GPU in exclusive mode admits one process, so the ranks must have left before the worker uses it.
_FIRST_CHECKS = ("libraries", "collectives")
_POLL_SECONDS = 0.05
_MAX_QUOTED_CHARS = 300
# The worker is no rank of a job, and has no deadline, even where doctor is run under a launcher.
_JOB_VARIABLES = ("RANK", "WORLD_SIZE", "SLURM_", "TORCHELASTIC_", "KILNLM_LAUNCH", "KILNLM_STARTED")


def run_checks(on_start: Callable[[str], None]) -> dict[str, Outcome]:
    """The outcome of every check. All that they write, but for caches, is in a temporary folder."""
    outcomes: dict[str, Outcome] = {}
    with tempfile.TemporaryDirectory(prefix="kilnlm-", ignore_cleanup_errors=True) as folder:
        while len(outcomes) < len(CHECKS):
            _run_worker(Path(folder), outcomes, on_start)
    return {name: outcomes[name] for name in CHECKS}


def _run_worker(folder: Path, outcomes: dict[str, Outcome], on_start: Callable[[str], None]) -> None:
    """Adds at least one outcome."""
    remaining = [name for name in dict.fromkeys([*_FIRST_CHECKS, *CHECKS]) if name not in outcomes]
    failed = [name for name, outcome in outcomes.items() if outcome.passed is False]
    environment = {name: value for name, value in os.environ.items() if not name.startswith(_JOB_VARIABLES)}
    log = folder / "worker.log"
    with log.open("wb") as output:
        worker = subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-m",
                "kilnlm.diagnostics.worker",
                json.dumps([str(folder), remaining, failed]),
            ],
            env=environment | {"TMPDIR": str(folder), "HF_HUB_OFFLINE": "1"},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    try:
        for name in remaining:
            on_start(name)
            result = folder / f"{name}.json"
            deadline = time.monotonic() + CHECK_TIMEOUT_SECONDS
            while not result.exists() and worker.poll() is None and time.monotonic() < deadline:
                time.sleep(_POLL_SECONDS)
            if not result.exists():
                outcomes[name] = Outcome(False, _describe_silence(worker.poll(), log))
                return
            stored = json.loads(result.read_bytes())
            outcomes[name] = Outcome(**stored["outcome"])
            if stored["ends_worker"]:
                return
    finally:
        _kill_with_children(worker)


def _describe_silence(status: int | None, log: Path) -> str:
    if status is None:
        return f"It gave no answer in {console.format_duration(CHECK_TIMEOUT_SECONDS)}."
    last_lines = log.read_text("utf-8", "replace").strip().splitlines()[-1:]
    how = f"signal {-status}" if status < 0 else f"status {status}"
    return " ".join([f"Its process ended with {how}.", *last_lines])[:_MAX_QUOTED_CHARS]


def _kill_with_children(worker: subprocess.Popen[bytes]) -> None:
    """Ranks and the compiler's helpers may outlive it, and would hold the GPU."""
    children = []
    if worker.poll() is None:
        with suppress(psutil.NoSuchProcess):
            children = psutil.Process(worker.pid).children(recursive=True)
    worker.kill()
    for child in children:
        with suppress(psutil.NoSuchProcess):
            child.kill()
    with suppress(subprocess.TimeoutExpired):  # a process that is stuck in a driver cannot be killed
        worker.wait(CHECK_TIMEOUT_SECONDS)
