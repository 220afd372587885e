"""This machine's devices and their memory, and how torch is set up on them."""

from contextlib import AbstractContextManager, nullcontext

import psutil
import torch

from kilnlm.runtime import notices
from kilnlm.runtime.errors import UserError
from kilnlm.runtime.system import cuda_support, host

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

# torch reports most failed allocations as a plain RuntimeError.
_OUT_OF_MEMORY_PHRASES = (
    "can't allocate memory",
    "not enough memory",  # Windows
    "out of memory",
    "bad_alloc",
    "ALLOC_FAILED",  # cuBLAS and cuDNN
    "Invalid buffer size",  # Metal's limit on one buffer
)


def device_type(requested: str = "auto") -> str:
    """`auto` takes CUDA, else MPS, else the CPU."""
    is_available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    available = [name for name in is_available if is_available[name]]
    chosen = available[0] if requested == "auto" else requested
    if chosen not in available:
        reason = cuda_support.why_gpu_is_unused() if chosen == "cuda" else None
        advice = reason or "Leave the device at auto."
        raise UserError(f"The device {chosen} was asked for, but torch finds none here. {advice}")
    if chosen == "cuda":
        cuda_support.refuse_gpu_without_kernels(torch.device("cuda", 0))
    elif (requested, chosen) == ("auto", "cpu") and (reason := cuda_support.why_gpu_is_unused()):
        notices.warn(f"Running on the CPU. {reason}")
    return chosen


def first_device(device_type: str) -> torch.device:
    """The one that a single rank takes."""
    return torch.device("cuda", 0) if device_type == "cuda" else torch.device(device_type)


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "mps":
        return f"{torch.backends.mps.get_name()} GPU"  # Metal gives the chip's name, which its CPU has too
    return host.processor_name()


def total_memory(device: torch.device, local_ranks: int = 1) -> int:
    """The bytes of the device that one rank may use. A node's ranks divide its host memory."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    if device.type == "mps":  # torch grants more than this, and the Mac then swaps
        return torch.mps.recommended_max_memory()
    return psutil.virtual_memory().total // local_ranks


def free_memory(device: torch.device, local_ranks: int = 1) -> int:
    """The bytes that this process can still allocate on the device."""
    if device.type == "cuda":
        free, _ = torch.cuda.mem_get_info(device)
        cached_by_torch = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return free + cached_by_torch
    if device.type == "mps":
        empty_cache(device)
        return total_memory(device) - torch.mps.driver_allocated_memory()
    return host.free_memory() // local_ranks


def peak_memory(device: torch.device) -> int:
    """The most bytes that this process has held on the device."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if device.type == "mps":  # it keeps no peak, but this counts the freed buffers that torch has cached
        return torch.mps.driver_allocated_memory()
    return host.peak_memory()


def empty_cache(device: torch.device) -> None:
    """Give the freed buffers that torch has cached back to the GPU's driver."""
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and any(phrase in str(error) for phrase in _OUT_OF_MEMORY_PHRASES)


def fast_precision(device: torch.device) -> str:
    """The lowest precision in which this hardware is known to have native matmuls. Only timing tells on a Mac."""
    if device.type == "cuda":
        return cuda_support.native_precision(device)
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
