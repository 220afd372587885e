"""What this machine has, and how to set it up for training."""

import ctypes
import os
import platform
from contextlib import AbstractContextManager, nullcontext, suppress
from pathlib import Path
from typing import Any

import psutil
import torch

from kilnlm.runtime.errors import UserError

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

# Dense 16-bit FLOP/s and memory, from the makers' data sheets. The first name found in the device's counts.
GPUS = {
    "B200": (2250e12, 180e9),
    "H200": (989e12, 141e9),
    "H100 PCIe": (756e12, 80e9),
    "H100 NVL": (835e12, 94e9),
    "H100": (989e12, 80e9),
    "A100": (312e12, 80e9),
    "L40S": (362e12, 48e9),
    "L40": (181e12, 48e9),
    "L4": (121e12, 24e9),
    "V100": (125e12, 32e9),
    "T4": (65e12, 16e9),
    "RTX 4090": (165e12, 24e9),
    "RTX 3090": (71e12, 24e9),
    "MI300X": (1307e12, 192e9),
}


def device_type(wanted: str = "auto") -> str:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if wanted == "auto":
        return next(kind for kind, there in present.items() if there)
    if not present.get(wanted):
        raise UserError(
            f"The device {wanted} was asked for, but torch finds none here. Leave the device at auto."
        )
    return wanted


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    for line in _read("/proc/cpuinfo").splitlines():
        if line.startswith("model name"):
            return line.partition(":")[2].strip()
    return platform.processor() or platform.machine()


def peak_flops(name: str) -> float | None:
    return next((flops for known, (flops, _) in GPUS.items() if known in name), None)


def _read(path: str) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""


def cores() -> int:
    """The cores that this process may use, a container's quota included."""
    count = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        count = min(count, len(os.sched_getaffinity(0)))
    quota = _read("/sys/fs/cgroup/cpu.max").split()
    return min(count, max(1, int(quota[0]) // int(quota[1]))) if quota and quota[0].isdigit() else count


def free_memory(device: torch.device, sharers: int = 1) -> int:
    """Bytes that this process can still take on the device, where `sharers` ranks use the same host."""
    if device.type == "cuda":
        unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + unused
    free = psutil.virtual_memory().available
    if (limit := _read("/sys/fs/cgroup/memory.max").strip()).isdigit():
        used = dict(line.split() for line in _read("/sys/fs/cgroup/memory.stat").splitlines())
        free = min(free, int(limit) - int(used.get("anon", 0)))
    return free // sharers


def peak_memory(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    for line in _read("/proc/self/status").splitlines():
        if line.startswith("VmHWM"):
            return int(line.split()[1]) * 1024
    return psutil.Process().memory_info().rss


def is_out_of_memory(error: BaseException) -> bool:
    said = isinstance(error, RuntimeError) and any(
        words in str(error) for words in ("can't allocate memory", "out of memory", "bad_alloc")
    )
    return said or isinstance(error, MemoryError | torch.OutOfMemoryError)


def fast_precision(device: torch.device) -> str:
    """The lowest precision that this hardware multiplies natively. Emulated bf16 is many times slower."""
    if device.type == "cuda":
        major = torch.cuda.get_device_capability(device)[0]
        return "bf16" if major >= 8 else "fp16" if major == 7 else "fp32"
    return "bf16" if device.type == "cpu" and "amx_bf16" in _read("/proc/cpuinfo") else "fp32"


def autocast(device: torch.device, precision: str) -> AbstractContextManager[Any]:
    return nullcontext() if precision == "fp32" else torch.autocast(device.type, DTYPES[precision])


def seed_dropout(device: torch.device, seed: int) -> None:
    """Like `torch.manual_seed`, which is slow enough to show in a small model's step."""
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)


def tune(device: torch.device, threads: int) -> None:
    torch.set_num_threads(threads)
    if device.type == "cuda":
        torch.set_float32_matmul_precision("high")  # TF32
    else:
        # Each step frees and takes the same buffers. Keeping them saves a page fault for every 4 kB.
        keep_freed_buffers(up_to=1 << 25)


def keep_freed_buffers(up_to: int) -> None:
    """Larger ones go back to the system at once."""
    if platform.libc_ver()[0] == "glibc":
        with suppress(OSError, AttributeError):
            mallopt = ctypes.CDLL(None).mallopt
            mallopt(-3, up_to)  # M_MMAP_THRESHOLD
            mallopt(-1, 32 * up_to)  # M_TRIM_THRESHOLD
