"""What `torch.compile` needs on CUDA, beside torch."""

import importlib.util
import os
import shutil
import sysconfig
from pathlib import Path

import torch

from kilnlm.runtime.system import host

_MIN_CAPABILITY = (7, 0)  # Triton's


def missing_compile_tool(device: torch.device) -> str | None:
    """What keeps Triton from compiling for this GPU, and how to fix it. None where nothing does."""
    major, minor = torch.cuda.get_device_capability(device)
    if (major, minor) < _MIN_CAPABILITY:
        return f"Triton needs a GPU of compute capability 7.0 or more, and this one has {major}.{minor}"
    has_triton = importlib.util.find_spec("triton") is not None
    if host.is_windows():  # that build brings a C compiler, and Python comes with its headers
        return None if has_triton else "Triton is missing: install the triton-windows that suits this torch"
    if not has_triton:
        return "Triton is missing: install torch again, with its dependencies"

    # Triton builds a small Python extension on first use. It looks for a compiler and headers as follows.
    if "CC" in os.environ:
        if not shutil.which(os.environ["CC"]):
            return f"Triton needs a C compiler, and CC={os.environ['CC']} names none: fix or unset CC"
    elif not (shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler: install gcc (apt install gcc), or set CC"
    if not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").exists():
        version = sysconfig.get_python_version()
        return f"Triton needs Python.h: install Python's headers (apt install python{version}-dev)"
    return None
