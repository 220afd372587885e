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
from typing import Any

import platformdirs
import torch

from kilnlm.runtime import console
from kilnlm.runtime.errors import first_line
from kilnlm.runtime.files import atomic_file

_FILES = sorted(Path(__file__).parent.glob("*.[ch]"))
_FLAGS = ("-O3", "-march=native", "-fopenmp", "-fno-math-errno", "-fwrapv", "-shared", "-fPIC")


def processor() -> str:
    """Its maker and its instructions."""
    lines = Path("/proc/cpuinfo").read_text().partition("\n\n")[0].splitlines()
    return (
        " ".join(line for line in lines if line.startswith(("vendor_id", "flags", "Features")))
        or platform.node()
    )


def _build_and_load() -> ctypes.CDLL:
    compiler = [*shlex.split(os.environ.get("CC", "cc")), *_FLAGS]
    # Machines that share a home folder must not share code built for another CPU.
    inputs = [file.read_bytes() for file in _FILES], compiler, processor()
    key = hashlib.sha256(repr(inputs).encode()).hexdigest()[:16]
    # Code is kept in the user's own cache, never in a data cache that others may write to.
    kept = platformdirs.user_cache_path("kilnlm-kernels") / f"{key}.so"
    try:
        return ctypes.CDLL(str(kept))
    except OSError:
        pass
    with tempfile.TemporaryDirectory() as scratch:
        built = Path(scratch) / kept.name
        command = [*compiler, *(str(file) for file in _FILES if file.suffix == ".c"), "-o", str(built), "-lm"]
        subprocess.run(command, check=True, capture_output=True, text=True, errors="replace", timeout=120)
        try:
            kept.parent.mkdir(parents=True, exist_ok=True)
            with atomic_file(kept) as file:
                file.write(built.read_bytes())
        except OSError:  # a read-only home costs a build each time, no more
            return ctypes.CDLL(str(built))
    return ctypes.CDLL(str(kept))


@functools.cache
def library() -> ctypes.CDLL | None:
    if os.environ.get("KILNLM_KERNELS") == "0" or platform.system() != "Linux":
        return None
    try:
        return _build_and_load()
    except (OSError, subprocess.SubprocessError) as error:
        said = (getattr(error, "stderr", None) or "").splitlines()
        reason = next((line for line in said if "error" in line), first_line(error))
        console.warn(
            f"The CPU kernels could not be built ({reason}), so steps take the slower plain path. "
            "Install a C compiler with OpenMP, such as gcc, or set KILNLM_KERNELS=0 to silence this."
        )
        return None


def _is_plain(tensor: torch.Tensor) -> bool:
    """A subclass, such as a sharded tensor, may have no memory of its own."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_cpu and tensor.dtype == torch.float32
    )


def serves(*tensors: torch.Tensor | None) -> bool:
    """Whether the kernels can take these tensors. Under compilation the plain path is fused anyway."""
    return (
        not torch.compiler.is_compiling()
        and all(tensor is None or _is_plain(tensor) for tensor in tensors)
        and not torch._C._are_functorch_transforms_active()
        and torch.autograd.forward_ad._current_level < 0
        and not torch.is_autocast_enabled("cpu")
        and library() is not None
    )


def address(tensor: torch.Tensor | None) -> ctypes.c_void_p:
    assert tensor is None or (tensor.is_cpu and tensor.is_contiguous())
    return ctypes.c_void_p(None if tensor is None else tensor.data_ptr())


def _argument(value: Any) -> Any:
    if value is None or isinstance(value, torch.Tensor):
        return address(value)
    if isinstance(value, int):
        return ctypes.c_int64(value)
    return ctypes.c_double(value) if isinstance(value, float) else ctypes.byref(value)


def call(kernel: str, *arguments: Any) -> int:
    return getattr(library(), kernel)(*map(_argument, arguments))
