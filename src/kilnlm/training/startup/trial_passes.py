"""One forward and backward pass on a small batch: as training runs it, or on the plain float32 path."""

import gc
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor, nn

from kilnlm.data.sampling.batch import IGNORE_INDEX, Batch
from kilnlm.kernels import plain_path
from kilnlm.models.build import build_on_meta
from kilnlm.models.protocol import model_arguments
from kilnlm.runtime import devices
from kilnlm.runtime.accelerators.tf32 import without_tf32
from kilnlm.training.engine import Engine
from kilnlm.training.parallel import apply_activation_checkpointing, to_local
from kilnlm.training.startup.gradient_sketch import PassSketch, sketch

_SEQUENCES = 2
_DOCUMENTS_PER_SEQUENCE = 3
_ACTIVATION_NOISE = 2**-8  # relative: about twice the RMS of bf16's rounding


@contextmanager
def plain_arithmetic() -> Iterator[None]:
    """Math attention, and no TF32."""
    from torch.nn.attention import SDPBackend, sdpa_kernel

    with sdpa_kernel(SDPBackend.MATH), without_tf32():
        yield


def random_batch(engine: Engine, seq_len: int, seed: int) -> Batch:
    sequences = engine.graphs.shapes[-1][0] if engine.graphs.shapes else engine.config.train.micro_batch_size
    shape = (min(_SEQUENCES, sequences), seq_len)
    random = np.random.RandomState(seed)
    inputs, targets = random.randint(engine.model.vocab_size, size=(2, *shape), dtype=np.int64)
    documents = None
    if engine.config.data.mask_documents:
        documents = np.sort(random.randint(_DOCUMENTS_PER_SEQUENCE, size=shape, dtype=np.int64))
    return Batch(inputs, targets, np.full(len(inputs), seq_len), documents)


def fast_pass(engine: Engine, batch: Batch, backward_scale: float) -> PassSketch:
    if engine.graphs.shapes:  # any other shape would run eagerly
        batch = _padded(batch, *engine.graphs.shapes[-1])
    devices.seed_dropout(engine.world.device, 0)
    loss = engine.backward_micro_batch(engine.with_candidates(batch), backward_scale).loss
    assert loss is not None
    return _sketch_pass(engine, loss, backward_scale)


def plain_pass(engine: Engine, batch: Batch, noisy: bool = False) -> PassSketch:
    """`noisy` changes all that an honest fast path may change: the rounding, the dropout masks and the padding."""
    if engine.layout.shards == 1 or engine.precision == "fp32":
        return _sketch_pass(engine, _plain_backward(engine, engine.model, batch, noisy), 1)
    twin, sketches = _float32_twin(engine)
    loss = _plain_backward(engine, twin, batch, noisy)
    del twin
    gc.collect()  # FSDP's reference cycles hold its weights
    return PassSketch(loss.item(), sketches.cpu())


def _plain_backward(engine: Engine, model: nn.Module, batch: Batch, noisy: bool) -> Tensor:
    train, device = engine.config.train, engine.world.device
    with plain_arithmetic(), plain_path(model), ExitStack() as stack:
        if engine.graphs.shapes and train.compile:
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        if noisy:
            for module in model.modules():
                stack.enter_context(module.register_forward_hook(_add_noise))
        if noisy and engine.graphs.shapes:
            sequences, seq_len = batch.inputs.shape
            batch = _padded(batch, sequences, min(2 * seq_len, train.seq_len))
        devices.seed_dropout(device, 2 if noisy else 1)
        loss = model(**model_arguments(engine.with_candidates(batch), device)).loss
        loss.backward()
    return loss.detach()


def _padded(batch: Batch, sequences: int, seq_len: int) -> Batch:
    """Its sequences go first and last, so that they fall in different chunks of the loss."""
    count, length = batch.inputs.shape
    rows = np.linspace(0, sequences - 1, count).astype(int)

    def pad(array: NDArray[np.int64], filler: ArrayLike) -> NDArray[np.int64]:
        padded = np.resize(np.asarray(filler, np.int64), (sequences, seq_len))
        padded[rows, :length] = array
        return padded

    lengths = np.zeros(sequences, np.int64)
    lengths[rows] = length
    documents = None if batch.documents is None else pad(batch.documents, _DOCUMENTS_PER_SEQUENCE)
    inputs = pad(batch.inputs, batch.inputs)  # varied, as the balancing loss of an MoE counts padding too
    return Batch(inputs, pad(batch.targets, IGNORE_INDEX), lengths, documents)


def _sketch_pass(engine: Engine, loss: Tensor, backward_scale: float) -> PassSketch:
    gradients = engine.optimizer.local_gradients().values()
    sketches = torch.stack([sketch(gradient.to_dense()) for gradient in gradients])
    return PassSketch(loss.item(), sketches.cpu() / backward_scale)


def _add_noise(module: nn.Module, inputs: Any, output: Any) -> Any:
    if not (isinstance(output, Tensor) and output.is_floating_point() and output.ndim):
        return output
    return output * (1 + _ACTIVATION_NOISE * torch.randn_like(output))


def _float32_twin(engine: Engine) -> tuple[nn.Module, Tensor]:
    """FSDP gathers the model's weights in half precision, so the plain path needs a copy that is sharded anew.

    Also returns the sketches that its backward pass will fill. Each gradient is dropped once it is sketched, so
    the copy takes only the memory that is kept for the model's own gradients.
    """
    model = engine.model
    twin = build_on_meta(engine.config.model)  # initialising a large model on the host would take minutes
    shard = engine.layout.shard_or_move_fn("fp32")
    for unit in (*twin.blocks(), twin):
        shard(unit)
    twin.to_empty(device=engine.world.device).train(model.training)
    if not twin.recomputes:
        apply_activation_checkpointing(twin)
    originals = [*model.parameters(), *model.buffers()]
    for copy, original in zip([*twin.parameters(), *twin.buffers()], originals, strict=True):
        to_local(copy).copy_(to_local(original))

    def take_gradient(row: Tensor, parameter: Tensor) -> None:
        if parameter.grad is not None:
            row += sketch(parameter.grad)
            parameter.grad = None

    names = engine.optimizer.parameters
    sketches = torch.stack([sketch(parameter) for parameter in names.values()]).zero_()
    for name, row in zip(names, sketches, strict=True):
        twin.get_parameter(name).register_post_accumulate_grad_hook(partial(take_gradient, row))
    return twin, sketches
