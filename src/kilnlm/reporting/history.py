"""A run as its files tell it, whether it is finished, running or was killed."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kilnlm.runs.folder import RunFolder, RunRecord
from kilnlm.runs.logs import Row

_STEP_METRICS = ("loss", "lr", "grad_norm", "tokens_per_second", "memory_bytes")
_VALIDATION_METRICS = ("val_loss", "val_bpb")  # with several sources, also `val_loss/SOURCE`

Series = NDArray[np.float64]
"""[points, 2]: the tokens trained on, and the metric's value there."""


@dataclass(frozen=True)
class History:
    name: str
    config: dict[str, Any]
    """By dotted key."""
    record: RunRecord
    series: dict[str, Series]
    """By metric. Only finite points are kept, and a metric that has none is absent."""
    last_metrics: Row
    evaluations: list[Row]
    """The rows of metrics that have a finite validation loss."""
    events: list[Row]
    samples: list[Row]
    finished: bool


def read_history(run: RunFolder, name: str) -> History:
    # The log may have millions of rows, so it is read once and only its numbers are kept.
    columns = ("tokens", *_STEP_METRICS)
    numbers: list[float | None] = []
    evaluations = []
    last_metrics: Row = {}
    for row in run.metrics:
        numbers.extend(map(row.get, columns))
        if "val_loss" in row:
            evaluations.append(row)
        last_metrics = row
    table = np.array(numbers, np.float64).reshape(-1, len(columns))  # None becomes NaN
    series = {metric: table[:, [0, columns.index(metric)]] for metric in _STEP_METRICS}
    series |= _validation_series(evaluations)
    finite = {metric: points[np.isfinite(points).all(axis=1)] for metric, points in series.items()}
    return History(
        name=name,
        config=run.config().values(),
        record=run.record(),
        series={metric: points for metric, points in finite.items() if len(points)},
        last_metrics=last_metrics,
        evaluations=[row for row in evaluations if row["val_loss"] is not None],
        events=list(run.events),
        samples=list(run.samples),
        finished=run.model.is_dir(),
    )


def _validation_series(evaluations: list[Row]) -> dict[str, Series]:
    points = defaultdict(list)
    for row in evaluations:
        for metric, value in row.items():
            if metric.startswith(_VALIDATION_METRICS):
                points[metric].append((row.get("tokens"), value))
    return {metric: np.array(pairs, np.float64) for metric, pairs in points.items()}
