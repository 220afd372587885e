"""Real ranks, one on each device, which meet as those of a run do and exchange tensors and objects."""

import time
from pathlib import Path

import torch
import torch.multiprocessing

from kilnlm.diagnostics.outcome import Outcome
from kilnlm.runtime import console
from kilnlm.runtime.distributed import join
from kilnlm.runtime.errors import KilnError
from kilnlm.runtime.launch import Placement

_TIMEOUT_SECONDS = 30  # of each collective
_ELEMENTS = 25 * 2**20 // 4  # a bucket of DDP's
_REPEATS = 5


def check_ranks(device_type: str, count: int, folder: Path) -> Outcome:
    try:
        torch.multiprocessing.spawn(_run_rank, (device_type, count, folder), nprocs=count)
    except (
        torch.multiprocessing.ProcessRaisedException,
        torch.multiprocessing.ProcessExitedException,
    ) as error:
        return Outcome(
            False, f"Rank {error.error_index} of {count} failed: {str(error).strip().splitlines()[-1]}"
        )
    seconds = float((folder / "all_reduce_seconds").read_text())
    speed = console.format_bytes(_ELEMENTS * torch.float32.itemsize / seconds)
    return Outcome(True, f"{count} ranks agree, and all-reduce {speed}/s of gradients.")


def _run_rank(rank: int, device_type: str, count: int, folder: Path) -> None:
    placement = Placement(rank, count, rank, count, address=f"file://{folder}/rendezvous")
    with join(device_type, placement, _TIMEOUT_SECONDS) as world:
        if world.all_gather(rank) != list(range(count)):
            raise KilnError("An all-gather gave the wrong values.")
        values = torch.full([_ELEMENTS], rank + 1.0, device=world.device)
        if not (world.all_reduce(values) == count * (count + 1) / 2).all():
            raise KilnError("An all-reduce gave the wrong sum.")
        started = time.perf_counter()
        for _ in range(_REPEATS):
            world.all_reduce(values)
        values[0].item()  # waits for the device
        if world.is_rank_zero:
            (folder / "all_reduce_seconds").write_text(str((time.perf_counter() - started) / _REPEATS))
