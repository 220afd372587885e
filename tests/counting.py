"""A `torch.compile` backend that counts its graphs, and can be made to fail."""

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func


class CountingBackend:
    def __init__(self, monkeypatch):
        """From here on every `torch.compile` uses it."""
        self.graphs = []
        """The shapes of each graph's inputs."""
        self.calls = 0
        self.fails = None
        """Called with "forward" or "backward" as each is compiled. By default neither is: the graph just runs."""
        compile_with = torch.compile
        monkeypatch.setattr(torch, "compile", lambda *args, **keys: compile_with(*args, backend=self, **keys))
        torch.compiler.reset()

    def __call__(self, graph, inputs):
        values = [node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder")]
        self.graphs.append([tuple(value.shape) for value in values if torch.is_tensor(value)])
        run = graph
        if self.fails:
            compilers = {"fw_compiler": self.compiler("forward"), "bw_compiler": self.compiler("backward")}
            run = aot_autograd(**compilers)(graph, inputs)

        def counted(*args):
            self.calls += 1
            return run(*args)

        return counted

    def compiler(self, half):
        def compile_half(graph, inputs):
            self.fails(half)
            return make_boxed_func(graph)

        return compile_half

    def dynamic_shapes(self):
        return [shape for graph in self.graphs for shape in graph if not all(type(n) is int for n in shape)]


def failing(in_half, message="no luck"):
    def fails(half):
        if half == in_half:
            raise RuntimeError(message)

    return fails
