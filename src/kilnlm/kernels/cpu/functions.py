"""The kernels as autograd functions. What is cheap to compute again is not kept for the backward pass."""

import ctypes
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function, once_differentiable

from kilnlm.kernels.cpu.library import address, call
from kilnlm.kernels.cpu.products import product

_ROWS_PER_GAIN_SUM = 64


def _norm(x: Tensor, gain: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    y, scales = torch.empty_like(x), x.new_empty(len(x))
    call("norm_forward", x, gain, y, scales, *x.shape, eps)
    return y, scales


def _norm_backward(gradient: Tensor, x: Tensor, gain: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of x, written over `gradient`, and of the gain."""
    parts = x.new_empty(-(-len(x) // _ROWS_PER_GAIN_SUM), len(gain))
    call("norm_backward", gradient, x, gain, scales, parts, *x.shape, _ROWS_PER_GAIN_SUM)
    return gradient, parts.sum(0)


class Norm(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        y, scales = _norm(x, gain, eps)
        ctx.save_for_backward(x, gain, scales)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return *_norm_backward(dy.clone(memory_format=torch.contiguous_format), *ctx.saved_tensors), None


class Linear(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        rows, y = x.flatten(0, -2), x.new_empty(*x.shape[:-1], len(weight))
        product(rows, weight.T, None if bias is None else bias.expand(len(rows), -1), out=y.flatten(0, -2))
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), wanted, dy = ctx.saved_tensors, ctx.needs_input_grad, dy.flatten(0, -2)
        multiply: Any = torch.mm if torch.is_grad_enabled() else product  # for a second derivative
        return (
            multiply(dy, weight).view(x.shape) if wanted[0] else None,
            multiply(dy.T, x.flatten(0, -2)) if wanted[1] else None,
            dy.sum(0) if wanted[2] else None,
        )


class NormedLinear(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float, *weights: Tensor) -> Tensor:
        ctx.save_for_backward(x, gain, *weights)
        ctx.eps = eps
        return product(_norm(x, gain, eps)[0], torch.cat(weights).T)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, gain, *weights = ctx.saved_tensors
        normed, scales = _norm(x, gain, ctx.eps)
        dweights = product(dy.T, normed).split([len(weight) for weight in weights])
        return *_norm_backward(product(dy, torch.cat(weights)), x, gain, scales), None, *dweights


class GatedLinear(Function):
    @staticmethod
    def forward(ctx: Any, residual: Tensor, both: Tensor, weight: Tensor) -> Tensor:
        gated = both.new_empty(len(both), weight.shape[1])
        call("swiglu_forward", both, gated, *gated.shape)
        ctx.save_for_backward(both, weight)
        return product(gated, weight.T, residual)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, ...]:
        both, weight = ctx.saved_tensors
        gated, dboth = product(dy, weight), torch.empty_like(both)
        call("swiglu_backward", gated, both, dboth, *gated.shape)
        return dy, dboth, product(dy.T, gated)


class _AttentionArguments(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("qkv", "cos", "sin", "first", "out", "log_sums", "scratch")),
        *((name, ctypes.c_int64) for name in ("batch", "length", "heads", "kv_heads", "dim", "rope_stride")),
    )


def _attention(kernel: str, tensors: tuple[Any, ...], *gradients: Tensor) -> None:
    qkv, cos, _, _, out, _ = tensors
    batch, length, heads, dim = out.shape
    threads = torch.get_num_threads()
    scratch = qkv.new_empty(threads, call("attention_scratch", length, dim))
    sizes = (batch, length, heads, (qkv.shape[2] - heads) // 2, dim, cos.stride(0) if len(cos) > 1 else 0)
    call(kernel, _AttentionArguments(*map(address, (*tensors, scratch)), *sizes), *gradients, threads)


class RotaryAttention(Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, cos: Tensor, sin: Tensor, first: Tensor | None, heads: int) -> Tensor:
        batch, length, _, dim = qkv.shape
        out = qkv.new_empty(batch, length, heads, dim)
        tensors = (qkv, cos, sin, first, out, qkv.new_empty(batch, heads, length))
        _attention("attention_forward", tensors)
        ctx.save_for_backward(*tensors)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        dqkv = torch.empty_like(tensors[0])
        _attention("attention_backward", tensors, dout.contiguous(), dqkv)
        return dqkv, None, None, None, None
