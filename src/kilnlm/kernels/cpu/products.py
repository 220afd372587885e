"""Matrix products: by our kernel where it is faster than torch's, and by torch elsewhere."""

import ctypes
import functools
import struct

import torch
from torch import Tensor

from kilnlm.kernels.cpu import library

_PRODUCT = struct.Struct("Pqqq" * 4 + "qqqqdd")
_FEWEST_ROWS = 32  # with fewer, copying the other factor costs more than using it
_LEAST_WORK = 2**25  # multiplications; with fewer, the call costs more than the kernel saves
_ROWS_A_THREAD = 12  # the kernel shares out rows alone, this many at least


def is_built() -> bool:
    return hasattr(library.library(), "products")


@functools.cache
def _beats_torch() -> bool:
    """torch multiplies with Intel's MKL, which keeps its best code for Intel's processors."""
    return is_built() and "AuthenticAMD" in library.processor() and torch.backends.mkl.is_available()


def suits(rows: int, work: int, *tensors: Tensor | None) -> bool:
    """Whether the kernel can take these tensors, and is the faster for so many rows and multiplications."""
    return (
        work >= _LEAST_WORK
        and library.serves(*tensors)
        and rows >= max(_FEWEST_ROWS, _ROWS_A_THREAD * torch.get_num_threads())
        and _beats_torch()
    )


def _described(matrices: Tensor | None) -> tuple[int, ...]:
    return (0, 0, 0, 0) if matrices is None else (matrices.data_ptr(), *(0, *matrices.stride())[-3:])


def by_kernel(
    a: Tensor, b: Tensor, plus: Tensor | None, out: Tensor | None, alpha: float, beta: float
) -> Tensor:
    shape = (*a.shape[:-1], b.shape[-1])
    a, b = (x if 1 in x.stride()[-2:] else x.contiguous() for x in (a, b))
    plus = plus if plus is None or plus.stride(-1) == 1 else plus.contiguous()
    out = a.new_empty(shape) if out is None else out
    assert b.shape[:-1] == (*a.shape[:-2], a.shape[-1]) and out.stride(-1) == 1
    assert out.shape == shape and (plus is None or plus.shape == shape)
    count, rows, columns = (1, *shape)[-3:]
    matrices = (number for x in (a, b, out, plus) for number in _described(x))
    described = _PRODUCT.pack(*matrices, count, rows, columns, a.shape[-1], alpha, beta)
    library.call("products", ctypes.create_string_buffer(described), torch.get_num_threads())
    return out


def product(
    a: Tensor,
    b: Tensor,
    plus: Tensor | None = None,
    *,
    out: Tensor | None = None,
    alpha: float = 1,
    beta: float = 1,
) -> Tensor:
    """`a @ b`, or `alpha * a @ b + beta * plus`, of matrices or of stacks of them. `out` may be `plus`.

    Autograd does not follow it.
    """
    if suits(a.shape[-2], a.numel() * b.shape[-1], a, b, plus, out):
        return by_kernel(a, b, plus, out, alpha, beta)
    if plus is None:
        assert alpha == 1
        return torch.matmul(a, b, out=out)
    return (torch.addmm if a.ndim == 2 else torch.baddbmm)(plus, a, b, alpha=alpha, beta=beta, out=out)
