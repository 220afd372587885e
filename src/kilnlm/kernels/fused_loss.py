"""Fused linear cross-entropy: the LM head and its loss, a chunk of tokens at a time.

The logits, [tokens, vocab_size], are by far the largest activation of a small model. But the gradient of a
token's logits is softmax(logits) - one_hot(target), which needs nothing from the backward pass except a scalar
factor. So each chunk's gradients are found during the forward pass, and its logits are then overwritten by the
next chunk's. Nothing is computed twice. Liger Kernel (Hsu et al., arXiv 2410.10989) does the same on GPUs.

Under a sampled softmax each sequence has a small head of its own, gathered from the rows of the whole one.
"""

from collections.abc import Callable
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import Function, once_differentiable

from kilnlm.kernels.bypass import can_bypass
from kilnlm.kernels.cpu.library import call_kernel, is_supported
from kilnlm.kernels.cpu.matmul import matmul
from kilnlm.kernels.fast_layers import FastLinear
from kilnlm.kernels.half_precision import to_compute_dtype
from kilnlm.models.built_in import DecoderWithHead, HeadLoss
from kilnlm.models.cross_entropy import half_cross_entropy_with_gradient, is_half, summed_cross_entropy
from kilnlm.models.protocol import LanguageModel, SampledIds

# Logits per chunk.
_CHUNK_LOGITS = {
    "cpu": 2**23 - 1,  # under 32 MiB of float32, a buffer that the allocator keeps from step to step
    "mps": 2**26,  # a Mac's GPU is smaller, and shares its memory with every other program
}
_GPU_CHUNK_LOGITS = 2**28  # a GPU wants few, large kernels
# Tokens per chunk. Each chunk reads the whole head and its gradient, so it must not be short.
_CHUNK_MULTIPLE = 128
_MIN_CHUNK_TOKENS = 512
_LARGE_VOCABULARY_CHUNK_TOKENS = 1024

# A chunk's gradient of the head is a sum over thousands of tokens, which loss scaling cannot reach. It is computed
# this many times too small, so that it stays below fp16's largest value, 65,504.
_HALF_HEADROOM = 2**7
# cuBLAS's fast kernels need aligned rows of logits, so a vocabulary such as GPT-2's 50,257 is padded while in use.
_VOCABULARY_MULTIPLE = 64
_MPS_VOCABULARY_SLICE = 2**14

ChunkLoss = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def has_fused_loss(model: LanguageModel) -> bool:
    """Whether `apply_kernels` gives, or gave, this model the fused loss."""
    return isinstance(model, DecoderWithHead)


def loss_chunk_size(vocab_size: int, device: str) -> int:
    """The tokens whose logits exist at one time."""
    logits = _CHUNK_LOGITS.get(device, _GPU_CHUNK_LOGITS)
    tokens = logits // vocab_size // _CHUNK_MULTIPLE * _CHUNK_MULTIPLE
    return tokens if tokens >= _MIN_CHUNK_TOKENS else _LARGE_VOCABULARY_CHUNK_TOKENS


