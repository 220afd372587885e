"""Checks before step 1, on any architecture: it is causal, its loss is the right one, and all of it learns."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from kilnlm.data.sampling.batch import Batch
from kilnlm.models.protocol import CROSS_ENTROPY_SUM, model_arguments
from kilnlm.runtime import console, devices, notices
from kilnlm.runtime.accelerators import sdpa
from kilnlm.runtime.errors import UserError
from kilnlm.training.engine import Engine
from kilnlm.training.parallel import to_local

Ids = NDArray[np.int64]

_SEQ_LEN = 40
_MIN_SEQ_LEN_TO_JUDGE_LOSS = 9  # on fewer targets, a low loss may be luck
# The initial loss, in multiples of ln(vocab_size) + 1 or + 2, which leaves room for tiny vocabularies.
_WARN_ABOVE = 2
_REFUSE_ABOVE = 10
_MAX_GAP_RATIO = 2  # loose, as a model with dropout may draw other masks when it has targets
_MIN_AUXILIARY_NATS = 0.005  # per target
_CONSTANT_RANGE = 1e-3
# A change in a logit counts as a leak above this fraction of the largest change.
_FP32_TOLERANCE = 1e-3
_LOW_PRECISION_TOLERANCE = 3e-2  # also for a GPU's TF32


def preflight(engine: Engine) -> None:
    """On every rank. Leaves the model as it was."""
    probe = _Probe(engine)
    with engine.restoring_gradients_and_buffers(), sdpa.for_any_shape(engine.world.device):
        with torch.no_grad():
            _check_initial_loss(probe)
        with perturbing_constant_weights(engine):
            with torch.no_grad():
                logits = probe.logits(probe.ids)
                _check_causal(probe, logits)
                if engine.config.data.mask_documents:
                    _check_documents_are_masked(probe)
                _check_loss_matches_logits(probe, logits)
            _check_gradients_reach_all(probe)


class _Probe:
    """The model as a training step runs it, dropout included, on one sequence of random ids."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.vocab_size = engine.model.vocab_size
        self.seq_len = min(_SEQ_LEN, engine.config.train.seq_len)
        shape = (2, 1, self.seq_len)
        self.ids, self.targets = np.random.RandomState(0).randint(self.vocab_size, size=shape, dtype=np.int64)
        self.gives_cross_entropy = False
        is_exact = engine.precision == "fp32" and engine.world.device.type == "cpu"
        self._tolerance = _FP32_TOLERANCE if is_exact else _LOW_PRECISION_TOLERANCE

    def logits(self, ids: Ids, documents: Ids | None = None) -> Tensor:
        return self._output("logits", (1, self.seq_len, self.vocab_size), ids, None, documents)

    def loss(self, targets: Ids) -> Tensor:
        return self._output("loss", (), self.ids, targets, None)

    def _output(
        self, name: str, shape: tuple[int, ...], ids: Ids, targets: Ids | None, documents: Ids | None
    ) -> Tensor:
        device = self.engine.world.device
        batch = Batch(ids, ids if targets is None else targets, np.array([self.seq_len]), documents)
        arguments = model_arguments(batch, device)
        if targets is None:
            arguments["targets"] = None
        devices.seed_dropout(device, 0)
        with devices.autocast(device, self.engine.precision):
            output = self.engine.model(**arguments)
        self.gives_cross_entropy = CROSS_ENTROPY_SUM in getattr(output, "metrics", {})
        value = getattr(output, name, None)
        found = tuple(value.shape) if isinstance(value, Tensor) else value
        if not isinstance(value, Tensor) or found != shape:
            raise UserError(
                f"The model should return an Output whose {name} has the shape {shape}, but gave {found}. "
                "Fix its forward."
            )
        return value.float()

    def leaks(self, logits: Tensor, changed: slice, watched: slice, documents: Ids | None = None) -> bool:
        """Whether other ids in one part of the sequence move the logits of another, beyond rounding."""
        ids = self.ids.copy()
        ids[:, changed] = (ids[:, changed] + 1) % self.vocab_size
        differences = (self.logits(ids, documents) - logits).abs()
        return bool(differences[:, watched].max() > self._tolerance * differences.max() + 1e-6)


