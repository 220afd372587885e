"""The output head and its cross-entropy in one, a chunk of rows at a time, so that all the logits never exist."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import Function, once_differentiable

from kilnlm.kernels.cpu import library
from kilnlm.kernels.cpu.products import product


def loss_chunk_size(vocab_size: int, device: str) -> int:
    """Each chunk reads the whole head and its gradient, so it must not be short. A GPU wants few, large kernels."""
    # On a CPU, a buffer under 32 MiB is kept from step to step.
    rows = (2**23 - 1 if device == "cpu" else 2**28) // vocab_size // 128 * 128
    return rows if rows >= 512 else 1024


def loss_and_gradient(logits: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    """The summed loss and its gradient, which may be written over `logits`."""
    if library.serves(logits):
        losses = logits.new_empty(len(logits))
        library.call("cross_entropy", logits, targets, losses, *logits.shape)
        return losses.sum(), logits
    counted, wanted = (targets >= 0)[:, None], targets.clamp(min=0)[:, None]
    log_probabilities = logits.log_softmax(1, dtype=torch.float32)
    loss = -log_probabilities.gather(1, wanted).where(counted, 0).sum()
    gradient = log_probabilities.exp_().mul_(counted).scatter_add_(1, wanted, -counted.float())
    return loss, gradient.to(logits.dtype)


class _HeadLoss(Function):
    """Finds the gradients during the forward pass, while each chunk's logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, score: Callable[..., Any], learning: bool
    ) -> Tensor:
        device = hidden.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else weight.dtype
        hidden, weight = hidden.to(dtype), weight.to(dtype)
        rows = min(len(hidden), loss_chunk_size(len(weight), device))
        logits = hidden.new_empty(rows, len(weight))
        total = hidden.new_zeros((), dtype=torch.float32)
        if learning:
            dhidden, dweight = (
                hidden.new_empty(hidden.shape),
                weight.new_empty(weight.shape, dtype=torch.float32),
            )
        with torch.autocast(device, enabled=False):
            for start in range(0, len(hidden), rows):
                chunk = hidden[start : start + rows]
                product(chunk, weight.T, out=logits[: len(chunk)])
                loss, gradient = score(logits[: len(chunk)], targets[start : start + rows])
                total += loss
                if learning:
                    product(gradient, weight, out=dhidden[start : start + rows])
                    if dtype == torch.float32:
                        product(gradient.T, chunk, dweight if start else None, out=dweight)
                    else:
                        (dweight.add_ if start else dweight.copy_)(gradient.T @ chunk)
        if learning:
            ctx.gradients = dhidden, dweight
        return total

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor | None, ...]:
        dhidden, dweight = ctx.gradients
        del ctx.gradients  # so that autograd takes the buffer over, and does not copy it
        return dhidden.float().mul_(dloss), dweight.mul_(dloss), None, None, None


class HeadLoss(nn.Module):
    """A module so that a trainer can find it and compile `score`, the one part that gains from it."""

    def __init__(self) -> None:
        super().__init__()
        self.score = loss_and_gradient

    def forward(self, hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
        """The summed cross-entropy of `hidden @ weight.T`. Negative targets are not counted."""
        flat = hidden.flatten(0, -2), weight, targets.long().flatten().contiguous()
        return _HeadLoss.apply(*flat, self.score, torch.is_grad_enabled())
