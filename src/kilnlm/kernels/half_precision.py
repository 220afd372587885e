"""RMSNorm, RoPE and projections under mixed precision, with few copies of their activations and none in float32.

Outside matmuls, a GPU's time goes on moving activations to and from memory. Its kernels compute in float32 in
registers whatever they load, so a float32 tensor between two of them doubles the traffic for one rounding less.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import Function, once_differentiable


def to_compute_dtype(x: Tensor) -> Tensor:
    device = x.device.type
    return x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x


def half_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """CUDA has one fused kernel for this, if the weight has the input's dtype and autocast does not raise both."""
    with torch.autocast(x.device.type, enabled=False):
        return F.rms_norm(x, weight.shape, weight.to(x.dtype), eps)


def project(x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
    """Several linear layers on one input, each with a contiguous result."""
    return _ProjectionsFunction.apply(x, *(weight.to(x.dtype) for weight in weights))


class _ProjectionsFunction(Function):
    """The matmuls themselves sum the input's gradient, where autograd would add it up in passes of its own."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(x, *weights)
        return tuple(F.linear(x, weight) for weight in weights)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        x, *weights = ctx.saved_tensors
        grads = [grad.flatten(0, -2) for grad in grad_outputs]
        grad_x = grads[0] @ weights[0]
        for grad, weight in zip(grads[1:], weights[1:], strict=True):
            torch.addmm(grad_x, grad, weight, out=grad_x)
        grad_weights = [
            grad.T @ x.flatten(0, -2) if is_needed else None
            for grad, is_needed in zip(grads, ctx.needs_input_grad[1:], strict=True)
        ]
        return grad_x.view(x.shape), *grad_weights


class RopeFunction(Function):
    """`apply_rope` in three passes over one result. Autograd's version takes seven, and more going back."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, direction: int) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.direction = direction
        halves = x.unflatten(-1, (2, -1))
        rotated = halves * cos[..., None, :]
        rotated[..., 0, :].addcmul_(halves[..., 1, :], sin, value=-direction)
        rotated[..., 1, :].addcmul_(halves[..., 0, :], sin, value=direction)
        return rotated.flatten(-2)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        """A rotation's transpose is the rotation back."""
        return RopeFunction.apply(grad, *ctx.saved_tensors, -ctx.direction), None, None, None
