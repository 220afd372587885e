"""Single layers that take a CPU kernel or a half-precision path where one applies, and else their plain code."""

import torch.nn.functional as F
from torch import Tensor, nn

from kilnlm.kernels.bypass import is_traced
from kilnlm.kernels.cpu.autograd_functions import LinearFunction, RMSNormFunction
from kilnlm.kernels.cpu.library import is_supported
from kilnlm.kernels.cpu.matmul import use_custom_gemm
from kilnlm.kernels.half_precision import RopeFunction, half_rms_norm, to_compute_dtype
from kilnlm.models.bit.bit_model import BitAttention
from kilnlm.models.cross_entropy import is_half
from kilnlm.models.layers import Attention, RMSNorm
from kilnlm.models.rope import RopeAngles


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
        if is_half(x):
            return half_rms_norm(x, weight, self.eps)
        return super().forward(x)


class FastEmbedding(nn.Embedding):
    def forward(self, input: Tensor) -> Tensor:
        """The residual stream begins here, and keeps this dtype."""
        return to_compute_dtype(super().forward(input))


class FastAttention(Attention):
    def rotate(self, q: Tensor, k: Tensor, angles: RopeAngles) -> tuple[Tensor, Tensor]:
        if not is_half(q) or is_traced():
            return super().rotate(q, k, angles)
        cos = angles.cos.to(q.dtype)  # only these are rounded, never the angles
        sin = angles.sin.to(q.dtype)
        return RopeFunction.apply(q, cos, sin, 1), RopeFunction.apply(k, cos, sin, 1)


class FastBitAttention(BitAttention):
    def in_proj(self, x: Tensor) -> Tensor:
        return linear(x, self.in_proj_weight, self.in_proj_bias)
