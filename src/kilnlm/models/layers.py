"""Layers that architectures share. Each takes the CPU kernel where one serves, and plain torch elsewhere."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kilnlm.kernels.cpu import functions
from kilnlm.kernels.cpu.library import serves
from kilnlm.kernels.cpu.products import suits


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if suits(x.numel() // x.shape[-1], x.numel() * len(weight), x, weight, bias):
        return functions.Linear.apply(x, weight, bias)
    return F.linear(x, weight, bias)


class Linear(nn.Linear):
    def reset_parameters(self) -> None:
        """Left to the model's `initialise`."""

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight, self.bias)


class Embedding(nn.Embedding):
    def reset_parameters(self) -> None:
        """Left to the model's `initialise`."""


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(width))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        if serves(x, self.weight):
            return functions.Norm.apply(x.flatten(0, -2).contiguous(), self.weight, self.eps).view(x.shape)
        return F.rms_norm(x.float(), self.weight.shape, self.weight.float(), self.eps).to(x.dtype)


def normed_linear(x: Tensor, norm: RMSNorm, weights: Sequence[Tensor]) -> Tensor:
    """Normalise `x` [tokens, width], then apply several projections as one product."""
    if len(x) < 32:  # when decoding, joining the weights would cost more than using them
        normed = norm(x)
        return torch.cat([F.linear(normed, weight) for weight in weights], 1)
    if serves(x, norm.weight):
        return functions.NormedLinear.apply(x.contiguous(), norm.weight, norm.eps, *weights)
    return F.linear(norm(x), torch.cat(list(weights)))


def add_gated_linear(residual: Tensor, both: Tensor, weight: Tensor) -> Tensor:
    """`residual` plus the projection of SwiGLU, where a row of `both` is the gate and then the value."""
    if serves(residual, both, weight):
        return functions.GatedLinear.apply(residual, both, weight)
    gate, value = both.chunk(2, -1)
    return residual + F.linear(F.silu(gate) * value, weight)
