"""Finding and running lm-evaluation-harness's tasks. Importing this needs that package."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import lm_eval
from lm_eval.tasks import TaskManager

from kilnlm.inference.inference_model import InferenceModel
from kilnlm.inference.lm_eval_adapter import HarnessModel
from kilnlm.runtime.errors import UserError, did_you_mean, first_line


def run_tasks(
    loaded: InferenceModel,
    names: list[str],
    *,
    task_path: str | Path | None,
    limit: int | None,
    shots: int | None,
) -> dict[str, dict[str, Any]]:
    """Each task's metrics, by name."""
    tokenizer = loaded.saved.tokenizer
    if tokenizer is None:
        raise UserError(
            f"{loaded.name} was trained on token ids and has no tokenizer, so it cannot read a task's text."
        )
    manager = _index_tasks(names, str(task_path) if task_path else None)
    model = HarnessModel(loaded.text_generator(tokenizer))
    try:
        with redirect_stdout(sys.stderr):  # stdout is for the results alone
            output = lm_eval.simple_evaluate(
                model, tasks=names, num_fewshot=shots, limit=limit, task_manager=manager, log_samples=False
            )
    except OSError as error:
        raise UserError(
            f"A task's data could not be read: {first_line(error)}. Check its path or the network."
        ) from None
    return {task: _select_metrics(result) for task, result in output["results"].items()}


def _index_tasks(names: list[str], folder: str | None) -> TaskManager:
    if folder:  # indexing the harness's own tasks takes many seconds, so see first whether they are needed
        manager = TaskManager(include_path=folder, include_defaults=False)
        if set(names) <= set(manager.all_tasks):
            return manager
    manager = TaskManager(include_path=folder)
    for name in names:
        if name not in manager.all_tasks:
            raise UserError(
                f"There is no task {name}.{did_you_mean(name, manager.all_tasks)} --task-path adds your own."
            )
    return manager


def _select_metrics(result: dict[str, Any]) -> dict[str, Any]:
    """The harness keys a metric as `METRIC,FILTER`, where the default filter is `none`."""
    return {key.removesuffix(",none"): value for key, value in result.items() if "," in key}
