"""Matrix multiplication: by the kernel in `gemm.c` where that is faster than torch's, and by torch elsewhere."""

import ctypes
import functools
import struct

import torch
from torch import Tensor

from kilnlm.kernels.cpu.library import call_kernel, is_supported, load_library
from kilnlm.runtime.system.host import describe_processor

_GEMM_STRUCT = struct.Struct("Pqqq" * 4 + "qqqqdd")  # `Gemm` in gemm.c
_MIN_ROWS = 32  # with fewer, packing the other operand costs more than using it
_MIN_MULTIPLICATIONS = 2**25  # with fewer, the call costs more than the kernel saves
_MIN_ROWS_PER_THREAD = 12  # the kernel divides only rows among its threads, 2 * MR at least


def has_gemm_kernel() -> bool:
    """It is compiled only for processors with AVX2 and FMA."""
    return hasattr(load_library(), "batched_gemm")


@functools.cache
def _gemm_beats_torch() -> bool:
    """torch multiplies with Intel's MKL, which keeps its best code for Intel's processors."""
    return has_gemm_kernel() and "AuthenticAMD" in describe_processor() and torch.backends.mkl.is_available()


def use_custom_gemm(rows: int, multiplications: int, *tensors: Tensor | None) -> bool:
    """Whether the kernel supports these tensors, and is the faster for a result with so many rows."""
    return (
        multiplications >= _MIN_MULTIPLICATIONS
        and is_supported(*tensors)
        and rows >= max(_MIN_ROWS, _MIN_ROWS_PER_THREAD * torch.get_num_threads())
        and _gemm_beats_torch()
    )


def _operand_fields(matrices: Tensor | None) -> tuple[int, ...]:
    """`Operand` in gemm.c: the address, and the strides of the batch, the rows and the columns."""
    if matrices is None:
        return (0, 0, 0, 0)
    if matrices.ndim == 2:
        return (matrices.data_ptr(), 0, *matrices.stride())
    return (matrices.data_ptr(), *matrices.stride())


def _row_or_column_major(matrices: Tensor) -> Tensor:
    return matrices if 1 in matrices.stride()[-2:] else matrices.contiguous()


def custom_gemm(
    a: Tensor, b: Tensor, addend: Tensor | None, out: Tensor | None, alpha: float, beta: float
) -> Tensor:
    """`matmul`, always by the kernel."""
    shape = (*a.shape[:-1], b.shape[-1])
    a = _row_or_column_major(a)
    b = _row_or_column_major(b)
    if addend is not None and addend.stride(-1) != 1:
        addend = addend.contiguous()
    if out is None:
        out = a.new_empty(shape)
    assert b.shape[:-1] == (*a.shape[:-2], a.shape[-1])
    assert out.shape == shape and out.stride(-1) == 1
    assert addend is None or addend.shape == shape

    batch = 1 if a.ndim == 2 else len(a)
    m, k = a.shape[-2:]
    n = b.shape[-1]
    operands = [field for matrices in (a, b, out, addend) for field in _operand_fields(matrices)]
    gemm = _GEMM_STRUCT.pack(*operands, batch, m, n, k, alpha, beta)
    call_kernel("batched_gemm", ctypes.create_string_buffer(gemm), torch.get_num_threads())
    return out


def matmul(
    a: Tensor,
    b: Tensor,
    addend: Tensor | None = None,
    *,
    out: Tensor | None = None,
    alpha: float = 1,
    beta: float = 1,
) -> Tensor:
    """`a @ b`, or `alpha * a @ b + beta * addend`, of matrices or of batches of them. `out` may be `addend`.

    Autograd does not record it.
    """
    if use_custom_gemm(a.shape[-2], a.numel() * b.shape[-1], a, b, addend, out):
        return custom_gemm(a, b, addend, out, alpha, beta)
    if addend is None:
        assert alpha == 1
        return torch.matmul(a, b, out=out)
    addmm = torch.addmm if a.ndim == 2 else torch.baddbmm
    return addmm(addend, a, b, alpha=alpha, beta=beta, out=out)
