"""DDP, FSDP2, HSDP and activation checkpointing, applied to a plain model from outside."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from kilnlm.models.protocol import LanguageModel, count_parameters
from kilnlm.runtime import notices
from kilnlm.runtime.arithmetic import ceil_div
from kilnlm.runtime.devices import DTYPES, free_memory
from kilnlm.runtime.distributed import World
from kilnlm.runtime.system.host import keep_freed_buffers

_GATHERED_MEMORY_FRACTION = 0.5  # of what is free; the rest is for an evaluation's activations


def _is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")  # importing DTensor to ask would slow every start


def to_local(tensor: Tensor) -> Tensor:
    """This rank's storage of a tensor, sharded or not."""
    tensor = tensor.detach()
    return tensor.to_local() if _is_sharded(tensor) else tensor  # type: ignore[attr-defined]


@dataclass(frozen=True)
class ParallelLayout:
    """Each run of `shards` consecutive ranks holds one replica of the model, split along each tensor's rows.

    One shard is DDP, one replica is FSDP, and several of each is HSDP.
    """

    world: World
    shards: int = 1

    @property
    def replicas(self) -> int:
        return self.world.size // self.shards

    def replica_of(self, rank: int) -> int:
        return rank // self.shards

    def shard_rows(self, row_count: int, rank: int) -> range:
        """The rows that `rank` holds. FSDP2 splits as `torch.chunk` does, so the last shards may be short."""
        rows_per_shard = ceil_div(row_count, self.shards)
        start = rank % self.shards * rows_per_shard
        return range(row_count)[start : start + rows_per_shard]

    def local_shard(self, tensor: Tensor) -> tuple[range | None, Tensor]:
        """The rows of `tensor` that this rank holds (None for all), and their storage."""
        rows = self.shard_rows(len(tensor), self.world.rank) if _is_sharded(tensor) else None
        return rows, to_local(tensor)

    def shard_or_move_fn(self, precision: str) -> Callable[[nn.Module], object]:
        """A function that moves or shards a block, and at last the whole model, onto the device."""
        device = self.world.device
        if self.shards == 1:
            return lambda module: module.to(device)
        if device.type == "cpu":  # all-gathered weights come and go, and would fragment the heap
            keep_freed_buffers(up_to=1 << 20)
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        # Inputs are not cast, as RoPE's angles are among them.
        policy = MixedPrecisionPolicy(
            DTYPES[precision], reduce_dtype=torch.float32, cast_forward_inputs=False
        )
        return partial(fully_shard, mesh=self._device_mesh, mp_policy=policy)

    @cached_property
    def _device_mesh(self) -> Any:
        """From groups of our own, as those of `init_device_mesh` would have torch's default timeout."""
        from torch.distributed.device_mesh import DeviceMesh

        world = self.world
        if self.replicas == 1:
            assert dist.group.WORLD is not None
            return DeviceMesh.from_group(dist.group.WORLD, world.device.type, mesh_dim_names=("shard",))
        ranks = torch.arange(world.size).view(self.replicas, self.shards)
        groups = []
        for members in (ranks.T, ranks):
            my_group, _ = dist.new_subgroups_by_enumeration(members.tolist(), timeout=world.timeout)
            groups.append(my_group)
        return DeviceMesh.from_group(groups, world.device.type, ranks, mesh_dim_names=("replicate", "shard"))

    @contextmanager
    def keeping_gathered(self, model: LanguageModel, precision: str) -> Iterator[None]:
        """For forward passes alone: all-gather each block once, where FSDP would for every pass and token.

        As many blocks stay whole as every rank has room for.
        """
        blocks: list[Any] = model.blocks() if self.shards > 1 else []
        kept = blocks[: self._blocks_that_fit(blocks, precision)] if blocks else []
        if len(kept) < len(blocks):
            notices.note(
                "The whole model does not fit on one device, so a sample all-gathers part of it for each token. "
                "To spend less time on that, lower log.sample_tokens or give fewer log.prompts."
            )
        for block in kept:
            block.set_reshard_after_forward(False, recurse=False)
        yield
        for block in kept:
            block.set_reshard_after_forward(True, recurse=False)
            block.reshard()

    def _blocks_that_fit(self, blocks: list[nn.Module], precision: str) -> int:
        room = _GATHERED_MEMORY_FRACTION * free_memory(self.world.device, self.world.local_size)
        sizes = [count_parameters(block) * DTYPES[precision].itemsize for block in blocks]
        count = sum(total <= room for total in accumulate(sizes))
        return min(self.world.all_gather(count))

    def replicate(self, model: LanguageModel) -> nn.Module:
        """The module to call in a training step: under DDP a wrapper, and otherwise the model itself."""
        if self.shards > 1 or self.world.size == 1:
            return model
        return nn.parallel.DistributedDataParallel(
            model,
            broadcast_buffers=False,
            init_sync=False,  # every rank has built or loaded the same weights
            gradient_as_bucket_view=True,
            find_unused_parameters=any(model.may_idle(name) for name, _ in model.named_parameters()),
        )

    @contextmanager
    def gradient_sync(self, module: Any, enabled: bool) -> Iterator[None]:
        """Replicas all-reduce only in the last micro batch. Shards always reduce-scatter, to stay shards."""
        if self.shards > 1 and self.replicas > 1:
            module.set_requires_all_reduce(enabled)
        if not enabled and isinstance(module, nn.parallel.DistributedDataParallel):
            with module.no_sync():
                yield
        else:
            yield


def apply_activation_checkpointing(model: LanguageModel) -> None:
    """Activation (gradient) checkpointing: keep each block's input alone, and recompute the rest from it."""
    from torch.utils.checkpoint import checkpoint

    def checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        return checkpoint(forward, *args, use_reentrant=False, **kwargs)

    for block in model.blocks():
        block.forward = partial(checkpointed, block.forward)
