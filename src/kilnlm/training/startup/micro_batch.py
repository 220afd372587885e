"""A trial of the micro batch on the real model, so that running out of memory is met before step 1."""

import gc

import torch
from torch import Tensor

from kilnlm.data.sampling.prefetch import even_micro_batch_size
from kilnlm.kernels import loss_chunk_size
from kilnlm.runtime import devices
from kilnlm.runtime.arithmetic import ceil_div
from kilnlm.runtime.errors import UserError
from kilnlm.training.engine import Engine
from kilnlm.training.parallel import to_local

USABLE_MEMORY_FRACTION = 0.85
_BACKWARD_OVERHEAD = 1.5  # a backward pass needs about half as much again as the forward pass saves
_PROBE_SEQ_LEN = 64
_COPIES_OF_LARGEST_WEIGHT = 4  # it and its gradient unsharded, and the optimizer's working copies
_COPIES_OF_LOGITS = 3  # at worst the logits, their log-softmax and their gradient are all float32


def fitting_micro_batch_size(engine: Engine) -> int:
    """The config's micro batch size, or a smaller one where that does not fit on some rank."""
    train, world = engine.config.train, engine.world
    sequences_per_rank = ceil_div(train.batch_size, world.size)
    size = wanted = min(train.micro_batch_size, sequences_per_rank)
    if size > 1:
        size = min(size, *world.all_gather(_extrapolated_size(engine)))
    while not all(world.all_gather(_fits(engine, size))):
        if size == 1 or engine.layout.shards > 1:
            raise UserError(
                f"A micro batch of {size} x {train.seq_len} tokens does not fit in memory. Lower "
                "train.micro_batch_size or train.seq_len, turn on activation checkpointing with --train.recompute, "
                "shard over more devices, or choose a smaller model."
            )
        size //= 2
    return train.micro_batch_size if size == wanted else even_micro_batch_size(sequences_per_rank, size)


def _extrapolated_size(engine: Engine) -> int:
    """From two tiny passes. Simply trying is unsafe: a host kills the process, and FSDP cannot try again."""
    model, train, world = engine.model, engine.config.train, engine.world
    weights = list(engine.optimizer.parameters.values())
    free_bytes = USABLE_MEMORY_FRACTION * devices.free_memory(world.device, world.local_size)
    # What is not allocated yet: the gradients (twice with DDP's buckets), working copies, and a chunk of logits.
    gradient_copies = 2 if engine.layout.replicas > 1 else 1
    free_bytes -= gradient_copies * sum(to_local(weight).nbytes for weight in weights)
    free_bytes -= (
        _COPIES_OF_LARGEST_WEIGHT * torch.float32.itemsize * max(weight.numel() for weight in weights)
    )
    chunk_size = min(loss_chunk_size(model.vocab_size, world.device.type), train.batch_size * train.seq_len)
    free_bytes -= _COPIES_OF_LOGITS * torch.float32.itemsize * chunk_size * model.vocab_size

    # The difference leaves out what does not grow with the batch, such as saved weights.
    probe_len = min(train.seq_len, _PROBE_SEQ_LEN)
    per_probe_sequence = _saved_bytes(engine, 2, probe_len) - _saved_bytes(engine, 1, probe_len)
    per_sequence = per_probe_sequence * train.seq_len / probe_len
    if train.recompute or model.recomputes:  # the block that is being recomputed saves its activations too
        per_block, _ = model.activations_per_token(train.seq_len, lean=False)
        per_sequence += torch.float32.itemsize * train.seq_len * per_block
    return max(1, int(free_bytes / max(per_sequence * _BACKWARD_OVERHEAD, 1)))


def _saved_bytes(engine: Engine, batch_size: int, seq_len: int) -> int:
    """What a forward pass saves for the backward pass."""
    sizes: dict[int, int] = {}

    def record(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        sizes[storage.data_ptr()] = storage.nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        engine.dry_run(batch_size, seq_len)
    return sum(sizes.values())


def _fits(engine: Engine, batch_size: int) -> bool:
    try:
        engine.dry_run(batch_size, engine.config.train.seq_len)
        return True
    except (RuntimeError, MemoryError) as error:
        if not devices.is_out_of_memory(error):
            raise
    gc.collect()  # outside the handler, whose traceback holds the activations
    if engine.world.device.type == "cuda":
        torch.cuda.empty_cache()
    return False
