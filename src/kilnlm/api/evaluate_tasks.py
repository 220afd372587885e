"""`eval --tasks`: downstream benchmarks, through lm-evaluation-harness."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from kilnlm.config.values import parse_comma_list
from kilnlm.inference.argument_types import NUMBER, PATH, TEXT, WHOLE_NUMBER, Expected, check_types, optional
from kilnlm.inference.inference_model import InferenceModel, ModelOrPath
from kilnlm.runtime import notices
from kilnlm.runtime.errors import UserError, require


def evaluate_tasks(
    model: ModelOrPath,
    /,
    tasks: str | Sequence[str],
    *,
    task_path: str | Path | None = None,
    limit: int | None = None,
    shots: int | None = None,
    tokenizer: str | None = None,
    device: str = "auto",
    trust_remote_code: bool = False,
) -> dict[str, Any]:
    """Returns `{"tasks": {task: {metric: value}}}`."""
    notices.start()
    check_types(Expected(Iterable, "a name or a list of names"), tasks=tasks)
    check_types(optional(PATH), task_path=task_path)
    check_types(optional(NUMBER), limit=limit)  # the harness takes a fraction too
    check_types(optional(WHOLE_NUMBER), shots=shots)
    names = parse_comma_list(tasks) if isinstance(tasks, str) else list(tasks)
    for name in names:
        check_types(TEXT, task=name)
    if not names:
        raise UserError("--tasks names no task. Give one, such as hellaswag.")
    if limit is not None and limit < 0:
        raise UserError(f"--limit is {limit}. Give 1 or more, or leave it out to score every example.")
    if shots is not None and shots < 0:
        raise UserError(f"--shots is {shots}. Give 0 or more.")
    if task_path and not Path(task_path).is_dir():
        raise UserError(f"--task-path is {task_path}, which is not a folder. Check the path.")
    loaded = InferenceModel(model, device=device, trusted=trust_remote_code)

    require("lm_eval", "eval --tasks")
    from kilnlm.inference.lm_eval_tasks import run_tasks

    scores = run_tasks(loaded, names, tokenizer_name=tokenizer, task_path=task_path, limit=limit, shots=shots)
    return {"tasks": scores}
