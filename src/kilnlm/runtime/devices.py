"""This machine's devices, cores and memory, and how torch is set up on them."""

import ctypes
import os
import platform
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from kilnlm.runtime.errors import UserError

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

# The parameters of glibc's `mallopt`, from <malloc.h>.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_LARGEST_KEPT_BUFFER_BYTES = 32 * 2**20  # the highest mmap threshold that mallopt(3) documents
_KEPT_BUFFERS = 32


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
    for line in _read_system_file("/proc/cpuinfo").splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def peak_flops(name: str) -> float | None:
    """The dense 16-bit FLOP/s of the GPU with this name, if it is a known one."""
    for known_name, spec in GPUS.items():
        if known_name in name:
            return spec.peak_flops
    return None


def _read_system_file(path: str) -> str:
    """A file of Linux's /proc or /sys; empty where there is none."""
    try:
        return Path(path).read_text()
    except OSError:
        return ""


def cores() -> int:
    """The physical cores that this process may use, within its affinity and its container's quota."""
    count = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        count = min(count, len(os.sched_getaffinity(0)))
    # cgroup v2 gives "QUOTA PERIOD", with a quota of "max" for no limit.
    quota, _, period = _read_system_file("/sys/fs/cgroup/cpu.max").partition(" ")
    if quota.isdigit():
        count = min(count, max(1, int(quota) // int(period)))
    return count


def free_memory(device: torch.device, local_ranks: int = 1) -> int:
    """The bytes that this process can still allocate on the device. A node's ranks divide its host memory."""
    if device.type == "cuda":
        free, _ = torch.cuda.mem_get_info(device)
        cached_by_torch = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return free + cached_by_torch
    free = psutil.virtual_memory().available
    container_limit = _read_system_file("/sys/fs/cgroup/memory.max").strip()
    if container_limit.isdigit():
        usage = dict(line.split() for line in _read_system_file("/sys/fs/cgroup/memory.stat").splitlines())
        # Only anonymous memory counts as used: the page cache is given up on demand.
        free = min(free, int(container_limit) - int(usage.get("anon", 0)))
    return free // local_ranks


def peak_memory(device: torch.device) -> int:
    """The most bytes that this process has held on the device. On a host without /proc, what it holds now."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    for line in _read_system_file("/proc/self/status").splitlines():
        if line.startswith("VmHWM"):  # the peak resident set size
            kibibytes = int(line.split()[1])
            return kibibytes * 1024
    return psutil.Process().memory_info().rss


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
    if device.type == "cpu" and "amx_bf16" in _read_system_file("/proc/cpuinfo"):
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
        keep_freed_buffers(up_to=_LARGEST_KEPT_BUFFER_BYTES)


def keep_freed_buffers(up_to: int) -> None:
    """Have glibc's allocator keep freed buffers of up to this many bytes, and return larger ones at once.

    Each step frees and allocates the same buffers. Keeping them saves a page fault per 4 kB.
    """
    libc_name, _ = platform.libc_ver()
    if libc_name == "glibc":
        with suppress(OSError, AttributeError):
            mallopt = ctypes.CDLL(None).mallopt
            mallopt(_M_MMAP_THRESHOLD, up_to)
            mallopt(_M_TRIM_THRESHOLD, _KEPT_BUFFERS * up_to)
