"""Sending the log to Weights & Biases and TensorBoard. Each has a thread, so none can stop or slow training."""

import importlib.util
import math
import netrc
import os
import queue
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import Any

from kilnlm.config.keys import nest
from kilnlm.config.schema import Config
from kilnlm.runs.folder import RunFolder
from kilnlm.runs.logs import Row
from kilnlm.runtime import console
from kilnlm.runtime.errors import first_line

Send = Callable[[Row], None]
_SHUTDOWN_TIMEOUT_SECONDS = 60


def _has_wandb_login() -> bool:
    with suppress(OSError, netrc.NetrcParseError):
        host = os.environ.get("WANDB_BASE_URL", "api.wandb.ai").split("//")[-1].strip("/")
        if netrc.netrc(os.environ.get("NETRC")).authenticators(host):
            return True
    return any(os.environ.get(name) for name in ("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE"))


@contextmanager
def _wandb(run: RunFolder, config: Config, step: int) -> Iterator[Send]:
    import wandb

    run_id = next((event["id"] for event in run.events_of("wandb")), None)
    if run_id is None:
        run_id = os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12]
        run.log_event("wandb", step, id=run_id)
    mode: Any = os.environ.get("WANDB_MODE")
    if mode is None and not _has_wandb_login():  # the client would wait for a key to be typed
        console.say(f"Weights & Biases has no login here, so it logs offline into {run.path / 'wandb'}.")
        mode = "offline"
    tracked = wandb.init(
        id=run_id,
        name=os.environ.get("WANDB_NAME") or run.path.absolute().name,
        project=os.environ.get("WANDB_PROJECT") or "kilnlm",
        dir=str(run.path),
        config=nest(config.values()),
        resume=None if mode == "offline" else "allow",
        mode=mode,
        settings=wandb.Settings(console="off", quiet=True),
    )
    # Its own step may only rise, and a resume repeats the steps since the checkpoint.
    tracked.define_metric("*", step_metric="step")
    try:
        yield tracked.log
    finally:
        tracked.finish()


@contextmanager
def _tensorboard(run: RunFolder, config: Config, step: int) -> Iterator[Send]:
    from torch.utils.tensorboard import SummaryWriter

    def send(row: Row) -> None:
        for name in row.keys() - {"step"}:
            writer.add_scalar(name, row[name], row["step"])

    with SummaryWriter(str(run.path / "tensorboard"), purge_step=step + 1, flush_secs=10) as writer:
        yield send


_TRACKERS = {"wandb": _wandb, "tensorboard": _tensorboard}


def _run_tracker(
    name: str, open_tracker: Callable[[], AbstractContextManager[Send]], rows: "queue.SimpleQueue[Row]"
) -> None:
    try:
        with open_tracker() as send:
            while row := rows.get():
                send(row)
    except Exception as error:
        console.warn(f"{name} failed ({first_line(error)}). Training goes on, and metrics.jsonl stays whole.")


@contextmanager
def open_trackers(run: RunFolder, config: Config, step: int) -> Iterator[Send]:
    """On rank 0, for training that goes on after `step`. Yields what takes each row of `metrics.jsonl`."""
    queues: dict[threading.Thread, queue.SimpleQueue[Row]] = {}
    for name in dict.fromkeys(config.log.trackers):
        if importlib.util.find_spec(name) is None:
            console.say(f"{name} is not installed, so nothing is sent to it. To add it: pip install {name}")
            continue
        rows: queue.SimpleQueue[Row] = queue.SimpleQueue()
        open_tracker = partial(_TRACKERS[name], run, config, step)
        thread = threading.Thread(
            target=_run_tracker, args=(name, open_tracker, rows), name=name, daemon=True
        )
        thread.start()
        queues[thread] = rows

    def send(row: Row) -> None:
        numbers = {
            key: value
            for key, value in row.items()
            if isinstance(value, int | float) and math.isfinite(value)
        }
        for thread, rows in queues.items():
            if thread.is_alive():
                rows.put(numbers)

    try:
        yield send
    finally:
        for rows in queues.values():
            rows.put({})  # an empty row ends the thread
        deadline = time.monotonic() + _SHUTDOWN_TIMEOUT_SECONDS
        for thread in queues:
            thread.join(max(0, deadline - time.monotonic()))
            if thread.is_alive():
                console.warn(
                    f"{thread.name} did not finish within {_SHUTDOWN_TIMEOUT_SECONDS} s, so it is left behind."
                )
