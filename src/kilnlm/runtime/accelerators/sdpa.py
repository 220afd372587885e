"""Keeps torch's scaled dot-product attention (SDPA) off the kernels that are slow or wrong on an accelerator."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode


def for_any_shape(device: torch.device) -> AbstractContextManager[object]:
    """For every call of a model outside a training step. It reaches transformers' models and a user's too."""
    if device.type == "cuda":
        return without_cudnn()
    return _RedirectToAttend() if device.type == "mps" else nullcontext()


@contextmanager
def without_cudnn() -> Iterator[None]:
    """On Hopper and Blackwell SDPA prefers cuDNN, which takes up to a second to plan each new shape.

    The switch is the process's, so it also holds for the recomputation in a backward pass within this scope.
    A compiled function keeps the kernel that it was traced with.
    """
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor:
    """`F.scaled_dot_product_attention`, but for the kernels that MPS takes where no gradient is needed.

    They refuse dropout. Before torch 2.13 they let a half-precision query see up to three later keys, and before
    2.12 they misread a batch that is not contiguous. So they serve only to decode a token.
    """

    def sdpa(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, attn_mask, dropout_p, is_causal, **options)

    if query.device.type != "mps":
        return sdpa(query, key, value)
    if torch.is_grad_enabled() and any(x.requires_grad for x in (query, key, value)):
        return sdpa(query, key, value)
    if query.shape[-2] == 1 and not dropout_p:
        return sdpa(query.contiguous(), key.contiguous(), value.contiguous())
    with torch.enable_grad():  # which selects the operators that training runs
        # A view, as autocast would keep a leaf and its cast until the evaluation ends.
        return sdpa(query.detach().requires_grad_().view_as(query), key, value).detach()


class _RedirectToAttend(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function is F.scaled_dot_product_attention:
            function = attend
        return function(*args, **kwargs or {})
