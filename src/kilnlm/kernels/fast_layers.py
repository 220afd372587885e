"""Single layers that run a CPU kernel where it supports their inputs, and their plain code elsewhere."""

import torch.nn.functional as F
from torch import Tensor, nn

from kilnlm.kernels.cpu.autograd_functions import LinearFunction, RMSNormFunction
from kilnlm.kernels.cpu.library import is_supported
from kilnlm.kernels.cpu.matmul import use_custom_gemm
from kilnlm.models.bit.bit_model import BitAttention
from kilnlm.models.layers import RMSNorm


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, on the GEMM kernel where that is the faster."""
    tokens = x.numel() // x.shape[-1]
    if use_custom_gemm(tokens, tokens * weight.numel(), x, weight, bias):
        return LinearFunction.apply(x, weight, bias)
    return F.linear(x, weight, bias)


class FastLinear(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


class FastRMSNorm(RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        weight = self.weight
        if is_supported(x, weight):
            return RMSNormFunction.apply(x.contiguous(), weight, self.eps)
        return super().forward(x)


class FastBitAttention(BitAttention):
    def in_proj(self, x: Tensor) -> Tensor:
        return linear(x, self.in_proj_weight, self.in_proj_bias)
