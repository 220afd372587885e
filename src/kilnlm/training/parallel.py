"""How ranks share a model. Sharding, recomputation and compilation are applied to it here, from outside."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from kilnlm.config.schema import TrainConfig
from kilnlm.models.protocol import LanguageModel
from kilnlm.runtime.devices import DTYPES, keep_freed_buffers
from kilnlm.runtime.distributed import World


def local(tensor: Tensor) -> Tensor:
    """This rank's storage of a tensor, sharded or not."""
    tensor = tensor.detach()
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def shards_of(train: TrainConfig, ranks: int) -> int:
    """The ranks that share one copy of the model."""
    return {"fsdp": ranks, "hsdp": train.shard_size or 1}.get(train.parallel, 1)


@dataclass(frozen=True)
class Layout:
    """Each run of `shards` consecutive ranks holds one copy of the model, split by rows."""

    world: World
    shards: int = 1

    @classmethod
    def of(cls, train: TrainConfig, world: World) -> "Layout":
        return cls(world, shards_of(train, world.size))

    @property
    def replicas(self) -> int:
        return self.world.size // self.shards

    def rows(self, count: int, rank: int) -> range:
        """Those of `count` rows that `rank` holds."""
        each = -(-count // self.shards)
        return range(count)[rank % self.shards * each :][:each]

    def share(self, tensor: Tensor) -> tuple[range | None, Tensor]:
        """The rows of `tensor` that this rank holds (None for all), and their storage."""
        return self.rows(len(tensor), self.world.rank) if hasattr(tensor, "to_local") else None, local(tensor)

    def placer(self, precision: str) -> Callable[[nn.Module], object]:
        """Moves a block, or at last the whole model, to its place on the device."""
        device = self.world.device
        if self.shards == 1:
            return lambda unit: unit.to(device)
        if device.type == "cpu":  # gathered weights come and go, and would leave the heap full of holes
            keep_freed_buffers(up_to=1 << 20)
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        shape = (
            {"replicate": self.replicas, "shard": self.shards}
            if self.replicas > 1
            else {"shard": self.shards}
        )
        mesh = init_device_mesh(device.type, tuple(shape.values()), mesh_dim_names=tuple(shape))
        # Inputs are not cast, as RoPE's angles are among them.
        policy = MixedPrecisionPolicy(DTYPES[precision], torch.float32, cast_forward_inputs=False)
        return partial(fully_shard, mesh=mesh, mp_policy=policy)

    def replicated(self, model: LanguageModel) -> nn.Module:
        """The module to call in a training step."""
        if self.shards > 1 or self.world.size == 1:
            return model
        return nn.parallel.DistributedDataParallel(
            model,
            broadcast_buffers=False,
            init_sync=False,
            gradient_as_bucket_view=True,
            find_unused_parameters=any(model.may_idle(name) for name, _ in model.named_parameters()),
        )

    @contextmanager
    def exchanging(self, module: Any, now: bool) -> Iterator[None]:
        """Replicas exchange gradients only in the last micro batch. Shards always do, to stay shards."""
        if self.shards > 1 and self.replicas > 1:
            module.set_requires_all_reduce(now)
        if now or not isinstance(module, nn.parallel.DistributedDataParallel):
            yield
        else:
            with module.no_sync():
                yield


def recompute_blocks(model: LanguageModel) -> None:
    from torch.utils.checkpoint import checkpoint

    def recomputed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        return checkpoint(forward, *args, use_reentrant=False, **kwargs)

    for block in model.blocks():
        block.forward = partial(recomputed, block.forward)
