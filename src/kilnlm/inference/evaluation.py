"""Loss, perplexity and bits per byte over held-out data, on one rank or many."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from kilnlm.data.sampling.batch import IGNORE_INDEX, ValidationSet
from kilnlm.data.sampling.prefetch import micro_batches
from kilnlm.inference.recall import Recall
from kilnlm.models.protocol import LanguageModel, model_arguments
from kilnlm.runtime.distributed import World


@dataclass(frozen=True)
class Score:
    nats: float
    tokens: int
    text_bytes: float | None
    details: Mapping[str, Any] = field(default_factory=dict)
    """Further figures, as JSON values. Each is logged as `val_NAME`."""

    @property
    def loss(self) -> float:
        return self.nats / self.tokens if self.tokens else math.nan

    @property
    def perplexity(self) -> float:
        return perplexity(self.loss)

    @property
    def bits_per_byte(self) -> float | None:
        return self.nats / math.log(2) / self.text_bytes if self.text_bytes else None


def perplexity(loss: float) -> float:
    return math.inf if loss > 700 else math.exp(loss)


def overall(scores: Mapping[str, Score]) -> Score:
    sizes = [score.text_bytes for score in scores.values()]
    return Score(
        sum(score.nats for score in scores.values()),
        sum(score.tokens for score in scores.values()),
        None if None in sizes else sum(size or 0 for size in sizes),
        next(iter(scores.values())).details if len(scores) == 1 else {},
    )


@torch.no_grad()
def score(
    model: LanguageModel,
    held_out: ValidationSet,
    world: World,
    micro_batch_size: int,
    report: Callable[[float], None] = lambda done: None,
    *,
    by_distance: bool = False,
) -> Score:
    recall = Recall(model, world) if by_distance else None
    losses, tokens = [torch.zeros((), device=world.device)], 0
    for rows, padded in micro_batches(held_out.batch, range(len(held_out)), world, micro_batch_size):
        batch = padded.trimmed()
        losses.append(model(**model_arguments(batch, world.device)).loss)
        tokens += int((batch.targets != IGNORE_INDEX).sum())
        if recall:
            recall.add(batch)
        report(rows.stop / len(held_out))
    totals = torch.tensor([torch.stack(losses).cpu().double().sum().item(), tokens], dtype=torch.float64)
    nats, counted = world.all_reduce(totals).tolist()
    return Score(nats, int(counted), held_out.text_bytes(), recall.figures() if recall else {})
