"""RMSNorm and RoPE under mixed precision, with no float32 copy of their activations.

Outside matmuls, a GPU's time goes on moving activations to and from memory. Its kernels compute in float32 in
registers whatever they load, so a float32 tensor between two of them doubles the traffic for one rounding less.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import Function


def to_compute_dtype(x: Tensor) -> Tensor:
    device = x.device.type
    return x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x


def half_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """CUDA has one fused kernel for this, if the weight has the input's dtype and autocast does not raise both."""
    with torch.autocast(x.device.type, enabled=False):
        return F.rms_norm(x, weight.shape, weight.to(x.dtype), eps)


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
