"""How ranks are started: by torchrun, by Slurm's srun, or by kilnlm's own launcher for `--devices N`.

Where srun starts one task on each node, that task is the launcher for its node's GPUs.

The launcher and its ranks talk through a temporary folder, the mailbox. It holds the config, the file store for the
rendezvous, a `stop` file once the launcher has had a signal, and each failed rank's message, named after the rank.
"""

import functools
import math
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

from kilnlm.runtime import clock, console, notices
from kilnlm.runtime.arithmetic import ceil_div
from kilnlm.runtime.errors import KilnError, Stopped, UserError
from kilnlm.runtime.signals import StopRequest, stop_requests
from kilnlm.runtime.system import host

LOST_CONTACT = "lost contact"
"""The words that mark a rank's error as a consequence of another rank's."""

_MAILBOX_VARIABLE = "KILNLM_LAUNCH"
_STOP_FILE = "stop"
_POLL_SECONDS = 0.05
_GRACE_SECONDS = 1  # after one rank fails, for the others to report their errors, which may be the cause

# A Slurm job's port follows from its id: its ranks agree on it, and jobs that share a node seldom collide.
_FIRST_SLURM_PORT = 20000
_SLURM_PORT_COUNT = 10000


@dataclass(frozen=True)
class Placement:
    """This process's place in a distributed job. The default is a job of one process."""

    rank: int = 0
    size: int = 1
    """The world size."""
    local_rank: int = 0
    local_size: int = 1
    """The number of ranks on this node."""
    address: str = "env://"
    """Where the ranks meet, as an `init_method` of torch.distributed."""


def find_placement() -> Placement | None:
    """What the launcher of this process says through the environment; None where there is no launcher."""
    if _has_rank_variables():
        return _torchrun_placement()
    return _slurm_placement() if _is_placed_by_slurm() else None


def is_slurm_task() -> bool:
    """Whether each of srun's several tasks is one rank, also where a job script has set torchrun's variables."""
    tasks = _slurm_task_count()
    return tasks > 1 and int(os.environ.get("WORLD_SIZE", tasks)) == tasks


def _is_placed_by_slurm() -> bool:
    return _slurm_task_count() > 1 and not _has_rank_variables()


def _has_rank_variables() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def _slurm_task_count() -> int:
    """Only srun sets the step's variables. A batch script that runs one process has only the job's."""
    return int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))


def _torchrun_placement() -> Placement:
    """kilnlm's own launcher sets torchrun's variables too."""
    address = "env://"
    if mailbox := _mailbox():
        address = _slurm_placement().address if _slurm_task_count() > 1 else f"file://{mailbox}/rendezvous"
    return Placement(
        rank=int(os.environ["RANK"]),
        size=int(os.environ["WORLD_SIZE"]),
        local_rank=int(os.environ.get("LOCAL_RANK", 0)),
        local_size=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        address=address,
    )


def torchrun_launch() -> str | None:
    """Names this node's torchrun process, and stays the same when that restarts its ranks."""
    error_file = os.environ.get("TORCHELASTIC_ERROR_FILE", "")  # LAUNCH/attempt_N/RANK/error.json
    parts = Path(error_file).parts
    return parts[-4] if len(parts) >= 4 else None


def _slurm_placement() -> Placement:
    env = os.environ
    size = int(env["SLURM_STEP_NUM_TASKS"])
    address = env.get("MASTER_ADDR") or _first_slurm_host(env["SLURM_STEP_NODELIST"])
    port = env.get("MASTER_PORT") or _FIRST_SLURM_PORT + int(env["SLURM_JOB_ID"]) % _SLURM_PORT_COUNT
    return Placement(
        rank=int(env["SLURM_PROCID"]),
        size=size,
        local_rank=int(env["SLURM_LOCALID"]),
        local_size=ceil_div(size, int(env["SLURM_STEP_NUM_NODES"])),
        address=f"tcp://{address}:{port}",
    )


def _first_slurm_host(node_list: str) -> str:
    """`gpu[07-09,12],big1` begins with `gpu07`."""
    first_of_each_range = re.sub(r"\[(\d+)[^\]]*\]", r"\1", node_list)
    return first_of_each_range.split(",")[0]


def warn_about_idle_gpus(placement: Placement, devices: int | None) -> None:
    """Where another launcher has started fewer ranks than the job has GPUs, and `--devices` does not agree."""
    import torch

    env, visible_gpus = os.environ, torch.cuda.device_count()
    if placement.size == placement.local_size and "SLURM_STEP_NUM_TASKS" not in env:
        nodes = int(env.get("SLURM_JOB_NUM_NODES", 1))
        if nodes > 1:
            notices.warn(
                f"The Slurm job has {nodes} nodes, and only this one trains. Put srun before the command."
            )
    if _is_placed_by_slurm():
        gpus_per_task = re.search(r"\d+$", env.get("SLURM_GPUS_PER_TASK", ""))  # `2`, or `h100:2`
        gpus = max(visible_gpus, placement.local_size * int(gpus_per_task[0]) if gpus_per_task else 0)
        fix = f"Give srun --ntasks-per-node=1 --gpus-per-task={gpus}, or one task for each GPU"
    elif torchrun_launch():
        gpus = visible_gpus
        fix = f"Give torchrun --nproc-per-node={gpus}"
    else:
        return
    if placement.local_size < gpus and devices != placement.local_size:
        notices.warn(
            f"Only {placement.local_size} of this node's {gpus} GPUs will train. {fix}. "
            f"If that is meant, give --devices {placement.local_size}."
        )


# In a rank that kilnlm's launcher may have started.


def _mailbox() -> Path | None:
    return Path(os.environ[_MAILBOX_VARIABLE]) if _MAILBOX_VARIABLE in os.environ else None


