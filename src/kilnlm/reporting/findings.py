"""What has gone wrong in a run, in plain words: the warnings at its end, and at the top of its report.

The thresholds are rules of thumb. They decide only what is said, never what training does.
"""

from kilnlm.reporting.history import History, read_history
from kilnlm.reporting.learning import find_learning_problems
from kilnlm.runs.folder import RunFolder
from kilnlm.runtime import console
from kilnlm.training.monitoring.expert_load import describe_collapse

_MAX_WAITING_FRACTION = 0.1
_MAX_WAITING_SECONDS = 1
_HANDOVER_SECONDS_PER_STEP = 0.005  # a ready batch still has to come from another thread

_MAX_SKIPPED_FRACTION = 0.01
_EXPECTED_FP16_SKIPS = 20  # dynamic loss scaling starts high, and skips a step each time it halves


def warn_about_outcome(run: RunFolder) -> None:
    """At a run's end, print what casts doubt on its model. A warning from the start has long scrolled away."""
    for finding in _doubts_about_model(read_history(run, run.path.name)):
        console.warn(finding)


def list_findings(history: History) -> list[str]:
    waiting = _check_data_loading(history)
    return _doubts_about_model(history) + ([waiting] if waiting else [])


def _doubts_about_model(history: History) -> list[str]:
    findings = [
        *find_learning_problems(history),
        *(notice.text for notice in history.notices if notice.level == "warning"),
        None if history.expert_load is None else describe_collapse(history.expert_load),
        _check_rollbacks(history),
        _check_skipped_steps(history),
    ]
    return [finding for finding in findings if finding]


def _check_data_loading(history: History) -> str | None:
    waited = history.last_metrics.get("waited_seconds", 0)
    seconds = history.last_metrics.get("seconds", 0)
    handover = _HANDOVER_SECONDS_PER_STEP * history.last_metrics.get("step", 0)
    if waited <= max(_MAX_WAITING_SECONDS, handover, _MAX_WAITING_FRACTION * seconds):
        return None
    return (
        f"The run spent {console.format_duration(waited)} of {console.format_duration(seconds)} waiting on data. "
        "Tokenize it first with kilnlm prepare, or put the cache on a faster disk."
    )


def _check_rollbacks(history: History) -> str | None:
    rollbacks = len(history.events_of("rollback"))
    if history.events_of("gave_up"):
        return "The run stopped, as rolling back did not get it past a loss spike or NaN. Lower optim.lr."
    if rollbacks:
        return f"The run was rolled back {rollbacks} time(s). events.jsonl has the batches."
    return None


def _check_skipped_steps(history: History) -> str | None:
    skipped = len(history.events_of("skip"))
    steps = history.last_metrics.get("step", 0)
    expected = _EXPECTED_FP16_SKIPS if history.config["train.precision"] == "fp16" else 0
    if skipped <= max(expected, _MAX_SKIPPED_FRACTION * steps):
        return None
    tried = max(steps, skipped)  # a rollback takes the step count back
    return f"{skipped:,} of {tried:,} steps were skipped. events.jsonl says why."
