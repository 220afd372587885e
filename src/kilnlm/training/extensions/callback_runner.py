"""Calls the callbacks from the loop, and acts on what they log and ask."""

from typing import Any

import torch

from kilnlm.runs.checkpoints import Checkpoint
from kilnlm.runs.folder import RunFolder
from kilnlm.runs.logs import Row
from kilnlm.runtime import console
from kilnlm.runtime.errors import UserError
from kilnlm.tokenizers import Tokenizer
from kilnlm.training.engine import Engine
from kilnlm.training.extensions.callback import RunContext
from kilnlm.training.extensions.extensions import Extensions
from kilnlm.training.monitoring.metrics_logger import BUILT_IN_METRICS
from kilnlm.training.state import State


class CallbackRunner:
    def __init__(
        self,
        extensions: Extensions,
        run: RunFolder,
        engine: Engine,
        tokenizer: Tokenizer | None,
        state: State,
    ) -> None:
        self._extensions = extensions
        self._run = run
        self._engine = engine
        self._tokenizer = tokenizer
        self._state = state
        self._logged: Row = {}
        self._wants_stop = False
        extensions.restore_callbacks(state.callbacks)

    def call(self, event: str, metrics: Row) -> None:
        """On every rank."""
        if not self._extensions.listens_to(event):
            return
        engine, state = self._engine, self._state
        context = RunContext(
            out=self._run.path,
            config=engine.config,
            model=engine.model,
            tokenizer=self._tokenizer,
            rank=engine.world.rank,
            step=state.step,
            progress=state.progress,
            metrics=metrics | self._logged,
        )
        if event in ("on_checkpoint", "on_end"):
            context.checkpoint = Checkpoint.at(self._run.checkpoints, state.step).path
        engine.model.eval()  # which also keeps a callback's shapes from being compiled
        with torch.no_grad():
            for callback in self._extensions.callbacks.values():
                getattr(callback, event)(context)
                context.metrics |= _as_numbers(context._logged, type(callback).__name__)
        engine.model.train()
        engine.reshard()
        self._refuse_frozen_or_unfrozen()
        engine.optimizer.zero_grad()  # a backward pass of a callback's must not reach the next step
        self._logged |= {name: context.metrics[name] for name in context._logged}
        self._wants_stop |= any(engine.world.all_gather(context._wants_stop))

    def _refuse_frozen_or_unfrozen(self) -> None:
        trained = self._engine.optimizer.parameters
        for name, parameter in self._engine.model.named_parameters():
            if parameter.requires_grad != (name in trained):
                raise UserError(
                    f"A callback has added, frozen or unfrozen {name}, but a run's optimizer keeps the parameters that "
                    "it began with. Train in two runs, and give the second the first one's model."
                )

    def take_logged(self) -> Row:
        logged, self._logged = self._logged, {}
        return logged

    def end_run_if_asked(self) -> None:
        state = self._state
        if not self._wants_stop or state.progress >= 1:
            return
        console.say(f"A callback ends the run after step {state.step}.")
        if self._engine.world.is_rank_zero:
            self._run.log_event("early_stop", state.step)
        state.ended_early_at, state.progress = state.progress, 1.0


def _as_numbers(logged: dict[str, Any], callback: str) -> Row:
    numbers: Row = {}
    for name, value in logged.items():
        if not isinstance(name, str) or name.partition("/")[0] in BUILT_IN_METRICS:
            raise UserError(
                f"{callback} logs {name!r}, a name that kilnlm uses or cannot store. Choose another."
            )
        try:
            numbers[name] = value if type(value) is int else float(value)
        except (TypeError, ValueError, RuntimeError):
            raise UserError(f"{callback} logs {name} as {value!r:.80}. Give one number.") from None
    return numbers
