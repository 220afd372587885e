"""Where this process stands in a job, and starting a job's local ranks."""

import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from kilnlm.runtime import clock
from kilnlm.runtime.errors import KilnError, Stopped, UserError
from kilnlm.runtime.signals import StopRequest, stop_requests

_MAILBOX = "KILNLM_LAUNCH"


@dataclass(frozen=True)
class Placement:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    address: str = "env://"


def _first_host(nodes: str) -> str:
    """`gpu[07-09,12],big1` begins with `gpu07`."""
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]


def placement() -> Placement | None:
    """What torchrun, Slurm or our own launcher says; None where this process stands alone."""
    env = os.environ
    if "RANK" in env and "WORLD_SIZE" in env:
        size = int(env["WORLD_SIZE"])
        address = f"file://{env[_MAILBOX]}/meeting" if _MAILBOX in env else "env://"
        local = int(env.get("LOCAL_RANK", 0)), int(env.get("LOCAL_WORLD_SIZE", 1))
        return Placement(int(env["RANK"]), size, *local, address)
    # Only srun sets the step's variables; a batch script that runs one process has the job's alone.
    if (size := int(env.get("SLURM_STEP_NUM_TASKS", 1))) > 1:
        host = env.get("MASTER_ADDR") or _first_host(env["SLURM_STEP_NODELIST"])
        port = env.get("MASTER_PORT") or 20000 + int(env["SLURM_JOB_ID"]) % 10000
        local = int(env["SLURM_LOCALID"]), -(-size // int(env["SLURM_STEP_NUM_NODES"]))
        return Placement(int(env["SLURM_PROCID"]), size, *local, f"tcp://{host}:{port}")
    return None


def follow_launcher() -> None:
    """In a rank that `launch` started: end when the launcher does, however it was killed."""

    def watch() -> None:
        os.read(0, 1)
        os._exit(1)

    if _MAILBOX in os.environ:
        threading.Thread(target=watch, daemon=True).start()


def tell_launcher(error: KilnError) -> bool:
    """Hand an error to the launcher, which shows one for the whole job. False where there is none."""
    if _MAILBOX not in os.environ:
        return False
    try:
        (Path(os.environ[_MAILBOX]) / os.environ["RANK"]).write_text(str(error), "utf-8", "backslashreplace")
    except OSError:
        return False
    return True


def _failure(mailbox: Path, statuses: dict[int, int]) -> KilnError:
    """The cause, as opposed to the lost contact that the other ranks report."""
    errors = []
    for rank, status in statuses.items():
        if (letter := mailbox / str(rank)).exists():
            kind = next((kind for kind in (UserError, Stopped) if kind.exit_status == status), KilnError)
            errors.append(kind(letter.read_text("utf-8")))
        else:
            how = (
                f"was killed by {signal.Signals(-status).name}"
                if status < 0
                else f"failed with status {status}"
            )
            return KilnError(f"Rank {rank} {how}, so the job was ended. The same command resumes the run.")
    return min(errors, key=lambda error: "lost contact" in str(error))


def _supervise(ranks: list[subprocess.Popen[bytes]], mailbox: Path, stop: StopRequest) -> None:
    give_up = float("inf")
    while True:
        statuses = [rank.poll() for rank in ranks]
        failed = {rank: status for rank, status in enumerate(statuses) if status}
        if set(failed.values()) - {Stopped.exit_status}:
            give_up = min(give_up, time.monotonic() + 1)  # the others may be about to say why
        if None not in statuses or time.monotonic() > give_up:
            break
        if stop.reason:
            (mailbox / "stop").touch()
        time.sleep(0.05)
    if failed:
        raise _failure(mailbox, failed)


def stop_file() -> Path | None:
    """Appears when the launcher is asked to stop. Unlike a signal, it cannot reach a rank too early."""
    return Path(os.environ[_MAILBOX]) / "stop" if _MAILBOX in os.environ else None


def launch(verb: str, count: int, config_text: str) -> None:
    """Run `train` or `prepare` on `count` local ranks with this config, and wait for them."""
    with tempfile.TemporaryDirectory(prefix="kilnlm-") as mailbox, stop_requests() as stop:
        config = Path(mailbox) / "config.yaml"
        config.write_text(config_text, "utf-8")
        loopback = next((name for _, name in socket.if_nameindex() if name.startswith("lo")), "lo")
        env = {
            "GLOO_SOCKET_IFNAME": loopback,
            **os.environ,
            _MAILBOX: mailbox,
            clock.STARTED: str(clock.started()),
        }
        env |= {"WORLD_SIZE": str(count), "LOCAL_WORLD_SIZE": str(count)}
        ranks: list[subprocess.Popen[bytes]] = []
        try:
            for rank in map(str, range(count)):
                ranks.append(
                    subprocess.Popen(
                        [sys.executable, "-P", "-m", "kilnlm", verb, str(config)],
                        env=env | {"RANK": rank, "LOCAL_RANK": rank},
                        stdin=subprocess.PIPE,
                        stdout=subprocess.DEVNULL,
                        process_group=0,  # Ctrl-C reaches the launcher alone
                    )
                )
            _supervise(ranks, Path(mailbox), stop)
        finally:
            for process in ranks:
                process.kill()
                process.communicate()
