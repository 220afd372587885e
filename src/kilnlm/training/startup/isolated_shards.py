"""Passes of a sharded model in which no rank waits for another, so that one may fail alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.distributed.fsdp import FSDPModule
from torch.distributed.fsdp._fully_shard._fsdp_collectives import DefaultAllGather, DefaultReduceScatter

from kilnlm.training.engine import Engine


class _NoAllGather(DefaultAllGather):
    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, *_: Any, **__: Any) -> None:
        """Every rank's shard is taken to be this one's, which may itself be a part of the output."""
        output_tensor.view(-1, input_tensor.numel()).copy_(input_tensor.clone())


class _NoReduceScatter(DefaultReduceScatter):
    def __call__(self, output_tensor: Tensor, *_: Any, **__: Any) -> Any:
        output_tensor.zero_()


@contextmanager
def isolated_shards(engine: Engine) -> Iterator[None]:
    """FSDP allocates all its buffers, and sends nothing. The values that a pass computes mean nothing.

    Every rank must leave this scope the same way. After an error the engine is of no more use.
    """
    modules = [module for module in engine.model.modules() if isinstance(module, FSDPModule)]

    def connect(all_gather: DefaultAllGather, reduce_scatter: DefaultReduceScatter, all_reduce: bool) -> None:
        for module in modules:
            module.set_custom_all_gather(all_gather)
            module.set_custom_reduce_scatter(reduce_scatter)
            module.set_requires_all_reduce(all_reduce, recurse=False)

    # The zeros that HSDP holds back for its next all-reduce change no gradient.
    connect(_NoAllGather(), _NoReduceScatter(), all_reduce=False)
    yield
    connect(DefaultAllGather(), DefaultReduceScatter(), all_reduce=True)
