"""Accuracy by distance on the copy task (`eval.by_distance`).

A sequence holds n tokens and then repeats them, and only the repeat is scored. Each of its n targets thus lies
n positions after the token that it copies, so the number of targets is the distance.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kilnlm.data.sampling.batch import IGNORE_INDEX, Batch
from kilnlm.models.protocol import LanguageModel, model_arguments
from kilnlm.runtime.accelerators import sdpa
from kilnlm.runtime.distributed import World


class RecallAccuracy:
    def __init__(self, model: LanguageModel, world: World) -> None:
        self._model = model
        self._world = world
        self._counts = torch.zeros(0, 2, dtype=torch.int64, device=world.device)
        """For each sequence: its targets, and how many of them were predicted correctly."""

    def add(self, batch: Batch) -> None:
        arguments = model_arguments(batch, self._world.device)
        targets = arguments["targets"]
        with sdpa.for_any_shape(self._world.device):
            predictions = self._model(**arguments | {"targets": None}).logits.argmax(-1)
        counts = torch.stack([(targets != IGNORE_INDEX).sum(1), (predictions == targets).sum(1)], 1)
        self._counts = torch.cat([self._counts, counts])

    def compute(self) -> dict[str, Any]:
        """The metrics over all ranks."""
        gathered = [pair for counts in self._world.all_gather(self._counts.tolist()) for pair in counts]
        counts = np.array(gathered, np.int64).reshape(-1, 2)
        counts = counts[counts[:, 0] > 0]
        distances = counts[:, 0]

        metrics: dict[str, Any] = _accuracies(counts)
        if self._model.reach is not None:
            # Past the attention's receptive field, only a memory can do better than chance.
            for name, value in _accuracies(counts[distances > self._model.reach]).items():
                metrics[f"{name}_beyond_reach"] = value
        metrics["by_distance"] = {
            str(distance): _accuracies(counts[distances == distance]) for distance in np.unique(distances)
        }
        return metrics


def _accuracies(counts: NDArray[np.int64]) -> dict[str, float]:
    """The fraction of the tokens that are correct, and of the sequences that are correct throughout."""
    if len(counts) == 0:
        return {}
    targets, correct = counts.T
    return {
        "accuracy": float(correct.sum() / targets.sum()),
        "exact_match": float(np.mean(correct == targets)),
    }
