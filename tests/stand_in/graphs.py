"""CUDA graphs: a capture changes no tensor, and a replay runs the same operators on the same memory, with no Python."""

import ctypes
from contextlib import contextmanager

import torch
from torch.utils._pytree import tree_map_only


class Graph:
    _device = None  # a subclass names it

    def __init__(self):
        self._calls = []
        self._bytes_before = {}

    def before_write(self, tensors):
        for tensor in tensors:
            storage = tensor.untyped_storage()
            if storage.nbytes() and storage.data_ptr() not in self._bytes_before:
                self._bytes_before[storage.data_ptr()] = ctypes.string_at(
                    storage.data_ptr(), storage.nbytes()
                )

    def add(self, operator, args, kwargs, results):
        """Aliases are kept, as a tensor's shape or memory may be exchanged later, unknown to the graph."""
        self._calls.append(
            tree_map_only(torch.Tensor, torch.Tensor.detach, (operator, args, kwargs, results))
        )

    def end_capture(self):
        for address, before in self._bytes_before.items():
            ctypes.memmove(address, before, len(before))
        self._bytes_before.clear()

    def replay(self):
        self._device.replay(self._calls)


@contextmanager
def capturing(timeline, new_stream, graph, pool=None, stream=None, capture_error_mode="global"):
    timeline.sync_device()
    with stream or new_stream():
        timeline.capture = graph
        try:
            yield
        finally:
            timeline.capture = None
            graph.end_capture()
