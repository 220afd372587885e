"""Matrix multiplication: by the kernel in `gemm.c` where that is faster than torch's, and by torch elsewhere."""

import ctypes
import functools
import struct
import time
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from kilnlm.kernels.cpu.library import cached_file, call_kernel, is_supported, load_library
from kilnlm.runtime.files import write_text

_GEMM_STRUCT = struct.Struct("Pqqq" * 4 + "qqqqdd")  # `Gemm` in gemm.c
_MIN_ROWS = 32  # with fewer, packing the other operand costs more than using it
_MIN_MULTIPLICATIONS = 2**25  # with fewer, the call costs more than the kernel saves

# The trial takes the three matmuls of a linear layer's forward and backward pass.
_TRIAL_TOKENS, _TRIAL_INPUTS, _TRIAL_OUTPUTS = 1024, 512, 1408
_TRIAL_ROUNDS = 3

_is_custom_gemm_on: bool | None = None  # as a run's config says; else by the trial


def has_gemm_kernel() -> bool:
    """It is compiled only for processors with AVX2 and FMA."""
    return hasattr(load_library(), "batched_gemm")


def select_gemm(is_custom: bool) -> None:
    """For this process, from now on."""
    global _is_custom_gemm_on
    _is_custom_gemm_on = is_custom and has_gemm_kernel()


@functools.cache
def custom_gemm_is_faster() -> bool:
    """By a timed trial. Its result is kept, so that runs on one machine round alike even where the two are level."""
    if not has_gemm_kernel():
        return False
    kept = cached_file(".matmul", torch.__version__)
    with suppress(OSError, ValueError):
        return float(kept.read_text("utf-8")) > 1
    usual_threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        speedup = _time_against_torch()
    finally:
        torch.set_num_threads(usual_threads)
    with suppress(OSError):
        write_text(kept, str(speedup))
    return speedup > 1


def _time_against_torch() -> float:
    """By one thread's CPU time, which other programs cannot skew as they do that of threads waiting for each other.

    The two take turns, and each one's best round counts: noise only ever slows a round.
    """
    x, grad = torch.ones(_TRIAL_TOKENS, _TRIAL_INPUTS), torch.ones(_TRIAL_TOKENS, _TRIAL_OUTPUTS)
    weight = torch.ones(_TRIAL_OUTPUTS, _TRIAL_INPUTS)
    matmuls = [(a, b, a @ b) for a, b in ((x, weight.T), (grad, weight), (grad.T, x))]

    def seconds(multiply: Callable[..., Tensor]) -> float:
        started = time.thread_time()
        for a, b, out in matmuls:
            multiply(a, b, out=out)
        return time.thread_time() - started

    ours = functools.partial(custom_gemm, addend=None, alpha=1, beta=1)
    torchs_times, our_times = zip(
        *[(seconds(torch.mm), seconds(ours)) for _ in range(_TRIAL_ROUNDS)], strict=True
    )
    return min(torchs_times) / min(our_times)


def _gemm_beats_torch() -> bool:
    return custom_gemm_is_faster() if _is_custom_gemm_on is None else _is_custom_gemm_on


def use_custom_gemm(rows: int, multiplications: int, *tensors: Tensor | None) -> bool:
    """Whether the kernel supports these tensors, and is the faster for a result with so many rows."""
    return (
        multiplications >= _MIN_MULTIPLICATIONS
        and rows >= _MIN_ROWS
        and is_supported(*tensors)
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
