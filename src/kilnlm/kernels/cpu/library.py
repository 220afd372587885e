"""Compiles the C files beside it for this CPU on first use, and calls into them."""

import ctypes
import functools
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import platformdirs
import torch
from torch import Tensor, nn

from kilnlm.kernels.bypass import is_traced
from kilnlm.runtime import console
from kilnlm.runtime.errors import first_line
from kilnlm.runtime.files import atomic_file
from kilnlm.runtime.ownership import KERNEL_CACHE
from kilnlm.runtime.system import c_compiler, host

_SOURCES = sorted(Path(__file__).parent.glob("*.[ch]"))
_BUILD_TIMEOUT_SECONDS = 120

KernelArgument = Tensor | int | float | ctypes.Structure | ctypes.Array[ctypes.c_char] | None


class MissingKernels(NamedTuple):
    reason: str
    """With what to do about it, if anything."""
    is_failure: bool = False


def kernel_cache_folder() -> Path:
    """For these kernels, and for `torch.compile`'s."""
    return platformdirs.user_cache_path(KERNEL_CACHE)


def cached_file(suffix: str, *depends_on: object) -> Path:
    """For what follows from these kernels and this processor, as machines may share a home folder."""
    inputs = [file.read_bytes() for file in _SOURCES], depends_on, host.describe_processor()
    # Code is kept in the user's own cache, never in a data cache that others may write to.
    return kernel_cache_folder() / f"{hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]}{suffix}"


def _build_and_load() -> ctypes.CDLL | MissingKernels:
    compiler = c_compiler.compile_command(Path(torch.__file__).parent / "lib")
    cached = cached_file(".so", compiler)
    try:
        return ctypes.CDLL(str(cached))
    except OSError:  # not built yet, or damaged
        pass
    if c_compiler.lacks_developer_tools(compiler[0]):
        return MissingKernels("The CPU kernels need Apple's command line tools: xcode-select --install")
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
def _load() -> ctypes.CDLL | MissingKernels:
    if os.environ.get("KILNLM_KERNELS") == "0":
        return MissingKernels("KILNLM_KERNELS=0 turns the CPU kernels off")
    if host.is_windows():
        return MissingKernels("The CPU kernels are not built on Windows")
    try:
        return _build_and_load()
    except (OSError, subprocess.SubprocessError) as error:
        compiler_output = getattr(error, "stderr", None) or ""
        compiler_errors = [line for line in compiler_output.splitlines() if "error" in line]
        reason = compiler_errors[0] if compiler_errors else first_line(error)
        message = (
            f"The CPU kernels could not be built ({reason}), so steps take the slower plain path. "
            f"{c_compiler.install_advice()}, or set KILNLM_KERNELS=0 to silence this."
        )
        console.warn(message)
        return MissingKernels(message, is_failure=True)


def load_library() -> ctypes.CDLL | None:
    library = _load()
    return None if isinstance(library, MissingKernels) else library


def missing_cpu_kernels() -> MissingKernels | None:
    library = _load()
    return library if isinstance(library, MissingKernels) else None


def has_cpu_kernels() -> bool:
    return load_library() is not None


def is_supported(*tensors: Tensor | None) -> bool:
    """Whether the C kernels can take these tensors here."""
    if is_traced():
        return False
    for tensor in tensors:
        if tensor is None:
            continue
        # A subclass, such as a sharded or a fake tensor, may have no memory of its own.
        is_plain = type(tensor) is Tensor or type(tensor) is nn.Parameter
        if not (is_plain and tensor.is_cpu and tensor.dtype is torch.float32):
            return False
    return not torch.is_autocast_enabled("cpu") and has_cpu_kernels()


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