@functools.cache  # one thread, however many jobs the process runs
def follow_launcher() -> None:
    """Exit when the launcher does, however it was killed."""

    def exit_with_launcher() -> None:
        os.read(0, 1)  # stdin is a pipe to which the launcher never writes, so this returns when it closes
        os._exit(1)

    if _mailbox():
        threading.Thread(target=exit_with_launcher, daemon=True).start()


def stop_file() -> Path | None:
    """Appears when the launcher is asked to stop. Unlike a signal, it cannot reach a rank too early."""
    mailbox = _mailbox()
    return mailbox / _STOP_FILE if mailbox else None


def report_to_launcher(error: KilnError) -> bool:
    """Hand an error to the launcher, which shows one for the whole job. False where there is no launcher."""
    mailbox = _mailbox()
    if mailbox is None:
        return False
    try:
        (mailbox / os.environ["RANK"]).write_text(str(error), "utf-8", "backslashreplace")
    except OSError:
        return False
    return True


# In the launcher.


def ranks_to_launch(devices: int | None, device: str) -> int:
    """How many ranks this process starts. With 1, it is the rank itself."""
    placement = find_placement()
    if placement is None:
        return ranks_to_start(devices, device)
    if not _is_placed_by_slurm() or placement.local_size > 1:
        return 1
    # A job script may give `devices` for the whole job, or keep it from a run on one machine.
    gpus = ranks_to_start(None, device)
    return min(devices or gpus, gpus)


def ranks_to_start(devices: int | None, device: str) -> int:
    """The number asked for; else one for each GPU, or one in all."""
    if devices:
        return devices
    if device not in ("auto", "cuda") or host.is_windows():
        return 1
    import torch

    return max(1, torch.cuda.device_count())


def launch(verb: str, count: int, config_text: str) -> None:
    """Run `train` or `prepare` on `count` local ranks with this config, and wait for them."""
    if host.is_windows():  # it has no NCCL, and no process groups to keep Ctrl-C from the ranks
        raise UserError("On Windows, kilnlm runs one rank. Use --devices 1, or run it under WSL 2.")
    with tempfile.TemporaryDirectory(prefix="kilnlm-") as folder, stop_requests() as stop:
        mailbox = Path(folder)
        config = mailbox / "config.yaml"
        config.write_text(config_text, "utf-8")
        node = find_placement() or Placement()
        processes: dict[int, subprocess.Popen[bytes]] = {}
        try:
            for local_rank in range(count):
                placement = Placement(node.rank * count + local_rank, node.size * count, local_rank, count)
                processes[placement.rank] = subprocess.Popen(
                    # -P keeps the working folder off sys.path, where a user's file could shadow a module.
                    [sys.executable, "-P", "-m", "kilnlm", verb, str(config)],
                    env=_rank_environment(placement, mailbox),
                    stdin=subprocess.PIPE,  # see `follow_launcher`
                    stdout=subprocess.DEVNULL,
                    process_group=0,  # so that Ctrl-C reaches only the launcher
                )
            _wait_for_ranks(processes, mailbox, stop)
        finally:
            for process in processes.values():
                process.kill()
                process.communicate()


def _rank_environment(placement: Placement, mailbox: Path) -> dict[str, str]:
    defaults = {}
    if placement.size == placement.local_size:
        loopback = next((name for _, name in socket.if_nameindex() if name.startswith("lo")), "lo")
        defaults["GLOO_SOCKET_IFNAME"] = loopback
    return {
        **defaults,
        **os.environ,
        _MAILBOX_VARIABLE: str(mailbox),
        clock.STARTED_VARIABLE: str(clock.started()),
        console.VERBOSITY_VARIABLE: console.verbosity(),
        "RANK": str(placement.rank),
        "LOCAL_RANK": str(placement.local_rank),
        "WORLD_SIZE": str(placement.size),
        "LOCAL_WORLD_SIZE": str(placement.local_size),
    }


def _wait_for_ranks(processes: dict[int, subprocess.Popen[bytes]], mailbox: Path, stop: StopRequest) -> None:
    """Wait until all have exited, or until shortly after one has failed. Pass on a request to stop."""
    deadline = math.inf
    while True:
        statuses = {rank: process.poll() for rank, process in processes.items()}
        failed = {rank: status for rank, status in statuses.items() if status}
        # A rank that has saved and stopped is no reason to cut the others' saves short.
        if any(status != Stopped.exit_status for status in failed.values()):
            deadline = min(deadline, time.monotonic() + _GRACE_SECONDS)
        all_have_exited = None not in statuses.values()
        if all_have_exited or time.monotonic() > deadline:
            break
        if stop.reason:
            (mailbox / _STOP_FILE).touch()
        time.sleep(_POLL_SECONDS)
    if failed:
        raise _root_cause(mailbox, failed)


def _root_cause(mailbox: Path, statuses: dict[int, int]) -> KilnError:
    """The error to show for the job, given the exit status of each rank that failed."""
    error_types = {UserError.exit_status: UserError, Stopped.exit_status: Stopped}
    errors: list[KilnError] = []
    for rank, status in statuses.items():
        message_file = mailbox / str(rank)
        if not message_file.exists():  # killed or crashed
            return KilnError(
                f"Rank {rank} {_describe_exit(status)}, so the job was ended. The same command resumes the run."
            )
        error_type = error_types.get(status, KilnError)
        errors.append(error_type(message_file.read_text("utf-8")))
    causes = [error for error in errors if LOST_CONTACT not in str(error)]
    return causes[0] if causes else errors[0]


def _describe_exit(status: int) -> str:
    if status < 0:
        return f"was killed by {signal.Signals(-status).name}"
    return f"failed with status {status}"
