"""`eval --tasks`: lm-evaluation-harness."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any


def evaluate_tasks(
    model: str | Path,
    /,
    tasks: str | Sequence[str],
    *,
    task_path: str | Path | None = None,
    limit: int | None = None,
    shots: int | None = None,
    device: str = "auto",
    trust_remote_code: bool = False,
) -> dict[str, Any]:
    """Returns `{"tasks": {task: {metric: value}}}`."""
    raise NotImplementedError
