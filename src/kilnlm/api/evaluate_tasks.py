"""`eval --tasks`: downstream benchmarks, through lm-evaluation-harness."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kilnlm.config.values import parse_comma_list
from kilnlm.inference.inference_model import InferenceModel
from kilnlm.runtime.errors import UserError, require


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
    require("lm_eval", "eval --tasks")
    from kilnlm.inference.lm_eval_tasks import run_tasks

    names = parse_comma_list(tasks) if isinstance(tasks, str) else list(tasks)
    if task_path and not Path(task_path).is_dir():
        raise UserError(f"--task-path is {task_path}, which is not a folder. Check the path.")
    loaded = InferenceModel(model, device=device, trusted=trust_remote_code)
    return {"tasks": run_tasks(loaded, names, task_path=task_path, limit=limit, shots=shots)}