@contextmanager
def perturbing_constant_weights(engine: Engine) -> Iterator[None]:
    """Noise on the tensors that start at one value, as a zero-initialised projection would hide what feeds it."""
    engine.reshard()
    # Seeded by the shard, so that all replicas get the same noise.
    generator = torch.Generator().manual_seed(engine.world.rank % engine.layout.shards)
    originals: list[tuple[Tensor, Tensor]] = []
    for parameter in engine.optimizer.parameters.values():
        shard = to_local(parameter)
        if shard.numel() == 0:
            continue
        low, high = torch.aminmax(shard)
        if high - low < _CONSTANT_RANGE:
            is_constant = low == high  # then one value restores it, and no copy is needed
            originals.append((shard, low.clone() if is_constant else shard.clone()))
            fan_in = math.prod(parameter.shape[1:])
            std = 0.5 / math.sqrt(fan_in) if parameter.ndim > 1 else 0.1
            shard.add_(torch.randn(shard.shape, generator=generator).to(shard.device), alpha=std)
    try:
        yield
    finally:
        for shard, original in originals:
            shard.copy_(original)
        engine.reshard()


def _check_initial_loss(probe: _Probe) -> None:
    """On random targets no causal model beats ln(vocab_size), and a well initialised one is near it."""
    loss = probe.loss(probe.targets).item() / probe.seq_len
    if math.isfinite(loss) and probe.engine.may_be_pretrained:
        return
    uniform = math.log(probe.vocab_size)
    finding = f"The initial loss on random ids is {loss:.3g}, where a uniform prediction gives {uniform:.3g}."
    if loss < uniform / 2 and probe.seq_len >= _MIN_SEQ_LEN_TO_JUDGE_LOSS:
        raise UserError(
            f"{finding} The model must return the sum over its targets, and must not look at them."
        )
    if math.isnan(loss) or loss >= _REFUSE_ABOVE * (uniform + 2):
        raise UserError(f"{finding} Start the output head with smaller weights, or raise train.precision.")
    if loss > _WARN_ABOVE * (uniform + 1):
        console.warn(f"{finding} A smaller initialisation of the output head would learn sooner.")


def _check_causal(probe: _Probe, logits: Tensor) -> None:
    for cut in sorted({1, probe.seq_len // 2 + 1, probe.seq_len - 1}):
        if 0 < cut < probe.seq_len and probe.leaks(logits, changed=slice(cut, None), watched=slice(cut)):
            raise UserError(
                f"The model is not causal: the tokens from position {cut} on change the logits before it. It would "
                "learn to read its answers. Fix its mask or its padding, or choose a decoder."
            )


def _check_documents_are_masked(probe: _Probe) -> None:
    half = probe.seq_len // 2
    if half == 0:
        return
    documents = (np.arange(probe.seq_len)[None] >= half).astype(np.int64)
    logits = probe.logits(probe.ids, documents)
    if probe.leaks(logits, changed=slice(half), watched=slice(half, None), documents=documents):
        raise UserError("This model lets one document change the next. Leave out data.mask_documents.")


def _check_loss_matches_logits(probe: _Probe, logits: Tensor) -> None:
    """Compares the loss on the least and the most likely ids: auxiliary terms cancel, and a second shift does not."""
    best, worst = logits.argmax(-1), logits.argmin(-1)
    own_best_loss = probe.loss(best.cpu().numpy()).item()
    own_gap = probe.loss(worst.cpu().numpy()).item() - own_best_loss
    best_loss = F.cross_entropy(logits[0], best[0], reduction="sum").item()
    worst_loss = F.cross_entropy(logits[0], worst[0], reduction="sum").item()
    ratio = (own_gap + 1e-6) / (worst_loss - best_loss + 1e-6)
    if not 1 / _MAX_GAP_RATIO < ratio < _MAX_GAP_RATIO:
        raise UserError(
            "The model's loss is not the summed cross-entropy of its logits. "
            "The targets are shifted already: score position t against targets[t]."
        )
    has_same_logits = abs(ratio - 1) < _FP32_TOLERANCE  # other dropout masks would move the loss too
    auxiliary = abs(own_best_loss - best_loss) / probe.seq_len
    if has_same_logits and auxiliary > _MIN_AUXILIARY_NATS and not probe.gives_cross_entropy:
        notices.note(
            "The model's loss has terms beside the cross-entropy, which the logged training loss includes. "
            f"To log them apart, return the cross-entropy alone as metrics[{CROSS_ENTROPY_SUM!r}]."
        )


def _check_gradients_reach_all(probe: _Probe) -> None:
    engine = probe.engine
    loss = probe.loss(probe.targets)
    if loss.requires_grad:
        loss.backward()
    parameters = engine.optimizer.parameters.items()
    unreached = [
        name for name, weight in parameters if weight.grad is None and not engine.model.may_idle(name)
    ]
    if unreached:
        more = f" and {len(unreached) - 1} more" if len(unreached) > 1 else ""
        raise UserError(
            f"No gradient reaches {unreached[0]}{more}, so that would never learn. "
            "Use it in the forward pass, remove it, or turn off its requires_grad."
        )
