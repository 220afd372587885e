"""CUDA graphs without CUDA: a capture records the operators and their tensors, and a replay runs those alone.

As on a GPU, a replay runs no Python of the model, keeps the numbers that were passed as arguments, and uses the very
tensors that the capture did. A capture leaves no results, and reading a value during one is an error.
"""

from contextlib import ExitStack, contextmanager, nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

HOST_SYNCS = (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default)


class RecordedGraph(TorchDispatchMode):
    replays = 0

    def __init__(self):
        super().__init__()
        self.calls = []

    @classmethod
    def ignore_compile_internals(cls):
        return True  # so that compiled code still runs as such

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator in HOST_SYNCS:
            raise RuntimeError("operation not permitted when stream is capturing")
        result = operator(*args, **kwargs or {})
        self.calls.append((operator, args, kwargs or {}, self.new_tensors(operator, result)))
        return result

    @staticmethod
    def new_tensors(operator, result):
        is_alias = any(value.alias_info for value in operator._schema.returns) or "view" in operator.name()
        return [] if is_alias else [leaf for leaf in tree_leaves(result) if torch.is_tensor(leaf)]

    def forget_results(self):
        for *_, results in self.calls:
            for result in results:
                result.data.fill_(torch.nan if result.is_floating_point() else 0)

    @torch.no_grad()
    def replay(self):
        RecordedGraph.replays += 1
        for operator, args, kwargs, results in self.calls:
            fresh = self.new_tensors(operator, operator(*args, **kwargs))
            for fixed, value in zip(results, fresh, strict=True):
                fixed.data.copy_(value)


@contextmanager
def capture(graph, **options):
    with graph:
        yield
    graph.forget_results()


def install(monkeypatch):
    sync_check = ExitStack()

    def set_sync_debug_mode(mode):
        sync_check.close()
        if mode == "error":
            sync_check.enter_context(RecordedGraph())

    replacements = {
        "CUDAGraph": RecordedGraph,
        "graph": capture,
        "graph_pool_handle": lambda: (0, 1),
        "Stream": lambda device: None,
        "stream": lambda stream: nullcontext(),
        "synchronize": lambda device: None,
        "get_sync_debug_mode": lambda: 0,
        "set_sync_debug_mode": set_sync_debug_mode,
    }
    for name, replacement in replacements.items():
        monkeypatch.setattr(torch.cuda, name, replacement)
    monkeypatch.setattr(RecordedGraph, "replays", 0)
