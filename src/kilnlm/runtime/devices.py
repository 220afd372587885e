"""This machine's devices and their memory, and how torch is set up on them."""

from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch

from kilnlm.runtime.errors import UserError
from kilnlm.runtime.system import host

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class GpuSpec(NamedTuple):
    peak_flops: float
    """Dense 16-bit FLOP/s: the denominator of MFU."""
    memory_bytes: float


# From the makers' data sheets. The first entry that is part of a device's name counts, so longer names go first.
GPUS = {
    "B200": GpuSpec(2250e12, 180e9),
    "H200": GpuSpec(989e12, 141e9),
    "H100 PCIe": GpuSpec(756e12, 80e9),
    "H100 NVL": GpuSpec(835e12, 94e9),
    "H100": GpuSpec(989e12, 80e9),
    "A100": GpuSpec(312e12, 80e9),
    "L40S": GpuSpec(362e12, 48e9),
    "L40": GpuSpec(181e12, 48e9),
    "L4": GpuSpec(121e12, 24e9),
    "V100": GpuSpec(125e12, 32e9),
    "T4": GpuSpec(65e12, 16e9),
    "RTX 4090": GpuSpec(165e12, 24e9),
    "RTX 3090": GpuSpec(71e12, 24e9),
    "MI300X": GpuSpec(1307e12, 192e9),
}

# The major CUDA compute capabilities that brought tensor cores for fp16, and for bf16.
_VOLTA = 7
_AMPERE = 8

# Off CUDA, torch reports a failed allocation as a plain RuntimeError.
_OUT_OF_MEMORY_PHRASES = ("can't allocate memory", "out of memory", "bad_alloc")


def device_type(requested: str = "auto") -> str:
    """`auto` takes CUDA, else MPS, else the CPU."""
    is_available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    available = [name for name in is_available if is_available[name]]
    if requested == "auto":
        return available[0]
    if requested not in available:
        raise UserError(
            f"The device {requested} was asked for, but torch finds none here. Leave the device at auto."
        )
    return requested


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return host.processor_name()


def peak_flops(name: str) -> float | None:
    """The dense 16-bit FLOP/s of the GPU with this name, if it is a known one."""
    for known_name, spec in GPUS.items():
        if known_name in name:
            return spec.peak_flops
    return None


def free_memory(device: torch.device, local_ranks: int = 1) -> int:
    """The bytes that this process can still allocate on the device. A node's ranks divide its host memory."""
    if device.type == "cuda":
        free, _ = torch.cuda.mem_get_info(device)
        cached_by_torch = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return free + cached_by_torch
    return host.free_memory() // local_ranks


def peak_memory(device: torch.device) -> int:
    """The most bytes that this process has held on the device."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return host.peak_memory()


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in _OUT_OF_MEMORY_PHRASES)


def fast_precision(device: torch.device) -> str:
    """The lowest precision in which this hardware has native matmuls. Emulated bf16 is many times slower."""
    if device.type == "cuda":
        major, _ = torch.cuda.get_device_capability(device)
        if major >= _AMPERE:
            return "bf16"
        if major == _VOLTA:
            return "fp16"
    if device.type == "cpu" and host.has_fast_bf16():
        return "bf16"
    return "fp32"


def autocast(device: torch.device, precision: str) -> AbstractContextManager[object]:
    """Mixed precision: compute in `precision`, from float32 weights."""
    if precision == "fp32":
        return nullcontext()
    return torch.autocast(device.type, DTYPES[precision])


def seed_dropout(device: torch.device, seed: int) -> None:
    """Seed the CPU and one device. `torch.manual_seed` seeds them all, and shows in a small model's step time."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def configure_torch(device: torch.device, threads: int) -> None:
    """Set this process up for speed: its threads, TF32 matmuls on CUDA, and else the allocator."""
    torch.set_num_threads(threads)
    if device.type == "cuda":
        torch.set_float32_matmul_precision("high")
    else:
        host.keep_freed_buffers()
