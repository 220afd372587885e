"""The choices that depend on the machine, and never change what a step sees."""

import importlib.util
import os
import shutil
from typing import Any

import psutil
import torch

from kilnlm.planning.choices import Choices
from kilnlm.runtime import console, devices
from kilnlm.runtime.errors import UserError
from kilnlm.runtime.world import World

_COMPILE_REPAID_SECONDS = 600
_STATE_SHARE = 0.5  # of a device's memory; the rest is for activations


def total_memory(world: World) -> int:
    if world.device.type == "cuda":
        return torch.cuda.get_device_properties(world.device).total_memory
    return psutil.virtual_memory().total // world.local_size


def describe_hardware(world: World) -> dict[str, Any]:
    """Hardware keys are chosen again only when this differs."""
    return {
        "device": devices.device_name(world.device),
        "type": world.device.type,
        "ranks": world.size,
        "local_ranks": world.local_size,
        "cores": devices.cores(),
        "memory_gb": round(total_memory(world) / 1e9),
    }


def _choose_parallel(choices: Choices, world: World, state_bytes: int) -> None:
    room, reason = _STATE_SHARE * total_memory(world), f"{console.size(state_bytes)} of training state"
    if state_bytes <= room or world.size == 1:
        parallel, reason = "ddp", "one rank" if world.size == 1 else f"{reason} fit on each rank"
    elif world.size > world.local_size and state_bytes / world.local_size <= room:
        parallel, reason = "hsdp", f"{reason} fit on each node"
    else:
        parallel, reason = "fsdp", f"{reason} need every rank"
    if choices.fill("train.parallel", parallel, reason) == "hsdp":
        if world.size > world.local_size > 1:
            choices.fill("train.shard_size", world.local_size, "the ranks of a node")
        halved = world.size // 2 if world.size % 2 == 0 and world.size > 2 else world.size
        size = min(choices.fill("train.shard_size", halved, "two replicas where the ranks allow"), world.size)
        if world.size % size:
            raise UserError(
                f"train.shard_size ({size}) does not divide the {world.size} ranks. Choose one that does."
            )
        choices.keys["train.shard_size"] = size


def choose_hardware(choices: Choices, world: World, *, width: int, state_bytes: int, flops: float) -> None:
    device, name = world.device, devices.device_name(world.device)
    choices.fill("train.device", device.type, name)
    choices.fill("devices", world.local_size, "the ranks on this machine")
    threads = max(1, devices.cores() // world.local_size)
    if (limit := os.environ.get("OMP_NUM_THREADS", "")).isdigit() and int(limit):
        choices.fill("train.threads", int(limit), "OMP_NUM_THREADS")
    choices.fill("train.threads", threads, "the cores of each rank")

    precision = devices.fast_precision(device)
    if device.type == "cpu" and width < 1024:  # only large products gain more than the float32 kernels do
        precision = "fp32"
    if (
        choices.fill("train.precision", precision, "the fastest here") != "fp32"
        and devices.fast_precision(device) == "fp32"
    ):
        console.warn(f"{name} is slow at {choices['train.precision']}. train.precision fp32 would be faster.")

    seconds = flops / (0.4 * (devices.peak_flops(name) or 1e14) * world.size)
    able = device.type == "cuda" and bool(importlib.util.find_spec("triton")) and bool(shutil.which("cc"))
    repaid = able and seconds > _COMPILE_REPAID_SECONDS
    reason = "the run is long enough to repay it" if repaid else "the run is too short to repay it"
    choices.fill("train.compile", repaid, reason if able else "it gains nothing here")
    _choose_parallel(choices, world, state_bytes)
