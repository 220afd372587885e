"""A run as its files tell it, whether it is finished, running or was killed.

The files may be damaged or edited. A value of the wrong type reads as missing, here, so that no other module checks.
"""

from collections import defaultdict, deque
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from kilnlm.runs.folder import RunFolder, RunRecord
from kilnlm.runs.logs import JsonLines, Row
from kilnlm.runtime.notices import Notice

T = TypeVar("T")

_STEP_METRICS = ("loss", "lr", "grad_norm", "tokens_per_second", "memory_bytes")
_VALIDATION_METRICS = ("val_loss", "val_bpb")  # with several sources, also `val_loss/SOURCE`
_LOAD_ROWS = 10  # the last ones, over which the experts' load is averaged
_LARGEST_NUMBER = 1e100  # far beyond float32, and still safe to square and to plot

Series: TypeAlias = NDArray[np.float64]
"""[points, 2]: the tokens trained on, and the metric's value there."""


@dataclass(frozen=True)
class History:
    name: str
    path: Path
    """Absolute."""
    config: dict[str, Any]
    """By dotted key."""
    record: RunRecord
    series: dict[str, Series]
    """By metric. Only finite points are kept, and a metric that has none is absent."""
    last_metrics: dict[str, float]
    """The numbers of the last row."""
    last_loss_is_nan: bool
    evaluations: list[dict[str, float]]
    """The numbers of the rows that have a finite validation loss."""
    events: list[Row]
    """Each has a `step`, and a text under `event`."""
    samples: list[Row]
    sources: list[Row]
    notices: list[Notice]
    expert_load: NDArray[np.float64] | None
    """[layers, experts], towards the end of a mixture of experts' run."""

    @property
    def finished(self) -> bool:
        return bool(self.events_of("export"))

    @property
    def model_scores(self) -> dict[str, float]:
        """The evaluation of the step that `model/` holds, which under a budget need not be the last."""
        exports = self.events_of("export")
        return next((row for row in self.evaluations if exports and row["step"] == exports[-1]["step"]), {})

    def events_of(self, kind: str) -> list[Row]:
        return [event for event in self.events if event["event"] == kind]


def as_number(value: Any) -> float | None:
    is_number = type(value) in (int, float) and abs(value) < _LARGEST_NUMBER
    return value if is_number else None


def as_type(value: object, kind: type[T]) -> T:
    """The value, or else an empty one of that type."""
    return value if isinstance(value, kind) else kind()


def numbers_of(row: Row) -> dict[str, float]:
    return {key: value for key, value in row.items() if as_number(value) is not None}


def read_history(run: RunFolder, name: str) -> History:
    # The log may have millions of rows, so it is read once and only its numbers are kept.
    columns = ("tokens", *_STEP_METRICS)
    numbers: list[float | None] = []
    evaluations = []
    last_rows: deque[Row] = deque([{}], maxlen=_LOAD_ROWS)
    for row in run.metrics:
        numbers.extend(map(as_number, map(row.get, columns)))
        if "val_loss" in row:
            evaluations.append(numbers_of(row))
        last_rows.append(row)
    last_row = last_rows[-1]
    table = np.array(numbers, np.float64).reshape(-1, len(columns))  # None becomes NaN
    series = {metric: table[:, [0, columns.index(metric)]] for metric in _STEP_METRICS}
    series |= _validation_series(evaluations)
    finite = {metric: points[np.isfinite(points).all(axis=1)] for metric, points in series.items()}
    record = run.record()
    return History(
        name=name,
        path=run.path.absolute(),
        config=run.config().values(),
        record=record,
        series={metric: points for metric, points in finite.items() if len(points)},
        last_metrics=numbers_of(last_row),
        last_loss_is_nan=last_row.get("loss", 0) is None,
        evaluations=[row for row in evaluations if row.keys() >= {"step", "tokens", "val_loss"}],
        events=list(JsonLines(run.events.path, _has_kind)),  # also those that a resume could not act on
        samples=list(run.samples),
        sources=[source for source in as_type(record.data.get("sources"), list) if isinstance(source, dict)],
        notices=_read_notices(record),
        expert_load=_mean_table([row["expert_load"] for row in last_rows if "expert_load" in row]),
    )


def _mean_table(tables: list[Any]) -> NDArray[np.float64] | None:
    try:
        stacked = np.array(tables, np.float64)
    except (TypeError, ValueError):
        return None
    return stacked.mean(0) if stacked.ndim == 3 and stacked.size and np.isfinite(stacked).all() else None


def _has_kind(event: Row) -> bool:
    return isinstance(event.get("event"), str)


def _validation_series(evaluations: list[dict[str, float]]) -> dict[str, Series]:
    points = defaultdict(list)
    for row in evaluations:
        for metric, value in row.items():
            if metric.startswith(_VALIDATION_METRICS):
                points[metric].append((row.get("tokens"), value))
    return {metric: np.array(pairs, np.float64) for metric, pairs in points.items()}


def _read_notices(record: RunRecord) -> list[Notice]:
    return [
        Notice("note" if notice.get("level") == "note" else "warning", notice["text"])
        for notice in record.notices
        if "text" in notice
    ]
