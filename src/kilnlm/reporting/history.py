"""A run as its files tell it, whether it is finished, live or dead."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kilnlm.runs.folder import Record, RunFolder
from kilnlm.runs.logs import Row

_SERIES = ("loss", "lr", "grad_norm", "tokens_per_second", "memory_bytes")
Series = NDArray[np.float64]
"""[points, 2]: tokens, and the value there."""


@dataclass(frozen=True)
class History:
    name: str
    keys: dict[str, Any]
    record: Record
    series: dict[str, Series]
    last: Row
    evaluations: list[Row]
    events: list[Row]
    samples: list[Row]
    finished: bool


def read_history(run: RunFolder, name: str) -> History:
    flat: list[Any] = []
    last: Row = {}
    evaluations = []
    for last in run.metrics:
        flat += map(last.get, ("tokens", *_SERIES))
        if "val_loss" in last:
            evaluations.append(last)
    table = np.array(flat, np.float64).reshape(-1, len(_SERIES) + 1)
    series = {key: table[:, [0, column]] for column, key in enumerate(_SERIES, 1)}
    points = defaultdict(list)
    for row in evaluations:
        for key in (key for key in row if key.startswith(("val_loss", "val_bpb"))):
            points[key].append((row.get("tokens"), row[key]))
    series |= {key: np.array(pairs, np.float64) for key, pairs in points.items()}
    finite = {key: pairs[np.isfinite(pairs).all(1)] for key, pairs in series.items()}
    return History(
        name=name,
        keys=run.config().values(),
        record=run.record(),
        series={key: pairs for key, pairs in finite.items() if len(pairs)},
        last=last,
        evaluations=[row for row in evaluations if row["val_loss"] is not None],
        events=list(run.events),
        samples=list(run.samples),
        finished=run.model.is_dir(),
    )
