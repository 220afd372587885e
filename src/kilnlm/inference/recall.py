"""Accuracy by distance, for rows that repeat themselves: n counted targets each lie n places behind."""

from typing import Any

import numpy as np
import torch

from kilnlm.data.sampling.batch import IGNORE_INDEX, Batch
from kilnlm.models.protocol import LanguageModel, model_arguments
from kilnlm.runtime.distributed import World


class Recall:
    def __init__(self, model: LanguageModel, world: World) -> None:
        self._model, self._world = model, world
        self._rows: list[tuple[int, int]] = []

    def add(self, batch: Batch) -> None:
        logits = self._model(**model_arguments(batch, self._world.device) | {"targets": None}).logits
        right = torch.argmax(logits, -1).cpu().numpy() == batch.targets
        self._rows += zip((batch.targets != IGNORE_INDEX).sum(1).tolist(), right.sum(1).tolist(), strict=True)

    def figures(self) -> dict[str, Any]:
        """Over all ranks. Past the attention's reach, only a memory can do better than chance."""
        rows = np.array(
            [row for rows in self._world.all_gather(self._rows) for row in rows if row[0]]
        ).reshape(-1, 2)
        distances, reach = rows[:, 0], self._model.reach

        def scored(chosen: Any, suffix: str = "") -> dict[str, float]:
            counted, right = rows[chosen].T
            shares = {
                "accuracy": right.sum() / max(counted.sum(), 1),
                "exact_match": np.sum(right == counted) / max(len(right), 1),
            }
            return {name + suffix: float(share) for name, share in shares.items() if len(counted)}

        beyond = scored(distances > reach, "_beyond_reach") if reach is not None else {}
        by_distance = {str(n): scored(distances == n) for n in np.unique(distances)}
        return scored(distances > 0) | beyond | {"by_distance": by_distance}
