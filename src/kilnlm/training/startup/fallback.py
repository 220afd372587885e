"""What a run gives up when its fast path proves wrong: one key at a time, so that it keeps all the speed it can."""

from typing import Any

from kilnlm.config.resolved import Resolution
from kilnlm.config.schema import kind_of
from kilnlm.runs.folder import RunFolder

Keys = dict[str, Any]


class FellBack(Exception):
    """The model must be built again, under other keys."""


def plainer_keys(resolution: Resolution, is_prepared: bool) -> Keys:
    """The next step towards the plain path, if any is left. Until the engine `is_prepared`, it runs no graphs."""
    train = resolution.config.train
    if is_prepared and train.cuda_graphs:
        return {"train.cuda_graphs": False}
    if is_prepared and train.compile:
        return {"train.compile": False}
    if train.kernels:
        return {"train.kernels": False}
    if train.precision != "fp32":  # the kernels were not the cause, so they get another chance
        return {"train.precision": "fp32", "train.kernels": resolution.given.get("train.kernels", True)}
    return {}


def record_fallback(run: RunFolder, resolution: Resolution, keys: Keys, step: int) -> None:
    """`config.yaml` alone would not keep it, as a resume lays the command's keys over that."""
    if keys != recorded_fallback(run, resolution):
        run.log_event("fallback", step, keys=keys, setup=_setup(resolution))


def recorded_fallback(run: RunFolder, resolution: Resolution) -> Keys:
    """It holds until the hardware changes, or the hardware keys that the user gives."""
    events = run.events_of("fallback")
    return events[-1]["keys"] if events and events[-1]["setup"] == _setup(resolution) else {}


def _setup(resolution: Resolution) -> dict[str, Any]:
    given = {key: value for key, value in resolution.given.items() if kind_of(key) == "hardware"}
    return resolution.hardware | given
