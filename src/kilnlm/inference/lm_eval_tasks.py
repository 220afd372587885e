"""Finding and running lm-evaluation-harness's tasks. Importing this needs that package."""

import sys
from contextlib import redirect_stdout
from dataclasses import replace
from pathlib import Path
from typing import Any

import lm_eval
from datasets.exceptions import DatasetsError
from jinja2 import TemplateError
from lm_eval.tasks import TaskManager

from kilnlm.inference.inference_model import InferenceModel
from kilnlm.inference.lm_eval_adapter import HarnessModel, read_generation_options
from kilnlm.runtime.errors import UserError, did_you_mean, first_line

# What the harness raises for a task's own YAML, templates and data.
_TASK_ERRORS = (ValueError, KeyError, TypeError, AssertionError, ImportError, TemplateError, DatasetsError)


class _CheckingTaskManager(TaskManager):  # type: ignore[misc]
    """Refuses a task's generation arguments as it is loaded, and not after the other tasks have been scored."""

    def load(self, task_list: Any) -> Any:
        loaded = super().load(task_list)
        for name, task in loaded["tasks"].items():
            if task.get_config("output_type") == "generate_until":
                read_generation_options(task.get_config("generation_kwargs") or {}, name)
        return loaded


def run_tasks(
    loaded: InferenceModel,
    names: list[str],
    *,
    tokenizer_name: str | None,
    task_path: str | Path | None,
    limit: int | None,
    shots: int | None,
) -> dict[str, dict[str, Any]]:
    """Each task's metrics, by name."""
    tokenizer = loaded.require_tokenizer(tokenizer_name)
    manager = _index_tasks(names, str(task_path) if task_path else None)
    generator = loaded.text_generator(tokenizer)
    if not loaded.saved.training:  # the harness starts from the tokenizer's BOS, or else from its EOS
        generator = replace(generator, start_id=tokenizer.bos_id)
    model = HarnessModel(generator)
    try:
        with redirect_stdout(sys.stderr):  # stdout is for the results alone
            output = lm_eval.simple_evaluate(
                model, tasks=names, num_fewshot=shots, limit=limit, task_manager=manager, log_samples=False
            )
    except OSError as error:
        raise UserError(
            f"A task's data could not be read: {first_line(error)}. Check its path or the network."
        ) from None
    except _TASK_ERRORS as error:
        raise UserError(
            f"lm-evaluation-harness cannot run {', '.join(names)}: {type(error).__name__}: {first_line(error)}. "
            "Check the task's YAML and data, and --shots."
        ) from error
    return {task: _select_metrics(result) for task, result in output["results"].items()}


def _index_tasks(names: list[str], folder: str | None) -> TaskManager:
    if folder:  # indexing the harness's own tasks takes many seconds, so see first whether they are needed
        manager = _CheckingTaskManager(include_path=folder, include_defaults=False)
        if set(names) <= set(manager.all_tasks):
            return manager
    manager = _CheckingTaskManager(include_path=folder)
    for name in names:
        if name not in manager.all_tasks:
            raise UserError(
                f"There is no task {name}.{did_you_mean(name, manager.all_tasks)} --task-path adds your own."
            )
    return manager


def _select_metrics(result: dict[str, Any]) -> dict[str, Any]:
    """The harness keys a metric as `METRIC,FILTER`, where the default filter is `none`."""
    return {key.removesuffix(",none"): value for key, value in result.items() if "," in key}
