"""Cross-entropy that never copies half-precision logits to float32. Negative targets are not counted."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import Function, once_differentiable

from kilnlm.data.sampling.batch import IGNORE_INDEX


def is_half(x: Tensor) -> bool:
    return x.dtype in (torch.bfloat16, torch.float16)


def summed_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """Of logits [batch, seq_len, vocab_size], as a float32 scalar."""
    if is_half(logits):
        return _HalfCrossEntropy.apply(logits, targets.long())
    total = logits.new_zeros((), dtype=torch.float32)
    # A sequence at a time, so that the logits are never copied whole.
    for sequence_logits, sequence_targets in zip(logits, targets, strict=True):
        total += F.cross_entropy(
            sequence_logits.float(), sequence_targets, ignore_index=IGNORE_INDEX, reduction="sum"
        )
    return total


def half_cross_entropy_with_gradient(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The summed loss, and its gradient in the logits' dtype. The caller masks the rows that are not counted.

    The softmax is rounded to half precision, where a confident prediction becomes 1 and an unlikely target 0.
    So neither result rests on the target's probability alone: the loss is measured from the likeliest token's,
    and the target's gradient is minus the sum of all the others.
    """
    target_ids = targets.clamp(min=0)[..., None]
    with torch.autocast(logits.device.type, enabled=False):
        probabilities = logits.softmax(-1)
        total = probabilities.sum(-1, keepdim=True, dtype=torch.float32)
    likeliest_loss = (total / probabilities.amax(-1, keepdim=True)).log()
    behind_likeliest = logits.amax(-1, keepdim=True).float() - logits.gather(-1, target_ids)
    loss = (likeliest_loss + behind_likeliest).where(targets[..., None] >= 0, 0).sum()
    target_gradient = probabilities.gather(-1, target_ids) - total
    return loss, probabilities.scatter_(-1, target_ids, target_gradient.to(logits.dtype))


class _HalfCrossEntropy(Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor) -> Tensor:
        loss, grad_logits = half_cross_entropy_with_gradient(logits, targets)
        ctx.save_for_backward(grad_logits, targets)
        return loss

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor, None]:
        grad_logits, targets = ctx.saved_tensors
        row_factors = grad_loss * (targets[..., None] >= 0)
        return grad_logits * row_factors.to(grad_logits.dtype), None
