"""The largest micro batch that fits, found by trial before the run."""

import gc

import torch
from torch import Tensor

from kilnlm.kernels.interface import loss_chunk_size
from kilnlm.runtime import devices
from kilnlm.runtime.errors import UserError
from kilnlm.training.engine import Engine
from kilnlm.training.parallel import local

# Past these, a larger micro batch costs memory and gains no speed.
ENOUGH_TOKENS = {"cpu": 4096, "mps": 16384, "cuda": 131072}
_WORKING_ROOM = 1.5  # a backward pass needs about half as much again as the forward pass keeps


def _bytes_kept(engine: Engine, rows: int, length: int) -> int:
    kept: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        kept[storage.data_ptr()] = storage.nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        engine.trial(rows, length)
    return sum(kept.values())


def _estimate(engine: Engine, length: int) -> int:
    """A host that runs out of memory kills the process, and a sharded trial that fails cannot be tried again."""
    weights = list(engine.optimizer.parameters.values())
    # Not there yet: the gradients, DDP's buckets, and the largest tensors whole and in working copies.
    coming = sum(local(weight).nbytes for weight in weights) * (2 if engine.layout.replicas > 1 else 1)
    coming += 16 * max(weight.numel() for weight in weights)
    room = 0.85 * devices.free_memory(engine.world.device, engine.world.local_size) - coming
    short, model = min(length, 64), engine.model
    row = (_bytes_kept(engine, 2, short) - _bytes_kept(engine, 1, short)) * length / short
    if engine.config.train.recompute or model.recomputes:  # the block being computed again is not among those
        row += 4 * length * model.activations_per_token(length, lean=False)[0]
    room -= (
        12
        * min(
            loss_chunk_size(model.vocab_size, engine.world.device.type),
            (engine.config.train.batch_size or 1) * length,
        )
        * model.vocab_size
    )
    return max(1, int(room / max(row * _WORKING_ROOM, 1)))


def _fits(engine: Engine, rows: int, length: int) -> bool:
    try:
        engine.trial(rows, length)
        return True
    except (RuntimeError, MemoryError) as error:
        if not devices.is_out_of_memory(error):
            raise
    gc.collect()
    if engine.world.device.type == "cuda":
        torch.cuda.empty_cache()
    return False


def find_micro_batch(engine: Engine) -> int:
    train, world = engine.config.train, engine.world
    length, share = train.seq_len or 1, -(-(train.batch_size or 1) // world.size)
    size = max(1, min(share, ENOUGH_TOKENS[world.device.type] // length))
    if size > 1:
        size = min(size, *world.all_gather(_estimate(engine, length)))
    while not all(world.all_gather(_fits(engine, size, length))):
        if size == 1 or engine.layout.shards > 1:
            raise UserError(
                f"A step of {size} x {length} tokens does not fit in memory. Lower train.micro_batch_size or "
                "train.seq_len, set --train.recompute, shard over more devices, or choose a smaller model."
            )
        size //= 2
    return -(-share // -(-share // size))  # the same number of micro batches, evenly filled
