"""Checks before step 1, on any architecture: it is causal, its loss is the right one, and all of it learns."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from kilnlm.data.sampling.batch import Batch
from kilnlm.models.protocol import model_arguments
from kilnlm.runtime import console, devices
from kilnlm.runtime.errors import UserError
from kilnlm.training.engine import Engine
from kilnlm.training.parallel import local

_LENGTH = 40


@contextmanager
def _perturbed(engine: Engine) -> Iterator[None]:
    """Noise on the tensors that start at or near one value: a projection at zero would hide what feeds it."""
    engine.reshard()
    generator = torch.Generator().manual_seed(engine.world.rank % engine.layout.shards)
    before: list[tuple[Tensor, Tensor]] = []
    for parameter in engine.optimizer.parameters.values():
        if not (tensor := local(parameter)).numel():
            continue
        low, high = torch.aminmax(tensor)
        if high - low < 1e-3:
            before.append((tensor, low.clone() if low == high else tensor.clone()))
            spread = 0.5 / math.sqrt(math.prod(parameter.shape[1:])) if parameter.ndim > 1 else 0.1
            tensor.add_(torch.randn(tensor.shape, generator=generator).to(tensor.device), alpha=spread)
    try:
        yield
    finally:
        for tensor, values in before:
            tensor.copy_(values)
        engine.reshard()


class _Probe:
    """The model as a training step runs it, dropout included, on one row of random ids."""

    def __init__(self, engine: Engine) -> None:
        self.engine, self.vocab_size = engine, engine.model.vocab_size
        self.length = min(_LENGTH, engine.config.train.seq_len or 1)
        self.ids, self.targets = np.random.RandomState(0).randint(self.vocab_size, size=(2, 1, self.length))
        self.rounding = 1e-3 if engine.precision == "fp32" and engine.world.device.type == "cpu" else 3e-2

    def call(self, ids: Any, targets: Any = None, documents: Any = None) -> Any:
        engine, device = self.engine, self.engine.world.device
        batch = Batch(ids, ids if targets is None else targets, np.array([self.length]), documents)
        arguments = model_arguments(batch, device) | ({"targets": None} if targets is None else {})
        devices.seed_dropout(device, 0)
        with devices.autocast(device, engine.precision):
            output = engine.model(**arguments)
        result = getattr(output, "logits" if targets is None else "loss", None)
        wanted = (1, self.length, self.vocab_size) if targets is None else ()
        if not torch.is_tensor(result) or result.shape != wanted:
            raise UserError(
                f"The model should return an Output whose {'logits' if wanted else 'loss'} has the shape "
                f"{wanted}, but gave {tuple(result.shape) if torch.is_tensor(result) else result}. Mend its forward."
            )
        return result.float()

    def moved(self, logits: Tensor, changed: slice, watched: slice, documents: Any = None) -> bool:
        """Whether other ids in one part of the row move the logits of another, beyond rounding."""
        ids = self.ids.copy()
        ids[:, changed] = (ids[:, changed] + 1) % self.vocab_size
        gaps = (self.call(ids, documents=documents) - logits).abs()
        return bool(gaps[:, watched].max() > self.rounding * gaps.max() + 1e-6)


def _check_first_loss(probe: _Probe) -> None:
    loss, chance = probe.call(probe.ids, probe.targets).item() / probe.length, math.log(probe.vocab_size)
    said = f"The first loss on random ids is {loss:.3g}, where guessing gives {chance:.3g}."
    if math.isfinite(loss) and probe.engine.config.model.init_from:
        return
    if loss < chance / 2 and probe.length > 8:
        raise UserError(f"{said} The model must return the sum over its targets, and must not look at them.")
    if not loss < 10 * chance + 20:
        raise UserError(f"{said} Start the output head with smaller weights, or raise train.precision.")
    if loss > 2 * chance + 2:
        console.warn(f"{said} Smaller first weights in the output head would learn sooner.")


def _check_causal(probe: _Probe, logits: Tensor) -> None:
    for cut in sorted({1, probe.length // 2 + 1, probe.length - 1} & set(range(1, probe.length))):
        if probe.moved(logits, slice(cut, None), slice(cut)):
            raise UserError(
                f"The model is not causal: the tokens from position {cut} on change the logits before it. It would "
                "learn to read its answers. Mend its mask or its padding, or choose a decoder."
            )
    if probe.engine.config.data.mask_documents and (half := probe.length // 2):
        documents = (np.arange(probe.length)[None] >= half).astype(np.int64)
        if probe.moved(probe.call(probe.ids, documents=documents), slice(half), slice(half, None), documents):
            raise UserError("This model lets one document change the next. Leave out data.mask_documents.")


def _check_loss_scores_logits(probe: _Probe, logits: Tensor) -> None:
    """The likeliest ids against the least likely: auxiliary terms cancel, and a second shift does not."""
    ends = [logits.argmax(-1), logits.argmin(-1)]
    own = [probe.call(probe.ids, targets.cpu().numpy()).item() for targets in ends]
    plain = [F.cross_entropy(logits[0], targets[0], reduction="sum").item() for targets in ends]
    # With dropout, a model may draw other masks when it has targets.
    if not 0.5 < (own[1] - own[0] + 1e-6) / (plain[1] - plain[0] + 1e-6) < 2:
        raise UserError(
            "The model's loss is not the summed cross-entropy of its logits. "
            "The targets are shifted already: score position t against targets[t]."
        )


def _check_reached(probe: _Probe) -> None:
    engine = probe.engine
    if (loss := probe.call(probe.ids, probe.targets)).requires_grad:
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


def preflight(engine: Engine) -> None:
    """On every rank. Leaves the model as it was."""
    probe = _Probe(engine)
    with engine.leaving_no_trace():
        with torch.no_grad():
            _check_first_loss(probe)
        with _perturbed(engine):
            with torch.no_grad():
                logits = probe.call(probe.ids)
                _check_causal(probe, logits)
                _check_loss_scores_logits(probe, logits)
            _check_reached(probe)
