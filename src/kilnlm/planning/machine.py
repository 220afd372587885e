"""The hardware of a job: this machine, or GPUs that a plan names."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from kilnlm.config.schema import Config
from kilnlm.runtime import devices
from kilnlm.runtime.accelerators.gpu_specs import GPUS, Rating
from kilnlm.runtime.accelerators.rating import rate
from kilnlm.runtime.distributed import World
from kilnlm.runtime.errors import UserError, did_you_mean
from kilnlm.runtime.launch import ranks_to_start
from kilnlm.runtime.system import host
from kilnlm.runtime.system.cuda_support import refuse_gpu_without_kernels

# What a plan assumes of a node.
_GPUS_PER_NODE = 8
_CORES_PER_GPU = 8


@dataclass(frozen=True)
class Machine:
    device: torch.device | None
    """None for GPUs that a plan only names."""
    device_type: str
    device_name: str
    ranks: int
    local_ranks: int
    cores: int
    memory_bytes: int
    """Of each rank's device."""
    fast_precision: str

    @classmethod
    def of(cls, world: World) -> "Machine":
        device = world.device
        if device.type == "cuda":
            refuse_gpu_without_kernels(device)  # a node's GPUs may differ from its first
        return cls(
            device=device,
            device_type=device.type,
            device_name=devices.device_name(device),
            ranks=world.size,
            local_ranks=world.local_size,
            cores=host.cores(),
            memory_bytes=devices.total_memory(device, world.local_size),
            fast_precision=devices.fast_precision(device),
        )

    @classmethod
    def here(cls, config: Config) -> "Machine":
        """The local ranks that `train` would start for this config, without starting them."""
        device = torch.device(devices.device_type(config.train.device))
        ranks = ranks_to_start(config.devices, device.type)
        return cls.of(World(device, rank=0, size=ranks, local_size=ranks))

    @classmethod
    def with_gpus(cls, gpu: str, count: int) -> "Machine":
        name = {_normalize_gpu_name(known): known for known in GPUS}.get(_normalize_gpu_name(gpu))
        if name is None:
            hint = did_you_mean(gpu.upper(), GPUS)
            raise UserError(f"--gpu is {gpu!r}.{hint} Give one of {', '.join(GPUS)}.")
        local_ranks = min(count, _GPUS_PER_NODE)
        return cls(
            device=None,
            device_type="cuda",
            device_name=name,
            ranks=count,
            local_ranks=local_ranks,
            cores=_CORES_PER_GPU * local_ranks,
            memory_bytes=int(GPUS[name].memory_bytes),
            fast_precision=GPUS[name].precision,
        )

    @cached_property
    def rating(self) -> Rating | None:
        """Of each rank's device. None for a CPU."""
        if self.device is None:
            return Rating(GPUS[self.device_name].peak_flops, "data sheet")
        return rate(self.device)

    def describe(self) -> dict[str, Any]:
        """As `run.json` stores it. A resume chooses the hardware keys again when this differs."""
        return {
            "device": self.device_name,
            "type": self.device_type,
            "ranks": self.ranks,
            "local_ranks": self.local_ranks,
            "cores": self.cores,
            "memory_gb": round(self.memory_bytes / 1e9),
        }


def _normalize_gpu_name(name: str) -> str:
    return name.upper().replace(" ", "").replace("-", "").removeprefix("NVIDIA").removeprefix("RTX")
