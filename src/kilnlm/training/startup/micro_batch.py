"""A trial of the micro batch on the real model, so that running out of memory is met before step 1."""

import gc
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from kilnlm.data.sampling.prefetch import even_micro_batch_size
from kilnlm.kernels import loss_chunk_size
from kilnlm.runtime import devices
from kilnlm.runtime.arithmetic import ceil_div
from kilnlm.runtime.errors import UserError
from kilnlm.training.engine import Engine
from kilnlm.training.parallel import to_local
from kilnlm.training.startup.attention_memory import attention_memory

USABLE_MEMORY_FRACTION = 0.85
_BACKWARD_OVERHEAD = 1.5  # at worst, a backward pass needs half as much again as the forward pass saves
_SHORT_SEQ_LEN = 8
_COPIES_OF_LARGEST_WEIGHT = 4  # it and its gradient unsharded, and the optimizer's working copies
_COPIES_OF_LOGITS = 3  # at worst the logits, their log-softmax and their gradient are all float32
_MAX_MPS_TENSOR_BYTES = 2**32 - 1  # some of Metal's operations abort the process on a larger one


class RebuildWithMicroBatch(Exception):
    """Raised on every rank, where a sharded model ran out of memory: FSDP cannot go on from half a pass."""

    def __init__(self, size: int) -> None:
        self.size = size


def fitting_micro_batch_size(engine: Engine) -> int:
    """The config's micro batch size, or a smaller one where that does not fit on some rank."""
    train, world = engine.config.train, engine.world
    sequences_per_rank = ceil_div(train.batch_size, world.size)
    size = wanted = min(train.micro_batch_size, sequences_per_rank)
    with _free_to_fail_alone(engine):
        if size > 1:
            size = min(size, *world.all_gather(_extrapolated_size(engine)))
        while not _fits(engine, size, train.seq_len):
            if size == 1:
                raise _nothing_fits(engine)
            size = even_micro_batch_size(sequences_per_rank, size // 2)
            if engine.layout.shards > 1:
                raise RebuildWithMicroBatch(size)
    return train.micro_batch_size if size == wanted else even_micro_batch_size(sequences_per_rank, size)


def _free_to_fail_alone(engine: Engine) -> AbstractContextManager[None]:
    """A rank that ran out of memory would leave the others waiting in FSDP's next collective."""
    if engine.layout.shards == 1:
        return nullcontext()
    from kilnlm.training.startup.isolated_shards import isolated_shards  # importing FSDP takes a second

    return isolated_shards(engine)


def _nothing_fits(engine: Engine) -> UserError:
    return UserError(
        f"A micro batch of 1 x {engine.config.train.seq_len} tokens does not fit in memory. Lower train.seq_len, "
        "turn on activation checkpointing with --train.recompute, shard over more devices, or choose a smaller model."
    )


def _extrapolated_size(engine: Engine) -> int:
    """From one sequence. Simply trying is unsafe: Linux kills the process, and macOS and Windows swap."""
    model, train, world = engine.model, engine.config.train, engine.world
    per_sequence = _saved_bytes_per_sequence(engine)
    attention = attention_memory(model, engine.config, devices.fast_precision(world.device))
    if train.recompute or model.recomputes:  # the block that is being recomputed saves its activations too
        per_block, _ = model.activations_per_token(train.seq_len, lean=False)
        value_bytes = devices.DTYPES[train.precision].itemsize
        per_sequence += train.seq_len * (value_bytes * per_block + attention.working)

    free_bytes = devices.free_memory(world.device, world.local_size)
    if world.device.type == "cuda":  # where a failed allocation is only an error, the trial itself decides
        return max(1, int(free_bytes / max(per_sequence, 1)))
    room = USABLE_MEMORY_FRACTION * free_bytes - _unallocated_bytes(engine)
    size = room / max(per_sequence * _BACKWARD_OVERHEAD, 1)
    if world.device.type == "mps":
        size = min(size, _MAX_MPS_TENSOR_BYTES / max(train.seq_len * attention.matrix, 1))
    return max(1, int(size))


def _unallocated_bytes(engine: Engine) -> int:
    """What a step needs beside its activations: the gradients, working copies, and a chunk of logits."""
    train, vocab_size = engine.config.train, engine.model.vocab_size
    gradient_copies = 2 if engine.layout.replicas > 1 else 1  # DDP's buckets are a copy
    largest_weight = max(weight.numel() for weight in engine.optimizer.parameters.values())
    chunk_size = min(loss_chunk_size(vocab_size, engine.world.device.type), train.batch_size * train.seq_len)
    values = _COPIES_OF_LARGEST_WEIGHT * largest_weight + _COPIES_OF_LOGITS * chunk_size * vocab_size
    return gradient_copies * _gradient_bytes(engine) + torch.float32.itemsize * values


def _gradient_bytes(engine: Engine) -> int:
    return sum(to_local(weight).nbytes for weight in engine.optimizer.parameters.values())


def _saved_bytes_per_sequence(engine: Engine) -> float:
    """At the full length, as attention's memory may be quadratic. A short pass tells what the weights account for."""
    seq_len = engine.config.train.seq_len
    short = min(_SHORT_SEQ_LEN, seq_len // 2)
    fixed_bytes = _saved_bytes(engine, short) if short else 0
    return (_saved_bytes(engine, seq_len) - fixed_bytes) * seq_len / (seq_len - short)


def _saved_bytes(engine: Engine, seq_len: int) -> int:
    """What the forward pass of one sequence saves for the backward pass."""
    # Keyed by the storage and not by its address: FSDP frees each block's weights, and activations take their place.
    sizes: dict[StorageWeakRef, int] = {}

    def record(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        sizes[StorageWeakRef(storage)] = storage.nbytes()
        return tensor.detach()  # the tensor itself would make a cycle, which outlives a failed pass

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        if not _fits(engine, 1, seq_len):
            raise _nothing_fits(engine)
    return sum(sizes.values())


def _fits(engine: Engine, batch_size: int, seq_len: int) -> bool:
    """On every rank."""
    world, fits = engine.world, True
    try:
        _run_as_in_a_step(engine, batch_size, seq_len)
    except (RuntimeError, MemoryError) as error:
        if not devices.is_out_of_memory(error):
            raise
        fits = False
    if not fits:
        gc.collect()  # outside the handler, whose traceback holds the activations
        devices.empty_cache(world.device)
    return all(world.all_gather(fits))


def _run_as_in_a_step(engine: Engine, batch_size: int, seq_len: int) -> None:
    """A step's later micro batches run beside the gradients of its first, and under DDP beside its buckets."""
    world = engine.world
    accumulates = batch_size * world.size < engine.config.train.batch_size
    gradient_copies = accumulates + (engine.layout.replicas > 1)
    ballast = torch.empty(gradient_copies * _gradient_bytes(engine), dtype=torch.uint8, device=world.device)
    engine.dry_run(batch_size, seq_len)
    del ballast
