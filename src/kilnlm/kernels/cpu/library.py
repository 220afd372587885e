"""Compiles the C files beside it for this CPU on first use, and calls into them."""

import ctypes
import functools
import hashlib
import os
import platform
import shlex
import subprocess
import tempfile
from pathlib import Path

import platformdirs
import torch
from torch import Tensor, nn

from kilnlm.runtime import console
from kilnlm.runtime.errors import first_line
from kilnlm.runtime.files import atomic_file

_SOURCES = sorted(Path(__file__).parent.glob("*.[ch]"))
_FLAGS = ("-O3", "-march=native", "-fopenmp", "-fno-math-errno", "-fwrapv", "-shared", "-fPIC")
_BUILD_TIMEOUT_SECONDS = 120

KernelArgument = Tensor | int | float | ctypes.Structure | ctypes.Array[ctypes.c_char] | None


def describe_processor() -> str:
    """Its vendor and its instruction sets."""
    first_core = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    lines = [line for line in first_core.splitlines() if line.startswith(("vendor_id", "flags", "Features"))]
    return " ".join(lines) or platform.node()


def _build_and_load() -> ctypes.CDLL:
    compiler = [*shlex.split(os.environ.get("CC", "cc")), *_FLAGS]
    # Machines that share a home folder must not share code built for another CPU.
    inputs = [file.read_bytes() for file in _SOURCES], compiler, describe_processor()
    key = hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]
    # Code is kept in the user's own cache, never in a data cache that others may write to.
    cached = platformdirs.user_cache_path("kilnlm-kernels") / f"{key}.so"
    try:
        return ctypes.CDLL(str(cached))
    except OSError:  # not built yet, or damaged
        pass
    with tempfile.TemporaryDirectory() as scratch:
        built = Path(scratch) / cached.name
        c_files = [str(file) for file in _SOURCES if file.suffix == ".c"]
        subprocess.run(
            [*compiler, *c_files, "-o", str(built), "-lm"],
            check=True,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_BUILD_TIMEOUT_SECONDS,
        )
        try:
            cached.parent.mkdir(parents=True, exist_ok=True)
            with atomic_file(cached) as file:
                file.write(built.read_bytes())
        except OSError:  # a read-only home costs a build each time, no more
            return ctypes.CDLL(str(built))
    return ctypes.CDLL(str(cached))


@functools.cache
def load_library() -> ctypes.CDLL | None:
    """None where the kernels are turned off or cannot be built."""
    if os.environ.get("KILNLM_KERNELS") == "0" or platform.system() != "Linux":
        return None
    try:
        return _build_and_load()
    except (OSError, subprocess.SubprocessError) as error:
        compiler_output = getattr(error, "stderr", None) or ""
        compiler_errors = [line for line in compiler_output.splitlines() if "error" in line]
        reason = compiler_errors[0] if compiler_errors else first_line(error)
        console.warn(
            f"The CPU kernels could not be built ({reason}), so steps take the slower plain path. "
            "Install a C compiler with OpenMP, such as gcc, or set KILNLM_KERNELS=0 to silence this."
        )
        return None


def has_cpu_kernels() -> bool:
    return load_library() is not None


def is_supported(*tensors: Tensor | None) -> bool:
    """Whether the C kernels can take these tensors here."""
    if torch.compiler.is_compiling():  # the compiler cannot trace them, and fuses the torch code itself
        return False
    for tensor in tensors:
        if tensor is None:
            continue
        # A subclass, such as a sharded or a fake tensor, may have no memory of its own.
        is_plain = type(tensor) is Tensor or type(tensor) is nn.Parameter
        if not (is_plain and tensor.is_cpu and tensor.dtype is torch.float32):
            return False
    return (
        # The kernels have no rules for `torch.func` transforms or forward-mode derivatives.
        not torch._C._are_functorch_transforms_active()
        and torch.autograd.forward_ad._current_level < 0
        and not torch.is_autocast_enabled("cpu")
        and has_cpu_kernels()
    )


def data_pointer(tensor: Tensor | None) -> ctypes.c_void_p:
    if tensor is None:
        return ctypes.c_void_p()
    assert tensor.is_cpu and tensor.is_contiguous()
    return ctypes.c_void_p(tensor.data_ptr())


def _to_c(argument: KernelArgument) -> object:
    if isinstance(argument, int):
        return ctypes.c_int64(argument)
    if isinstance(argument, float):
        return ctypes.c_double(argument)
    if argument is None or isinstance(argument, Tensor):
        return data_pointer(argument)
    return ctypes.byref(argument)


def call_kernel(name: str, *arguments: KernelArgument) -> int:
    """Integers are passed as int64, floats as double, and tensors and structs by pointer."""
    return getattr(load_library(), name)(*map(_to_c, arguments))
