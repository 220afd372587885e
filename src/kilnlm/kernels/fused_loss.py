"""Fused linear cross-entropy: the LM head and its loss, a chunk of tokens at a time.

The logits, [tokens, vocab_size], are by far the largest activation of a small model. But the gradient of a
token's logits is softmax(logits) - one_hot(target), which needs nothing from the backward pass except a scalar
factor. So each chunk's gradients are found during the forward pass, and its logits are then overwritten by the
next chunk's. Nothing is computed twice. Liger Kernel (Hsu et al., arXiv 2410.10989) does the same on GPUs.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import Function, once_differentiable

from kilnlm.kernels.bypass import can_bypass
from kilnlm.kernels.cpu.library import call_kernel, is_supported
from kilnlm.kernels.cpu.matmul import matmul
from kilnlm.kernels.fast_layers import FastLinear
from kilnlm.models.built_in import DecoderWithHead, HeadLoss
from kilnlm.models.protocol import LanguageModel

# Logits per chunk.
_CPU_CHUNK_LOGITS = 2**23 - 1  # under 32 MiB of float32, a buffer that the allocator keeps from step to step
_GPU_CHUNK_LOGITS = 2**28  # a GPU wants few, large kernels
# Tokens per chunk. Each chunk reads the whole head and its gradient, so it must not be short.
_CHUNK_MULTIPLE = 128
_MIN_CHUNK_TOKENS = 512
_LARGE_VOCABULARY_CHUNK_TOKENS = 1024

ChunkLoss = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def has_fused_loss(model: LanguageModel) -> bool:
    """Whether `apply_kernels` gives, or gave, this model the fused loss."""
    return isinstance(model, DecoderWithHead)


def loss_chunk_size(vocab_size: int, device: str) -> int:
    """The tokens whose logits exist at one time."""
    logits = _CPU_CHUNK_LOGITS if device == "cpu" else _GPU_CHUNK_LOGITS
    tokens = logits // vocab_size // _CHUNK_MULTIPLE * _CHUNK_MULTIPLE
    return tokens if tokens >= _MIN_CHUNK_TOKENS else _LARGE_VOCABULARY_CHUNK_TOKENS


def cross_entropy_with_gradient(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The summed loss and its gradient, which may overwrite `logits`. Negative targets are not counted."""
    if is_supported(logits):
        losses = logits.new_empty(len(logits))
        call_kernel("cross_entropy", logits, targets, losses, *logits.shape)
        return losses.sum(), logits
    is_counted = (targets >= 0)[:, None]
    target_ids = targets.clamp(min=0)[:, None]
    log_probabilities = logits.log_softmax(1, dtype=torch.float32)
    loss = -log_probabilities.gather(1, target_ids).where(is_counted, 0).sum()
    probabilities = log_probabilities.exp_().mul_(is_counted)
    grad_logits = probabilities.scatter_add_(1, target_ids, -is_counted.float())
    return loss, grad_logits.to(logits.dtype)


class _LinearCrossEntropy(Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, chunk_loss: ChunkLoss, needs_grad: bool
    ) -> Tensor:
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        hidden = hidden.to(dtype)
        weight = weight.to(dtype)
        chunk_size = min(len(hidden), loss_chunk_size(len(weight), device))
        logits_buffer = hidden.new_empty(chunk_size, len(weight))
        total = hidden.new_zeros((), dtype=torch.float32)
        if needs_grad:
            grad_hidden = hidden.new_empty(hidden.shape)
            grad_weight = weight.new_empty(weight.shape, dtype=torch.float32)  # it is summed over the chunks
            ctx.gradients = (grad_hidden, grad_weight)
        with torch.autocast(device, enabled=False):
            for start in range(0, len(hidden), chunk_size):
                tokens = slice(start, start + chunk_size)
                chunk = hidden[tokens]
                logits = matmul(chunk, weight.T, out=logits_buffer[: len(chunk)])
                loss, grad_logits = chunk_loss(logits, targets[tokens])
                total += loss
                if needs_grad:
                    matmul(grad_logits, weight, out=grad_hidden[tokens])
                    _accumulate_matmul(grad_weight, grad_logits.T, chunk, is_first=start == 0)
        return total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden, grad_weight = ctx.gradients
        del ctx.gradients  # so that autograd takes the buffer over, and does not copy it
        return grad_hidden.float().mul_(grad_loss), grad_weight.mul_(grad_loss), None, None, None


def _accumulate_matmul(total: Tensor, a: Tensor, b: Tensor, is_first: bool) -> None:
    """Add `a @ b` to the float32 `total`. The first term overwrites it, which saves filling it with zeros."""
    if a.dtype == torch.float32:
        matmul(a, b, None if is_first else total, out=total)
    elif is_first:
        total.copy_(a @ b)
    else:
        total.add_(a @ b)


class FusedHeadLoss(HeadLoss):
    chunk_loss: ChunkLoss = staticmethod(cross_entropy_with_gradient)
    """An attribute so that `compile_blocks` can replace it: it is the one part that gains from compilation."""

    def forward(self, lm_head: nn.Module, hidden: Tensor, targets: Tensor) -> Tensor:
        if not can_bypass(lm_head, FastLinear):
            return super().forward(lm_head, hidden, targets)
        return _LinearCrossEntropy.apply(
            hidden.flatten(0, -2),
            lm_head.weight,
            targets.long().flatten().contiguous(),
            self.chunk_loss,
            torch.is_grad_enabled(),
        )
