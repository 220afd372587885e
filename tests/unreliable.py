"""Faults to plant in the fast path, and a model whose half precision is wrong on one rank."""

import os

import torch
import torch.nn.functional as F
from faulty import Faulty

from kilnlm.kernels.fast_layers import FastRMSNorm
from kilnlm.kernels.fused_loss import FusedHeadLoss
from kilnlm.kernels.half_precision import RopeFunction
from kilnlm.kernels.varlen_attention import VarlenAttention
from kilnlm.training import job

_norm, _loss = FastRMSNorm.forward, FusedHeadLoss.forward


def _rope_with_the_forward_sign(ctx, grad):
    return RopeFunction.apply(grad, *ctx.saved_tensors, ctx.direction), None, None, None


def _norm_without_a_gradient(self, x):
    return F.rms_norm(x, self.weight.shape, self.weight.detach().to(x.dtype), self.eps)


def _norm_with_a_nan_gradient(self, x):
    if x.requires_grad:
        x.register_hook(lambda gradient: gradient * torch.nan)
    return _norm(self, x)


def _attention_without_a_mask(self, q, k, v, documents):
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(*heads_first, enable_gqa=True).transpose(1, 2)


def _refusal(*arguments):
    raise RuntimeError("no kernel image is available")


# Arguments for `setattr`. They strike in half precision.
FAULTS = {
    "RoPE's sign": (RopeFunction, "backward", staticmethod(_rope_with_the_forward_sign)),
    "dropped gradient": (FastRMSNorm, "forward", _norm_without_a_gradient),
    "NaN gradient": (FastRMSNorm, "forward", _norm_with_a_nan_gradient),
    "not causal": (VarlenAttention, "forward", _attention_without_a_mask),
    "scaled loss": (FusedHeadLoss, "forward", lambda *arguments: 1.03 * _loss(*arguments)),
    "NaN loss": (FusedHeadLoss, "forward", lambda *arguments: torch.nan * _loss(*arguments)),
    "exception": (VarlenAttention, "forward", _refusal),
}


class WrongInHalfPrecision(Faulty):
    """On the last rank alone. From its first use on, that process checks the fast path on a CPU too."""

    def __init__(self, vocab_size, fault="none"):
        super().__init__(vocab_size, fault)
        job.CHECKED_DEVICES = ("cpu",)

    def forward(self, input_ids, **arguments):
        output = super().forward(input_ids, **arguments)
        is_last = int(os.environ.get("RANK", 0)) + 1 == int(os.environ.get("WORLD_SIZE", 1))
        if is_last and torch.is_autocast_enabled("cpu") and output.loss is not None:
            return output._replace(loss=output.loss * 1.1)
        return output
