"""Where a run stands, from its files and its lock. Nothing is written."""

import time
from contextlib import suppress
from typing import Any, Literal

from kilnlm.config.values import parse_duration
from kilnlm.reporting.history import as_number, numbers_of
from kilnlm.runs.folder import RunFolder
from kilnlm.runs.logs import Row
from kilnlm.runtime.errors import UserError
from kilnlm.runtime.ownership import RUN_LOCK
from kilnlm.runtime.system.file_system import is_locked

RunState = Literal["running", "stopped", "finished", "failed"]

# Without flock a killed job leaves its lock, so a run that has been silent for so long is taken for dead.
_SILENT_SECONDS = 900
_RECENT_ROWS = 20


def is_running(run: RunFolder) -> bool:
    locked = is_locked(run.path / RUN_LOCK)
    if locked is not None:
        return locked
    last_write = 0.0
    for path in (run.path / RUN_LOCK, run.metrics.path, run.events.path):
        with suppress(OSError):
            last_write = max(last_write, path.stat().st_mtime)
    return time.time() - last_write < _SILENT_SECONDS


def run_state(run: RunFolder) -> tuple[RunState, str]:
    """And in a few words, why."""
    if is_running(run):
        return "running", "" if run.exists() else "preparing its data"
    events = list(run.events)
    if any(event["event"] == "export" for event in events):
        return "finished", "ended by a callback" * any(event["event"] == "early_stop" for event in events)
    for event in reversed(events):
        match event["event"]:
            case "error":
                return "failed", str(event.get("message", ""))
            case "gave_up":
                return "failed", str(event.get("reason", ""))
            case "out_of_memory":
                return "failed", "out of memory"
            case "stop":
                return "stopped", f"by {event['reason']}"
            case "resume":
                break
    return "stopped", "killed or interrupted"


def run_status(run: RunFolder) -> dict[str, Any]:
    """One entry of `kilnlm status --json`."""
    status: dict[str, Any] = {"path": str(run.path), "state": None, "step": 0}
    status |= dict.fromkeys(("steps", "progress", "seconds_left", "loss", "val_loss", "detail"))
    try:
        state, detail = run_state(run)
        rows = [numbers_of(row) for row in run.metrics]
        last = rows[-1] if rows else {}
        status |= {
            "state": state,
            "detail": detail or None,
            "step": last.get("step", 0),
            "loss": last.get("loss"),
        }
        status["val_loss"] = next((row["val_loss"] for row in reversed(rows) if "val_loss" in row), None)
        stops = run.events_of("stop")
        if state == "stopped" and stops:  # a stop need not fall on a logged step
            status["step"] = max(status["step"], stops[-1]["step"])
        if state == "finished":
            status |= {"steps": status["step"], "progress": 1.0, "seconds_left": 0.0}
        elif run.exists():
            status |= _outlook(run, status["step"], rows[-_RECENT_ROWS:])
    except (UserError, OSError) as error:  # one damaged run must not hide the others
        status |= {"state": "failed", "detail": str(error)}
    return status


def _outlook(run: RunFolder, step: int, recent: list[Row]) -> dict[str, Any]:
    """The time left is that of the steps, at their latest speed."""
    config = run.config()
    steps: float | None = config.train.steps
    plans = run.events_of("replan")
    if config.budget and plans:
        steps = as_number(plans[-1].get("steps"))
    elif not steps and config.train.epochs and recent and recent[-1].get("epochs"):  # a stream
        steps = round(recent[-1]["step"] * config.train.epochs / recent[-1]["epochs"])
    if not steps:
        return {"seconds_left": parse_duration(config.budget) if config.budget and not step else None}
    outlook = {"steps": steps, "progress": min(1.0, step / steps)}
    timed = [row for row in recent if "seconds" in row]
    first = timed[0] if len(timed) > 1 else {"step": 0, "seconds": 0}
    if timed and timed[-1]["step"] > first["step"]:
        step_seconds = (timed[-1]["seconds"] - first["seconds"]) / (timed[-1]["step"] - first["step"])
        outlook["seconds_left"] = max(0, steps - step) * step_seconds
    return outlook
