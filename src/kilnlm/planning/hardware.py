"""The choices that depend on the machine, and never change what a step sees."""

import importlib.util
import os
import shutil
from dataclasses import dataclass
from typing import Any

import psutil
import torch

from kilnlm.planning.choices import Choices
from kilnlm.runtime import console, devices
from kilnlm.runtime.distributed import World
from kilnlm.runtime.errors import UserError, did_you_mean

GPU_EFFICIENCY = 0.4  # the usual share of a GPU's peak
_COMPILE_REPAID_SECONDS = 600
_STATE_SHARE = 0.5  # of a device's memory; the rest is for activations
_GPUS_A_NODE = 8


@dataclass(frozen=True)
class Machine:
    """The hardware of a job: this one, or one that a plan names."""

    type: str
    device: str
    ranks: int
    local_ranks: int
    cores: int
    memory: int
    """Of each rank's device."""
    precision: str
    """The lowest that is fast."""

    @classmethod
    def of(cls, world: World) -> "Machine":
        device = world.device
        memory = psutil.virtual_memory().total // world.local_size
        if device.type == "cuda":
            memory = torch.cuda.get_device_properties(device).total_memory
        name, precision = devices.device_name(device), devices.fast_precision(device)
        return cls(device.type, name, world.size, world.local_size, devices.cores(), memory, precision)

    @classmethod
    def named(cls, gpu: str, count: int) -> "Machine":
        def plain(name: str) -> str:
            return name.upper().replace(" ", "").replace("-", "").removeprefix("NVIDIA").removeprefix("RTX")

        name = next((known for known in devices.GPUS if plain(known) == plain(gpu)), None)
        if name is None:
            raise UserError(
                f"--gpu is {gpu!r}.{did_you_mean(gpu.upper(), devices.GPUS)} Give one of {', '.join(devices.GPUS)}."
            )
        local, precision = min(count, _GPUS_A_NODE), "fp16" if name in ("V100", "T4") else "bf16"
        return cls("cuda", name, count, local, 8 * local, int(devices.GPUS[name][1]), precision)

    def described(self) -> dict[str, Any]:
        """Hardware keys are chosen again only when this differs."""
        keys = ("device", "type", "ranks", "local_ranks", "cores")
        return {key: getattr(self, key) for key in keys} | {"memory_gb": round(self.memory / 1e9)}


def _choose_parallel(choices: Choices, machine: Machine, state_bytes: int) -> None:
    ranks, local = machine.ranks, machine.local_ranks
    room, reason = _STATE_SHARE * machine.memory, f"{console.size(state_bytes)} of training state"
    if state_bytes <= room or ranks == 1:
        parallel, reason = "ddp", "one rank" if ranks == 1 else f"{reason} fit on each rank"
    elif ranks > local and state_bytes / local <= room:
        parallel, reason = "hsdp", f"{reason} fit on each node"
    else:
        parallel, reason = "fsdp", f"{reason} need every rank"
    if choices.fill("train.parallel", parallel, reason) == "hsdp":
        if ranks > local > 1:
            choices.fill("train.shard_size", local, "the ranks of a node")
        halved = ranks // 2 if ranks % 2 == 0 and ranks > 2 else ranks
        size = min(choices.fill("train.shard_size", halved, "two replicas where the ranks allow"), ranks)
        if ranks % size:
            raise UserError(
                f"train.shard_size ({size}) does not divide the {ranks} ranks. Choose one that does."
            )
        choices.keys["train.shard_size"] = size


def choose_threads(choices: Choices, machine: Machine) -> int:
    if (limit := os.environ.get("OMP_NUM_THREADS", "")).isdigit() and int(limit):
        choices.fill("train.threads", int(limit), "OMP_NUM_THREADS")
    return choices.fill(
        "train.threads", max(1, machine.cores // machine.local_ranks), "the cores of each rank"
    )


def choose_hardware(
    choices: Choices, machine: Machine, *, width: int, state_bytes: int, flops: float
) -> None:
    choices.fill("train.device", machine.type, machine.device)
    choices.fill("devices", machine.local_ranks, "the ranks on this machine")
    choose_threads(choices, machine)

    # On a CPU, only large products gain more from bf16 than the float32 kernels do.
    precision = "fp32" if machine.type == "cpu" and width < 1024 else machine.precision
    if choices.fill("train.precision", precision, "the fastest here") != "fp32" == machine.precision:
        console.warn(
            f"{machine.device} is slow at {choices['train.precision']}. train.precision fp32 would be faster."
        )

    seconds = flops / (GPU_EFFICIENCY * (devices.peak_flops(machine.device) or 1e14) * machine.ranks)
    able = machine.type == "cuda" and (
        not torch.cuda.is_available()
        or (bool(importlib.util.find_spec("triton")) and bool(shutil.which("cc")))
    )
    repaid = able and seconds > _COMPILE_REPAID_SECONDS
    reason = "the run is long enough to repay it" if repaid else "the run is too short to repay it"
    choices.fill("train.compile", repaid, reason if able else "it gains nothing here")
    _choose_parallel(choices, machine, state_bytes)