def cross_entropy_with_gradient(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The summed loss and its gradient, which may overwrite `logits`. Negative targets are not counted.

    In half precision their rows of the gradient may be left unmasked, which saves a pass over all the logits.
    """
    if is_supported(logits):
        losses = logits.new_empty(len(logits))
        call_kernel("cross_entropy", logits, targets, losses, *logits.shape)
        return losses.sum(), logits
    is_compiling = torch.compiler.is_compiling()
    if is_half(logits) and not is_compiling:
        return half_cross_entropy_with_gradient(logits, targets)
    is_counted = (targets >= 0)[:, None]
    target_ids = targets.clamp(min=0)[:, None]
    log_probabilities = logits.log_softmax(1, dtype=torch.float32)
    loss = -log_probabilities.gather(1, target_ids).where(is_counted, 0).sum()
    probabilities = log_probabilities.exp_().mul_(is_counted)
    if is_compiling:  # a comparison fuses, where a scatter would make it write the float32 values out
        is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
        return loss, (probabilities - is_target.float()).to(logits.dtype)
    return loss, probabilities.scatter_add_(1, target_ids, -is_counted.float())


class _LinearCrossEntropy(Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, chunk_loss: ChunkLoss, needs_grad: bool
    ) -> Tensor:
        device = hidden.device.type
        weight = to_compute_dtype(weight)
        hidden = hidden.to(weight.dtype)
        vocab_size = ctx.vocab_size = len(weight)
        padding = -vocab_size % _VOCABULARY_MULTIPLE if is_half(weight) else 0
        if padding:
            weight = F.pad(weight, (0, 0, 0, padding))
        chunk_size = min(len(hidden), loss_chunk_size(vocab_size, device))
        logits_buffer = hidden.new_empty(chunk_size, len(weight))
        total = hidden.new_zeros((), dtype=torch.float32)
        if needs_grad:
            grad_hidden = hidden.new_empty(hidden.shape)
            grad_weight = weight.new_empty(weight.shape, dtype=torch.float32)  # it is summed over the chunks
            is_counted = (targets >= 0)[:, None]
            ctx.gradients = (grad_hidden, grad_weight, is_counted)
        with torch.autocast(device, enabled=False):
            for start in range(0, len(hidden), chunk_size):
                tokens = slice(start, start + chunk_size)
                chunk = hidden[tokens]
                logits = matmul(chunk, weight.T, out=logits_buffer[: len(chunk)])
                if padding:
                    logits[:, vocab_size:].fill_(-torch.inf)
                loss, grad_logits = chunk_loss(logits, targets[tokens])
                total += loss
                if needs_grad:
                    _write_hidden_gradient(grad_hidden[tokens], grad_logits, weight)
                    _add_head_gradient(grad_weight, grad_logits, chunk, is_counted[tokens], start == 0)
                del grad_logits  # before the next chunk's is allocated
        return total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        grad_hidden, grad_weight = _scaled_gradients(ctx, grad_loss)
        if len(grad_weight) > ctx.vocab_size:  # padded
            grad_weight = grad_weight[: ctx.vocab_size]
        return grad_hidden, grad_weight, None, None, None


class _SampledCrossEntropy(Function):
    """`hidden` is [batch, seq_len, width], and `heads` [batch, candidates, width]. A chunk holds whole sequences."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, heads: Tensor, corrections: Tensor, targets: Tensor, chunk_loss: ChunkLoss
    ) -> Tensor:
        device = hidden.device.type
        heads = to_compute_dtype(heads)
        hidden = hidden.to(heads.dtype)
        sequences, seq_len, _ = hidden.shape
        corrections = corrections.to(heads.dtype)[:, None].expand(-1, seq_len, -1)
        chunk_size = max(1, loss_chunk_size(heads.shape[1], device) // seq_len)
        total = hidden.new_zeros((), dtype=torch.float32)
        grad_hidden = hidden.new_empty(hidden.shape)
        grad_heads = heads.new_empty(heads.shape, dtype=torch.float32)
        is_counted = (targets >= 0)[..., None]
        ctx.gradients = (grad_hidden, grad_heads, is_counted)
        with torch.autocast(device, enabled=False):
            for start in range(0, sequences, chunk_size):
                part = slice(start, start + chunk_size)
                logits = matmul(hidden[part], heads[part].mT, corrections[part])
                loss, grad_logits = chunk_loss(logits.flatten(0, 1), targets[part].flatten())
                grad_logits = grad_logits.view(logits.shape)
                total += loss
                _write_hidden_gradient(grad_hidden[part], grad_logits, heads[part])
                _add_head_gradient(
                    grad_heads[part], grad_logits, hidden[part], is_counted[part], is_first=True
                )
                del logits, grad_logits
        return total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        return *_scaled_gradients(ctx, grad_loss), None, None, None


def _scaled_gradients(ctx: Any, grad_loss: Tensor) -> tuple[Tensor, Tensor]:
    """Of the hidden states and of the head, from those that the forward pass found."""
    grad_hidden, grad_head, is_counted = ctx.gradients
    del ctx.gradients  # so that autograd takes the buffer over, and does not copy it
    if is_half(grad_hidden):
        grad_hidden.mul_((grad_loss * is_counted).to(grad_hidden.dtype))
        return grad_hidden, grad_head.mul_(grad_loss * _HALF_HEADROOM)
    return grad_hidden.mul_(grad_loss), grad_head.mul_(grad_loss)


def _write_hidden_gradient(out: Tensor, grad_logits: Tensor, weight: Tensor) -> None:
    if not weight.is_mps:
        matmul(grad_logits, weight, out=out)
        return
    # Before torch 2.14, a matmul on macOS 14 never writes to a slice (pytorch pull request 193385), and one on an
    # M1 or M2 reads past its operands when it sums 32,767 terms or more (pytorch issue 195163).
    slices = zip(
        grad_logits.split(_MPS_VOCABULARY_SLICE, -1), weight.split(_MPS_VOCABULARY_SLICE, -2), strict=True
    )
    out.copy_(torch.stack([columns @ rows for columns, rows in slices]).sum(0))


def _add_head_gradient(
    total: Tensor, grad_logits: Tensor, hidden: Tensor, is_counted: Tensor, is_first: bool
) -> None:
    """Add a chunk's part to the float32 `total`. The first overwrites it, which saves filling it with zeros."""
    # On a Mac, `total` may be a slice, which `_write_hidden_gradient` says more of.
    if not is_half(hidden) and not (total.is_mps and total.ndim == 3):
        matmul(grad_logits.mT, hidden, None if is_first else total, out=total)
        return
    if is_half(hidden):
        hidden = hidden * (is_counted.to(hidden.dtype) / _HALF_HEADROOM)
    part = grad_logits.mT @ hidden
    if is_first:
        total.copy_(part)
    else:
        total.add_(part)


class FusedHeadLoss(HeadLoss):
    chunk_loss: ChunkLoss = staticmethod(cross_entropy_with_gradient)
    """An attribute so that `Compilation` can replace it: it is the one part that gains from compilation."""

    has_sparse_gradient = False
    """Under a sampled softmax, the head's gradient then holds only the rows that were used."""

    def forward(
        self, lm_head: nn.Module, hidden: Tensor, targets: Tensor, sampled: SampledIds | None = None
    ) -> Tensor:
        if not can_bypass(lm_head, FastLinear):
            if is_half(hidden) and not sampled:
                return summed_cross_entropy(lm_head(hidden), targets)
            return super().forward(lm_head, hidden, targets, sampled)
        if sampled:
            heads = F.embedding(sampled.ids, cast(Tensor, lm_head.weight), sparse=self.has_sparse_gradient)
            indices = sampled.index_of(targets)
            return _SampledCrossEntropy.apply(hidden, heads, sampled.corrections, indices, self.chunk_loss)
        hidden, targets = hidden.flatten(0, -2), targets.long().flatten().contiguous()
        needs_grad = torch.is_grad_enabled()
        if not needs_grad and is_supported(hidden):  # a GPU would have to wait for the count
            is_counted = targets >= 0
            if 0 < is_counted.sum() < len(targets):  # sliding windows count only their last tokens
                hidden, targets = hidden[is_counted], targets[is_counted]
        return _LinearCrossEntropy.apply(hidden, lm_head.weight, targets, self.chunk_loss, needs_grad)
