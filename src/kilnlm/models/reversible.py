"""Coupled layers whose backward pass rebuilds their inputs from their outputs, and so keeps no activations."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import Function, once_differentiable

from kilnlm.runtime.devices import seed_dropout

Half = Callable[[Tensor], Tensor]


class Tape:
    """The two streams after the latest layer. Each layer's backward pass winds it back for the one below."""

    u: Tensor
    v: Tensor


@contextmanager
def _dropout_from(seed: int, device: torch.device) -> Iterator[None]:
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        seed_dropout(device, seed)
        yield


def _seeded(half: Half, device: torch.device) -> Half:
    """`half`, with the same dropout masks and precision whenever it is called."""
    seed, kind = int(torch.randint(2**62, ())), device.type
    dtype, enabled = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

    def replayed(x: Tensor) -> Tensor:
        with _dropout_from(seed, device), torch.autocast(kind, dtype, enabled, cache_enabled=False):
            return half(x)

    return replayed


class _Coupling(Function):
    """One layer at a time, with its weights as inputs, so that the hooks of DDP and FSDP work as usual."""

    @staticmethod
    def forward(ctx: Any, u: Tensor, v: Tensor, f: Half, g: Half, tape: Tape, *weights: Tensor) -> Any:
        u = u + f(v)
        v = v + g(u)
        tape.u, tape.v, ctx.layer = u.detach(), v.detach(), (f, g, tape, weights)
        return u, v

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, du: Tensor, dv: Tensor) -> tuple[Tensor | None, ...]:
        f, g, tape, weights = ctx.layer

        def undo(half: Half, x: Tensor, dy: Tensor) -> tuple[Tensor, Tensor, Sequence[Tensor | None]]:
            with torch.enable_grad():
                y = half(x := x.detach().requires_grad_())
            dx, *dweights = torch.autograd.grad(y, (x, *weights), dy.to(y.dtype), allow_unused=True)
            return y.detach(), dx, dweights

        y, dx, of_g = undo(g, tape.u, dv)
        du, tape.v = du + dx, tape.v - y
        y, dx, of_f = undo(f, tape.v, du)
        dv, tape.u = dv + dx, tape.u - y
        return du, dv, None, None, None, *(a if b is None else b for a, b in zip(of_f, of_g, strict=True))


def couple(u: Tensor, v: Tensor, f: Half, g: Half, weights: Sequence[Tensor], tape: Tape | None) -> Any:
    """u += f(v), then v += g(u), where f and g share no weight. With no tape, plain autograd keeps everything."""
    f, g = _seeded(f, u.device), _seeded(g, u.device)
    if tape is not None:
        return _Coupling.apply(u, v, f, g, tape, *(weight for weight in weights if weight.requires_grad))
    u = u + f(v)
    return u, v + g(u)
