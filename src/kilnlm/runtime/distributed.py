"""The process group of a job, and its collectives. A single process is a world of size 1, and needs no group."""

import gc
import os
import re
import traceback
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
from kilnlm.runtime.launch import LOST_CONTACT, Placement, is_slurm_task

T = TypeVar("T")

# gloo reports a dead or stuck peer as a plain RuntimeError.
_LOST_PEER = re.compile(r"gloo|nccl|Timed out waiting|Connection (closed|reset) by peer", re.IGNORECASE)
# Ranks may start far apart, however short the timeout of a collective is.
_MIN_RENDEZVOUS_TIMEOUT = timedelta(minutes=5)


@dataclass(frozen=True)
class World:
    """This process's device and rank, and the collectives over all ranks."""

    device: torch.device
    rank: int = 0
    size: int = 1
    local_size: int = 1
    """The number of ranks on this node."""
    timeout: timedelta | None = None
    """Of each collective."""

    @property
    def is_rank_zero(self) -> bool:
        return self.rank == 0

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sum over the ranks, in place. A tensor on the host goes by way of the device, which is all NCCL reads."""
        if self.size > 1:
            on_device = tensor.to(self.device)
            dist.all_reduce(on_device)
            if on_device is not tensor:
                tensor.copy_(on_device)
        return tensor

    def all_gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def on_rank_zero(self, action: Callable[[], T]) -> T:
        """Run `action` on rank 0 only. Every rank gets its result, or its error."""
        outcome: list[Any] = [None]
        if self.is_rank_zero:
            try:
                outcome[0] = action()
            except KilnError as error:
                outcome[0] = error
        if self.size > 1:
            dist.broadcast_object_list(outcome)
        (result,) = outcome
        if isinstance(result, KilnError):
            raise result
        return result


@contextmanager
def join(device_type: str, placement: Placement, timeout: float) -> Iterator[World]:
    """Set up the process group, if there are other ranks. Losing one of them becomes a plain message.

    `timeout` is that of each collective, in seconds.
    """
    device = _select_device(device_type, placement)
    if placement.size == 1:
        yield World(device)
        return
    if not dist.is_available() or (device.type == "cuda" and not dist.is_nccl_available()):
        raise UserError(f"This build of torch has no collectives for {device.type}. Use --devices 1.")
    console.mute(placement.rank > 0)
    try:
        limit = timedelta(seconds=timeout)
        _init_process_group(device, placement, limit)
        yield World(device, placement.rank, placement.size, placement.local_size, limit)
        _destroy_process_group()
    except Stopped as stopped:
        # All ranks stop together. After any other error, destroying the group might wait for a rank that is gone.
        traceback.clear_frames(stopped.__traceback__)  # they hold the model
        _destroy_process_group()
        raise
    except RuntimeError as error:
        if not isinstance(error, dist.DistError) and not _LOST_PEER.search(str(error)):
            raise
        raise KilnError(
            f"Rank {placement.rank} {LOST_CONTACT} with another rank, which died or gave no answer for "
            f"{console.format_duration(timeout)} (train.timeout): {first_line(error)}. "
            "The same command resumes the run."
        ) from None


def _destroy_process_group() -> None:
    # DDP must go first. Were it the group's last owner, it would wait for gloo's threads while holding the GIL,
    # which they need to finish.
    gc.collect()
    dist.destroy_process_group()


def _select_device(device_type: str, placement: Placement) -> torch.device:
    if device_type == "mps" and placement.size > 1:
        raise UserError("MPS supports only one process. Use --devices 1, or --train.device cpu.")
    if device_type != "cuda":
        return torch.device(device_type)
    visible_gpus = torch.cuda.device_count()
    # Slurm can hide the others' GPUs.
    if visible_gpus == 1 and (placement.local_size == 1 or is_slurm_task()):
        index = 0
    elif placement.local_size <= visible_gpus:
        index = placement.local_rank
    else:
        raise UserError(
            f"{placement.local_size} ranks were started here for {visible_gpus} GPUs. Start one for each GPU: "
            "lower --devices or torchrun's --nproc-per-node, or give srun --gpus-per-task=1."
        )
    device = torch.device("cuda", index)
    torch.cuda.set_device(device)
    return device


def _init_process_group(device: torch.device, placement: Placement, timeout: timedelta) -> None:
    rendezvous = dist.rendezvous(
        placement.address, placement.rank, placement.size, timeout=max(timeout, _MIN_RENDEZVOUS_TIMEOUT)
    )
    shared_store, _, _ = next(rendezvous)
    # torchrun keeps its store across restarts, with the dead workers' addresses in it.
    restart_count = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    store = dist.PrefixStore(f"kilnlm/{restart_count}", shared_store)
    # A barrier under the rendezvous's timeout, as the process group would wait only for the shorter one.
    store.set(f"here/{placement.rank}", "")
    store.wait([f"here/{rank}" for rank in range(placement.size)])
    is_cuda = device.type == "cuda"
    dist.init_process_group(
        "nccl" if is_cuda else "gloo",  # objects too, as gloo would need a network interface named for it
        store=store,
        rank=placement.rank,
        world_size=placement.size,
        timeout=timeout,
        device_id=device if is_cuda else None,
    )
