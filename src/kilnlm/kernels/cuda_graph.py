"""A whole forward and backward pass as one CUDA graph, for passes that are bound by launching their kernels.

The graph holds compiled and eager code alike, so a replay runs no Python at all. Inductor's own CUDA graphs
(`mode="reduce-overhead"`) would hold the blocks alone, and overwrite gradients that are still being accumulated
(pytorch issue 169545).

A replay reads and writes the addresses that the capture did: the arguments are copied to fixed tensors, the
gradients are added to fixed ones, and the weights must only ever change in place.
"""

import gc
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from kilnlm.models.protocol import Output

Pass = Callable[[dict[str, Any], float | Tensor], Output]
"""Given a model's arguments and a factor for its loss, adds to each `.grad`. Returns detached tensors."""


class CapturedPass:
    def __init__(
        self, run: Pass, arguments: dict[str, Any], parameters: Sequence[Tensor], device: torch.device
    ) -> None:
        """Raises a RuntimeError where `run` cannot be captured. Either way it leaves gradients to be cleared."""
        self._graph = torch.cuda.CUDAGraph()
        arguments = tree_map_only(Tensor, Tensor.clone, arguments)
        self._fixed_inputs = _tensors_of(arguments)
        self._scale = torch.ones((), device=device)
        self._gradients = [(parameter, torch.empty_like(parameter)) for parameter in parameters]
        self._attach_gradients()

        gc.collect()  # an autograd graph that is still alive would tie the backward pass to its own stream
        torch.cuda.synchronize(device)
        stream = torch.cuda.Stream(device)
        with torch.cuda.stream(stream):
            try:
                run(arguments, self._scale)  # libraries set up their workspaces for this stream
                # Found out here, as one inside a capture is hard to recover from.
                with _refusing_host_syncs():
                    run(arguments, self._scale)
                with _capturing(self._graph, stream, device):
                    self._output = run(arguments, self._scale)
            finally:
                torch.cuda.synchronize(device)

    def __call__(self, arguments: dict[str, Any], scale: float) -> Output:
        """The next call overwrites the tensors that this one returns."""
        for fixed, value in zip(self._fixed_inputs, _tensors_of(arguments), strict=True):
            fixed.copy_(value)
        self._scale.fill_(scale)
        self._attach_gradients()
        self._graph.replay()
        return self._output

    def _attach_gradients(self) -> None:
        """The optimizer sets `.grad` to None after a step. Within a step it stays, and so accumulates."""
        cleared = []
        for parameter, gradient in self._gradients:
            if parameter.grad is None:
                cleared.append(gradient)
            elif parameter.grad is not gradient:  # from an eager pass
                gradient.copy_(parameter.grad)
            parameter.grad = gradient
        if cleared:
            torch._foreach_zero_(cleared)


def _tensors_of(arguments: dict[str, Any]) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(arguments) if leaf is not None]


@contextmanager
def _refusing_host_syncs() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)


@contextmanager
def _capturing(
    graph: torch.cuda.CUDAGraph, stream: torch.cuda.Stream, device: torch.device
) -> Iterator[None]:
    pool = torch.cuda.graph_pool_handle()
    try:
        # Under `thread_local`, other threads may go on using the GPU.
        with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
            yield
    except RuntimeError:
        # Where CUDA has voided a capture, torch 2.11 leaves the allocator and the generator in capture mode.
        with suppress(RuntimeError):  # raised if it was not left so
            torch._C._cuda_endAllocateToPool(device.index, pool)
        generator = torch.cuda.default_generators[device.index]
        generator.graphsafe_set_state(generator.clone_state())
        raise
