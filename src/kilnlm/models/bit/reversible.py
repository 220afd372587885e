"""Reversible residual layers (RevNet: Gomez et al., arXiv 1707.04585; Reformer: Kitaev et al., arXiv 2001.04451).

A layer computes u += f(v), then v += g(u). Its backward pass rebuilds its inputs from its outputs by subtracting
the same terms, so no activations are stored.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function, once_differentiable

from kilnlm.runtime.devices import seed_dropout

Branch = Callable[[Tensor], Tensor]


class Tape:
    """The two residual streams after the latest layer. Each layer's backward pass rewinds it for the one below."""

    u: Tensor
    v: Tensor


def _make_replayable(branch: Branch, device: torch.device) -> Branch:
    """`branch`, with the same dropout masks and autocast state whenever it is called."""
    seed = int(torch.randint(2**62, ()))
    autocast_dtype = torch.get_autocast_dtype(device.type)
    autocast_enabled = torch.is_autocast_enabled(device.type)
    accelerators = [] if device.type == "cpu" else [device]

    def replayable(x: Tensor) -> Tensor:
        with torch.random.fork_rng(accelerators, device_type=device.type):
            seed_dropout(device, seed)
            with torch.autocast(device.type, autocast_dtype, autocast_enabled, cache_enabled=False):
                return branch(x)

    return replayable


def _recompute_with_gradients(
    branch: Branch, x: Tensor, grad_y: Tensor, weights: Sequence[Tensor]
) -> tuple[Tensor, Tensor, Sequence[Tensor | None]]:
    """y = branch(x), and the gradients of x and of `weights`. A weight that the branch does not use gets None."""
    x = x.detach().requires_grad_()
    with torch.enable_grad():
        y = branch(x)
    grad_x, *grad_weights = torch.autograd.grad(y, (x, *weights), grad_y.to(y.dtype), allow_unused=True)
    return y.detach(), grad_x, grad_weights


class _ReversibleLayer(Function):
    """One layer at a time, with its weights as inputs, so that the hooks of DDP and FSDP work as usual."""

    @staticmethod
    def forward(
        ctx: Any, u: Tensor, v: Tensor, f: Branch, g: Branch, tape: Tape, *weights: Tensor
    ) -> tuple[Tensor, Tensor]:
        u = u + f(v)
        v = v + g(u)
        tape.u = u.detach()
        tape.v = v.detach()
        ctx.layer = (f, g, tape, weights)
        return u, v

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_u: Tensor, grad_v: Tensor) -> tuple[Tensor | None, ...]:
        f, g, tape, weights = ctx.layer

        y, grad_x, grads_of_g = _recompute_with_gradients(g, tape.u, grad_v, weights)
        grad_u = grad_u + grad_x
        tape.v = tape.v - y

        y, grad_x, grads_of_f = _recompute_with_gradients(f, tape.v, grad_u, weights)
        grad_v = grad_v + grad_x
        tape.u = tape.u - y

        pairs = zip(grads_of_f, grads_of_g, strict=True)
        grad_weights = [of_f if of_g is None else of_g for of_f, of_g in pairs]
        return grad_u, grad_v, None, None, None, *grad_weights


def reversible_layer(
    u: Tensor, v: Tensor, f: Branch, g: Branch, weights: Sequence[Tensor], tape: Tape | None
) -> tuple[Tensor, Tensor]:
    """f and g must share no weight. Without a tape, ordinary autograd stores the activations."""
    f = _make_replayable(f, u.device)
    g = _make_replayable(g, u.device)
    if tape is None:
        u = u + f(v)
        return u, v + g(u)
    trainable = [weight for weight in weights if weight.requires_grad]
    return _ReversibleLayer.apply(u, v, f, g, tape, *trainable)
