"""The ranks of a job, and the few things that they do together. One process is a world of one."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from kilnlm.runtime import console
from kilnlm.runtime.errors import KilnError, Stopped, UserError, first_line
from kilnlm.runtime.launch import Placement

T = TypeVar("T")
_LOST_PEER = re.compile(r"gloo|nccl|Timed out waiting|Connection (closed|reset) by peer", re.IGNORECASE)


@dataclass(frozen=True)
class World:
    device: torch.device
    rank: int = 0
    size: int = 1
    local_size: int = 1

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def all_reduce(self, tensor: Tensor) -> Tensor:
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def all_gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def on_rank_zero(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0 alone. Every rank gets its result, or its error."""
        outcome: list[Any] = [None]
        if self.is_rank_zero:
            try:
                outcome[0] = action()
            except KilnError as error:
                outcome[0] = error
        if self.size > 1:
            dist.broadcast_object_list(outcome)
        if isinstance(outcome[0], KilnError):
            raise outcome[0]
        return outcome[0]


def _device(kind: str, placement: Placement) -> torch.device:
    if kind == "mps" and placement.size > 1:
        raise UserError("MPS serves one process. Use --devices 1, or --train.device cpu.")
    if kind != "cuda":
        return torch.device(kind)
    visible = torch.cuda.device_count()
    bound = visible == 1 and "SLURM_PROCID" in os.environ  # Slurm can show each task only its own GPU
    if placement.local_size > visible and not bound:
        raise UserError(
            f"{placement.local_size} ranks were started here for {visible} GPUs. Lower --devices."
        )
    device = torch.device("cuda", 0 if bound else placement.local_rank)
    torch.cuda.set_device(device)
    return device


@contextmanager
def join(kind: str, placement: Placement, timeout: float) -> Iterator[World]:
    """Meet the other ranks, if there are any. Losing one of them becomes a plain message."""
    device = _device(kind, placement)
    if placement.size == 1:
        yield World(device)
        return
    console.mute(placement.rank > 0)
    wait = timedelta(seconds=timeout)
    try:
        # Ranks may start far apart, however short the limit on a collective is.
        meeting = dist.rendezvous(
            placement.address, placement.rank, placement.size, timeout=max(wait, timedelta(minutes=5))
        )
        # torchrun keeps its store across restarts, with the dead workers' addresses in it.
        store = dist.PrefixStore(
            f"kilnlm/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", next(meeting)[0]
        )
        store.set(f"here/{placement.rank}", "")
        store.wait([f"here/{rank}" for rank in range(placement.size)])
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if kind == "cuda" else "gloo",
            store=store,
            rank=placement.rank,
            world_size=placement.size,
            timeout=wait,
            device_id=device if kind == "cuda" else None,
        )
        yield World(device, placement.rank, placement.size, placement.local_size)
        dist.destroy_process_group()
    except (
        Stopped
    ):  # all ranks leave together; after any other error, closing might wait for one that is gone
        dist.destroy_process_group()
        raise
    except RuntimeError as error:
        if not isinstance(error, dist.DistError) and not _LOST_PEER.search(str(error)):
            raise
        raise KilnError(
            f"Rank {placement.rank} lost contact with another rank, which died or gave no answer for "
            f"{console.duration(timeout)} (train.timeout): {first_line(error)}. The same command resumes the run."
        ) from None
