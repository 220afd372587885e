"""Builds `shim.cpp`, once for each release of torch, and loads it."""

import ctypes
import hashlib
import subprocess
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import torch
from filelock import FileLock
from platformdirs import user_cache_path

SOURCE = Path(__file__).with_name("shim.cpp")


def build():
    home = Path(torch.__file__).parent
    key = hashlib.sha256(SOURCE.read_bytes() + torch.__version__.encode()).hexdigest()[:16]
    path = user_cache_path("kilnlm-tests", ensure_exists=True) / f"shim-{key}.so"
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            draft = path.with_suffix(".draft")
            flags = ["-std=c++20", "-shared", "-fPIC", f"-I{home}/include", f"-L{home}/lib"]
            subprocess.run(["c++", SOURCE, *flags, "-lc10", "-ltorch_cpu", "-o", draft], check=True)
            draft.replace(path)
    return path


@cache
def library():
    shim = ctypes.PyDLL(build())
    shim.install.argtypes = [ctypes.c_bool]
    shim.limit_pinned_bytes.argtypes = [ctypes.c_size_t]
    shim.relabel.argtypes = shim.relabel_storage.argtypes = [ctypes.c_void_p, ctypes.c_bool]
    shim.mark_as_number.argtypes = [ctypes.c_void_p]
    shim.pinned_bytes.restype = ctypes.c_size_t
    return shim


def pinned_bytes():
    return library().pinned_bytes()


@contextmanager
def refusing_to_pin():
    library().limit_pinned_bytes(0)
    try:
        yield
    finally:
        library().limit_pinned_bytes(2**63)


def relabel(tensors, on_device):
    for tensor in tensors:
        library().relabel(tensor._cdata, on_device)


def as_tensor(number):
    """A Python number as torch passes it for a tensor: it does not take part in type promotion."""
    dtype = {float: torch.float64, complex: torch.complex128}.get(type(number))
    tensor = torch.tensor(number, dtype=dtype, device="cpu")
    library().mark_as_number(tensor._cdata)
    return tensor
