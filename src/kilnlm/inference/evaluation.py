"""Loss, perplexity and bits per byte over a validation set, on one rank or many."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from kilnlm.data.sampling.batch import IGNORE_INDEX, Batch, ValidationSet
from kilnlm.data.sampling.prefetch import micro_batches
from kilnlm.inference.recall import RecallAccuracy
from kilnlm.kernels.fused_loss import has_fused_loss
from kilnlm.models.cross_entropy import summed_cross_entropy
from kilnlm.models.protocol import LanguageModel, model_arguments
from kilnlm.runtime.accelerators import sdpa
from kilnlm.runtime.console import Progress
from kilnlm.runtime.distributed import World

_MAX_EXPONENT = 700  # math.exp raises OverflowError a little above 709


@dataclass(frozen=True)
class Score:
    nats: float
    """The cross-entropy, summed over the targets."""
    tokens: int
    """The number of targets."""
    text_bytes: float | None
    """The UTF-8 bytes that the targets stand for; None without a tokenizer."""
    details: Mapping[str, Any] = field(default_factory=dict)
    """Further metrics, as JSON values. Each is logged as `val_NAME`."""
    counts_in_total: bool = True

    @property
    def loss(self) -> float:
        return self.nats / self.tokens if self.tokens else math.nan

    @property
    def perplexity(self) -> float:
        return perplexity(self.loss)

    @property
    def bits_per_byte(self) -> float | None:
        """Unlike the loss, it compares across tokenizers."""
        return self.nats / math.log(2) / self.text_bytes if self.text_bytes else None


def perplexity(loss: float) -> float:
    return math.inf if loss > _MAX_EXPONENT else math.exp(loss)


def combine_scores(scores: Mapping[str, Score]) -> Score:
    """Several sources as one, each weighted by its tokens. Details do not add up, so a lone source keeps them."""
    parts = [part for part in scores.values() if part.counts_in_total]
    known_bytes = [part.text_bytes for part in parts if part.text_bytes is not None]
    return Score(
        nats=sum(part.nats for part in parts),
        tokens=sum(part.tokens for part in parts),
        text_bytes=sum(known_bytes) if len(known_bytes) == len(parts) else None,
        details=parts[0].details if len(parts) == 1 else {},
    )


def batch_cross_entropy(model: LanguageModel, batch: Batch, device: torch.device) -> Tensor:
    """Summed over the targets. It is taken from the logits, as a model's own loss may hold other terms too."""
    arguments = model_arguments(batch, device)
    with sdpa.for_any_shape(device):
        if has_fused_loss(model):  # plain cross-entropy, and it never holds all the logits
            return model(**arguments).loss
        logits = model(**arguments | {"targets": None}).logits
    return summed_cross_entropy(logits, arguments["targets"])


def total_cross_entropy(model: LanguageModel, batches: Iterable[Batch], world: World) -> tuple[float, int]:
    """The nats and the number of targets, over all batches and ranks. The host waits only after the last batch."""
    # The losses are summed on the host, as MPS has no float64. They are one tensor, and nothing else may outlive
    # its batch: malloc puts a small tensor into the freed buffer of the logits, and the next batch needs a new one.
    losses = torch.zeros(1, device=world.device)
    targets = 0
    for batch in batches:
        losses = torch.cat([losses, batch_cross_entropy(model, batch, world.device)[None]])
        targets += int((batch.targets != IGNORE_INDEX).sum())
    totals = torch.tensor([sum(losses.tolist()), targets], dtype=torch.float64)
    total_nats, total_targets = world.all_reduce(totals).tolist()
    return total_nats, int(total_targets)


@torch.no_grad()
def score(
    model: LanguageModel,
    validation_set: ValidationSet,
    world: World,
    micro_batch_size: int,
    progress: Progress | None = None,
    *,
    by_distance: bool = False,
) -> Score:
    """The ranks divide the sequences among them, and each returns the score of the whole set."""
    recall = RecallAccuracy(model, world) if by_distance else None
    sequences = range(len(validation_set))

    def batches() -> Iterator[Batch]:
        for positions, padded in micro_batches(validation_set.batch, sequences, world, micro_batch_size):
            batch = padded.trimmed()
            yield batch
            if recall:
                recall.add(batch)
            if progress:
                progress(positions.stop / len(sequences), "")

    nats, tokens = total_cross_entropy(model, batches(), world)
    details = recall.compute() if recall else {}
    return Score(nats, tokens, validation_set.text_bytes(), details)
