"""`eval --tasks`: lm-evaluation-harness."""

import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from kilnlm.api.generate import context_of
from kilnlm.config.values import comma_list
from kilnlm.runs.loading import find_model
from kilnlm.runtime import devices
from kilnlm.runtime.errors import UserError, did_you_mean, first_line, require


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
    harness = require("lm_eval", "eval --tasks")
    from lm_eval.tasks import TaskManager

    from kilnlm.inference.lm_eval_adapter import HarnessModel

    names = comma_list(tasks) if isinstance(tasks, str) else list(tasks)
    if task_path and not Path(task_path).is_dir():
        raise UserError(f"--task-path is {task_path}, which is no folder. Check the path.")
    saved = find_model(model, trusted=trust_remote_code)
    if saved.tokenizer is None:
        raise UserError(
            f"{model} was trained on token ids and has no tokenizer, so it cannot read a task's text."
        )
    folder = str(task_path) if task_path else None
    manager = TaskManager(
        include_path=folder, include_defaults=not folder
    )  # indexing its own takes many seconds
    if folder and not set(names) <= set(manager.all_tasks):
        manager = TaskManager(include_path=folder)
    for name in (name for name in names if name not in manager.all_tasks):
        raise UserError(
            f"There is no task {name}.{did_you_mean(name, manager.all_tasks)} --task-path adds your own."
        )
    network = saved.load().to(devices.device_type(device))
    subject = HarnessModel(network, saved.tokenizer, context_of(saved), saved.training.get("marks", "eos"))
    try:
        with redirect_stdout(sys.stderr):
            results = harness.simple_evaluate(
                subject, tasks=names, num_fewshot=shots, limit=limit, task_manager=manager, log_samples=False
            )["results"]
    except OSError as error:
        raise UserError(
            f"A task's data could not be read: {first_line(error)}. Check its path or the network."
        ) from None
    return {
        "tasks": {
            task: {key.removesuffix(",none"): value for key, value in figures.items() if "," in key}
            for task, figures in results.items()
        }
    }
