"""The C kernels as autograd functions. What is cheap to recompute is not saved for the backward pass.

Activations may have any leading dimensions. No function returns a view, which autograd would forbid a hook to
change in place, and of which FSDP warns.
"""

import ctypes
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import Function, once_differentiable

from kilnlm.kernels.cpu.library import call_kernel, data_pointer
from kilnlm.kernels.cpu.matmul import matmul
from kilnlm.runtime.arithmetic import ceil_div

# The gradient of a norm's weight is summed over groups of a fixed size, so it does not depend on the threads.
_TOKENS_PER_PARTIAL_SUM = 64


def _as_matrix(x: Tensor) -> Tensor:
    """[tokens, features]."""
    return x.flatten(0, -2)


def _project(x: Tensor, matrix: Tensor, plus: Tensor | None = None) -> Tensor:
    """`x @ matrix + plus`, where `plus` is [tokens, features]."""
    y = x.new_empty(*x.shape[:-1], matrix.shape[1])
    matmul(_as_matrix(x), matrix, plus, out=_as_matrix(y))
    return y


def _weight_gradient(grad_y: Tensor, x: Tensor) -> Tensor:
    """Of `weight` in y = x @ weight.T."""
    return matmul(_as_matrix(grad_y).T, _as_matrix(x))


def _rms_norm_forward(x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The result, and each token's 1 / RMS."""
    size = x.shape[-1]
    tokens = x.numel() // size
    y = torch.empty_like(x)
    inverse_rms = x.new_empty(tokens)
    call_kernel("rms_norm_forward", x, weight, y, inverse_rms, tokens, size, eps)
    return y, inverse_rms


def _rms_norm_backward(grad: Tensor, x: Tensor, weight: Tensor, inverse_rms: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of x, which overwrites `grad`, and of the weight."""
    tokens, size = len(inverse_rms), len(weight)
    partial_sums = x.new_empty(ceil_div(tokens, _TOKENS_PER_PARTIAL_SUM), size)
    call_kernel(
        "rms_norm_backward", grad, x, weight, inverse_rms, partial_sums, tokens, size, _TOKENS_PER_PARTIAL_SUM
    )
    return grad, partial_sums.sum(0)


class RMSNormFunction(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        y, inverse_rms = _rms_norm_forward(x, weight, eps)
        ctx.save_for_backward(x, weight, inverse_rms)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        grad = grad_y.clone(memory_format=torch.contiguous_format)
        grad_x, grad_weight = _rms_norm_backward(grad, *ctx.saved_tensors)
        return grad_x, grad_weight, None


class LinearFunction(Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        if bias is not None:
            bias = bias.expand(x.numel() // x.shape[-1], -1)
        return _project(x, weight.T, bias)

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        x_needs_grad, weight_needs_grad, bias_needs_grad = ctx.needs_input_grad
        grad_y = _as_matrix(grad_y)
        multiply: Any = torch.mm if torch.is_grad_enabled() else matmul  # a second derivative needs torch's
        return (
            multiply(grad_y, weight).view(x.shape) if x_needs_grad else None,
            multiply(grad_y.T, _as_matrix(x)) if weight_needs_grad else None,
            grad_y.sum(0) if bias_needs_grad else None,
        )


class NormLinearFunction(Function):
    """RMSNorm, then several projections as one matmul. The normalised input is recomputed, not saved."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, norm_weight: Tensor, eps: float, *weights: Tensor) -> Tensor:
        ctx.save_for_backward(x, norm_weight, *weights)
        ctx.eps = eps
        normed, _ = _rms_norm_forward(x, norm_weight, eps)
        return _project(normed, torch.cat(weights).T)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor | None, ...]:
        x, norm_weight, *weights = ctx.saved_tensors
        normed, inverse_rms = _rms_norm_forward(x, norm_weight, ctx.eps)
        grad_weights = _weight_gradient(grad_y, normed).split([len(weight) for weight in weights])
        grad_normed = _project(grad_y, torch.cat(weights))
        grad_x, grad_norm_weight = _rms_norm_backward(grad_normed, x, norm_weight, inverse_rms)
        return grad_x, grad_norm_weight, None, *grad_weights


class SwiGLUDownFunction(Function):
    """residual + down_proj(silu(gate) * up). The activation is recomputed, not saved."""

    @staticmethod
    def forward(ctx: Any, residual: Tensor, gate_up: Tensor, weight: Tensor) -> Tensor:
        activated = gate_up.new_empty(*gate_up.shape[:-1], weight.shape[1])
        call_kernel("swiglu_forward", gate_up, activated, *_as_matrix(activated).shape)
        ctx.save_for_backward(gate_up, weight)
        return _project(activated, weight.T, _as_matrix(residual))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_y: Tensor) -> tuple[Tensor, ...]:
        gate_up, weight = ctx.saved_tensors
        # This buffer enters the kernel as the activation's gradient, and leaves it as the activation.
        buffer = matmul(_as_matrix(grad_y), weight)
        grad_gate_up = torch.empty_like(gate_up)
        call_kernel("swiglu_backward", buffer, gate_up, grad_gate_up, *buffer.shape)
        return grad_y, grad_gate_up, _weight_gradient(grad_y, buffer)


class _AttentionTensors(NamedTuple):
    qkv: Tensor
    cos: Tensor
    sin: Tensor
    first_keys: Tensor | None
    out: Tensor
    logsumexp: Tensor


class _AttentionStruct(ctypes.Structure):
    """`Attention` in tiled_attention.c."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in (*_AttentionTensors._fields, "scratch")),
        *(
            (name, ctypes.c_int64)
            for name in ("batch", "seq_len", "heads", "kv_heads", "head_dim", "rope_stride")
        ),
    )


def _call_attention(kernel: str, tensors: _AttentionTensors, *gradients: Tensor) -> None:
    batch, seq_len, heads, head_dim = tensors.out.shape
    kv_heads = (tensors.qkv.shape[2] - heads) // 2
    rope_stride = tensors.cos.stride(0) if len(tensors.cos) > 1 else 0
    threads = torch.get_num_threads()
    scratch = tensors.qkv.new_empty(threads, call_kernel("attention_scratch_size", seq_len, head_dim))
    pointers = [data_pointer(tensor) for tensor in (*tensors, scratch)]
    arguments = _AttentionStruct(*pointers, batch, seq_len, heads, kv_heads, head_dim, rope_stride)
    call_kernel(kernel, arguments, *gradients, threads)


class RopeAttentionFunction(Function):
    """RoPE and causal attention, from [batch, seq_len, heads + 2 kv_heads, head_dim] to the query heads' results."""

    @staticmethod
    def forward(
        ctx: Any, qkv: Tensor, cos: Tensor, sin: Tensor, first_keys: Tensor | None, heads: int
    ) -> Tensor:
        batch, seq_len, _, head_dim = qkv.shape
        out = qkv.new_empty(batch, seq_len, heads, head_dim)
        logsumexp = qkv.new_empty(batch, heads, seq_len)
        tensors = _AttentionTensors(qkv, cos, sin, first_keys, out, logsumexp)
        _call_attention("attention_forward", tensors)
        ctx.save_for_backward(*tensors)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_out: Tensor) -> tuple[Tensor | None, ...]:
        tensors = _AttentionTensors(*ctx.saved_tensors)
        grad_qkv = torch.empty_like(tensors.qkv)
        _call_attention("attention_backward", tensors, grad_out.contiguous(), grad_qkv)
        return grad_qkv, None, None, None, None
