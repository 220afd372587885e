"""The Python objects of one call of `train`. No file can hold them, so a run stores enough to know them again."""

import inspect
import json
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, SupportsFloat

from kilnlm.config.keys import flatten
from kilnlm.config.schema import CUSTOM, KEY_OF_FUNCTION, Config
from kilnlm.runtime import notices
from kilnlm.runtime.errors import UserError, did_you_mean, first_line
from kilnlm.training.extensions.callback import Callback

OptimizerFactory = Callable[[Any], Any]
"""From the model to a `torch.optim.Optimizer`."""
Schedule = Callable[[int, float], float]
"""From the steps done and the run's progress to the learning rate over its peak."""

EVENTS = ("on_step", "on_evaluation", "on_checkpoint", "on_end")
_SCHEDULE_SAMPLES = 64


class Extensions:
    def __init__(
        self,
        callbacks: Sequence[Callback] | Callback = (),
        optimizer: OptimizerFactory | None = None,
        schedule: Schedule | None = None,
    ) -> None:
        self.callbacks = _by_name(callbacks if isinstance(callbacks, list | tuple) else [callbacks])
        self.optimizer = optimizer
        self.schedule = schedule
        _check_function(
            "optimizer", optimizer, ["model"], "lambda model: torch.optim.SGD(model.parameters(), 0.1)"
        )
        _check_function("schedule", schedule, ["step", "progress"], "lambda step, progress: 1 - progress")
        self._first_states = self.callback_states()

    def names(self) -> list[str]:
        """Of the arguments that were given."""
        return [name for name in ("callbacks", "optimizer", "schedule") if getattr(self, name)]

    def listens_to(self, event: str) -> bool:
        default = getattr(Callback, event)
        return any(getattr(type(callback), event) is not default for callback in self.callbacks.values())

    def with_keys(self, keys: dict[str, Any]) -> dict[str, Any]:
        """`keys`, and those that say which functions are given."""
        added = {key: CUSTOM for name, key in KEY_OF_FUNCTION.items() if getattr(self, name)}
        for key, value in flatten(
            {key: value for key, value in keys.items() if key.startswith("optim")}
        ).items():
            if key in added and value != CUSTOM:
                raise UserError(
                    f"{key} is {value}, and a function is given for it too. Give only one of them."
                )
        return keys | added

    def lr_factor(self, step: int, progress: float) -> float:
        assert self.schedule is not None
        factor = self.schedule(step, progress)
        if not (isinstance(factor, SupportsFloat) and 0 <= float(factor) < math.inf):
            raise UserError(
                f"The schedule gives {factor} at step {step}. It must give a factor of 0 or more."
            )
        return float(factor)

    def callback_states(self) -> dict[str, Any]:
        """A copy, as a checkpoint is written while the callbacks go on."""
        states = {}
        for name, callback in self.callbacks.items():
            state = callback.state_dict()
            try:
                states[name] = json.loads(json.dumps(state))
                _refuse_keys_that_json_changes(state)
            except (TypeError, ValueError) as error:
                raise UserError(
                    f"{name}.state_dict() cannot be saved: {first_line(error)}. Give numbers, strings, lists and dicts."
                ) from None
        return states

    def restore_callbacks(self, saved: dict[str, Any]) -> None:
        """A callback that the checkpoint does not know starts as it was given, also after a rollback."""
        for name, callback in self.callbacks.items():
            callback.load_state_dict(json.loads(json.dumps(saved.get(name, self._first_states[name]))))

    def describe(self, steps: int) -> dict[str, Any]:
        """For `run.json`. A schedule is known by its values along the run."""
        described: dict[str, Any] = {"callbacks": list(self.callbacks)} if self.callbacks else {}
        if self.schedule:
            sampled = sorted({steps * index // _SCHEDULE_SAMPLES for index in range(_SCHEDULE_SAMPLES)})
            described["schedule"] = [
                [step, step / steps, self.lr_factor(step, step / steps)] for step in sampled
            ]
        return described

    def check_nothing_is_missing(self, config: Config, described: dict[str, Any]) -> None:
        """Against the config, and against what `describe` gave when the run began."""
        for name, key in KEY_OF_FUNCTION.items():
            if config.values()[key] == CUSTOM and not getattr(self, name):
                raise UserError(
                    f"{key} is {CUSTOM}: the run takes its {name} from Python. Call kilnlm.train or kilnlm.resume "
                    f"with {name}=..."
                )
        if missing := [name for name in described.get("callbacks", ()) if name not in self.callbacks]:
            notices.warn(f"The run began with the callbacks {', '.join(missing)}, and goes on without them.")

    def check_schedule(self, described: dict[str, Any]) -> None:
        for step, progress, factor in described.get("schedule", ()) if self.schedule else ():
            if not math.isclose(self.lr_factor(step, progress), factor):
                raise UserError(
                    f"The schedule gives {self.lr_factor(step, progress):.4g} at step {step}, and gave {factor:.4g} "
                    "when the run began. Give the same one, which depends on its arguments alone, or another out."
                )


def _refuse_keys_that_json_changes(state: Any) -> None:
    if isinstance(state, dict):
        for key in state:
            if not isinstance(key, str):
                raise TypeError(f"the key {key!r} would come back as a string")
        state = list(state.values())
    for item in state if isinstance(state, list | tuple) else ():
        _refuse_keys_that_json_changes(item)


def _by_name(callbacks: Sequence[Any]) -> dict[str, Callback]:
    """A checkpoint knows a callback by its class, and by its place among those of that class."""
    named: dict[str, Callback] = {}
    for callback in callbacks:
        if not isinstance(callback, Callback):
            raise UserError(
                f"callbacks holds {callback!r:.80}. Give instances of subclasses of kilnlm.Callback."
            )
        name = type(callback).__name__
        for method in dir(callback):
            if (
                method.startswith("on_")
                and method not in EVENTS
                and inspect.ismethod(getattr(callback, method))
            ):
                raise UserError(
                    f"{name}.{method} would never be called.{did_you_mean(method, EVENTS)} "
                    f"There are {', '.join(EVENTS)}."
                )
        same_class = sum(type(other).__name__ == name for other in named.values())
        named[f"{name} {same_class + 1}" if same_class else name] = callback
    return named


def _check_function(name: str, function: Any, arguments: list[str], example: str) -> None:
    if function is None:
        return
    with suppress(TypeError):
        inspect.signature(function).bind(*arguments)
        if not hasattr(function, "step"):  # as the classes of torch's optimizers and schedulers have
            return
    advice = f" The key {KEY_OF_FUNCTION[name]} chooses a built-in one." if isinstance(function, str) else ""
    raise UserError(f"{name} should be a function of ({', '.join(arguments)}), such as {example}.{advice}")
