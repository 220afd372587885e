import os
import platform
import shlex
import shutil
from collections import Counter

import pytest

from kilnlm.kernels.cpu import library, matmul
from kilnlm.runtime.system.host import describe_processor


@pytest.fixture(scope="session")
def c_kernels():
    """Skips only where the kernels are not meant to exist. Where they are, a failed build fails the test."""
    compilers = ["cc", *shlex.split(os.environ.get("CC", ""))[:1]]
    if platform.system() == "Windows" or not any(map(shutil.which, compilers)):
        pytest.skip("the CPU kernels need Linux or macOS, and a C compiler")
    assert library.has_cpu_kernels(), "there is a C compiler, but the kernels were not built"


@pytest.fixture(scope="session")
def gemm_kernel(c_kernels):
    if not {"avx2", "fma"} <= set(describe_processor().split()):
        pytest.skip("the GEMM kernel needs AVX2 and FMA")
    assert matmul.has_gemm_kernel()


@pytest.fixture
def gemm_at_any_size(monkeypatch):
    """Even tiny matmuls take the GEMM kernel, on any processor for which it is built."""
    monkeypatch.setattr(matmul, "_MIN_MULTIPLICATIONS", 1)
    monkeypatch.setattr(matmul, "_gemm_beats_torch", matmul.has_gemm_kernel)


@pytest.fixture
def kernel_calls(c_kernels, monkeypatch):
    """Counts the calls of each C function."""
    calls = Counter()
    compiled = library.load_library()

    class Counting:
        def __getattr__(self, name):
            calls[name] += 1
            return getattr(compiled, name)

    monkeypatch.setattr(library, "load_library", Counting)
    return calls
