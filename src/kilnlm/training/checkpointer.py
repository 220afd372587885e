"""When a checkpoint is due, what goes into it, and which older ones stay. `runs/checkpoint_saver.py` writes it."""

import math
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from kilnlm.config.resolved import ResolvedConfig
from kilnlm.config.schema import CUSTOM
from kilnlm.config.values import parse_duration
from kilnlm.config.yaml_files import write_config
from kilnlm.inference.evaluation import Score, combine_scores
from kilnlm.runs.checkpoint_saver import AsyncCheckpointSaver, CheckpointContents
from kilnlm.runs.checkpoints import STATE, prune_checkpoints
from kilnlm.runs.folder import RunFolder
from kilnlm.runs.saved_config import make_config_json
from kilnlm.runtime.files import write_json
from kilnlm.tokenizers import Tokenizer
from kilnlm.training.engine import Engine
from kilnlm.training.monitoring.loss_spikes import is_spiking
from kilnlm.training.state import State
from kilnlm.training.timing import IntervalTimer


class Checkpointer:
    def __init__(
        self,
        run: RunFolder,
        config: ResolvedConfig,
        engine: Engine,
        tokenizer: Tokenizer | None,
        callback_states: Callable[[], dict[str, Any]] = dict,
    ) -> None:
        self._callback_states = callback_states
        self._run = run
        self._config = config
        self._engine = engine
        self._tokenizer = tokenizer
        # Read once, as the user may edit the files while the run goes on.
        self._code = {file.name: file.read_bytes() for file in engine.model.code_files()}
        self._interval = IntervalTimer(config.checkpoint.every)
        self._keeps_best = config.checkpoint.keep_best or config.checkpoint.export == "best"
        self.saver = AsyncCheckpointSaver(run.checkpoints, engine.world, parse_duration(config.train.timeout))
        sizes = {
            kind: sum(tensor.nbytes for _, tensor in named.values())
            for kind, named in engine.shards_to_save().items()
        }
        if config.optim.name == CUSTOM:  # its state may not exist yet, so AdamW's is assumed
            sizes["optimizer"] = max(sizes["optimizer"], 2 * sizes["weights"])
        self.bytes_per_rank = sum(sizes.values())

    def save_if_due(self, state: State, clock: float, scores: dict[str, Score], *, is_final: bool) -> bool:
        """Returns whether it saves. Weights from inside a loss spike are saved only when the job is about to end."""
        is_regular = is_final
        is_extra = False
        if not is_spiking(state):
            is_regular = is_regular or self._interval.is_due(state.step, clock)
            if self._is_new_best(state, scores):
                state.best_step = state.step
                state.best_loss = combine_scores(scores).loss
                is_extra = self._keeps_best
            if self._decay_starts(state):
                state.stable_step = state.step
                is_extra = True
        if is_regular or is_extra:
            self.save(state, is_regular=is_regular)
        return is_regular or is_extra

    def save(self, state: State, *, is_regular: bool) -> None:
        """Returns at once; the files are written in the background."""
        config, engine, tokenizer = self._config, self._engine, self._tokenizer
        if not is_regular:
            # Only extras that may still be on disk need remembering. The last two may not be pruned yet.
            on_disk = [state.stable_step, state.best_step, *state.extra_steps[-2:]]
            state.extra_steps = [step for step in state.extra_steps if step in on_disk] + [state.step]
        state.callbacks = state.callbacks | self._callback_states()
        _, optimizer_state = engine.optimizer.extra_state()
        saved_state = asdict(state) | optimizer_state
        description = make_config_json(engine.model, tokenizer, config)

        def write_small_files(folder: Path) -> None:
            self._run.metrics.flush()
            write_json(folder / STATE, saved_state)
            write_json(folder / "config.json", description)
            write_config(folder / "config.yaml", config)
            for name, code in self._code.items():
                (folder / name).write_bytes(code)
            if tokenizer:
                tokenizer.save(folder, add_bos=config.data.marks == "bos_eos")

        # During a spike, a rollback may need any of the earlier checkpoints.
        keep = config.checkpoint.keep
        limit = None if keep == "all" or is_spiking(state) else keep
        protected = [state.stable_step, state.best_step if self._keeps_best else None]
        prune_older = partial(
            prune_checkpoints, self._run.checkpoints, limit, protected, saved_state["extra_steps"]
        )
        shards = engine.shards_to_save()
        # The saver reads tensors during the next forward pass, in which a buffer may change.
        for name, buffer in engine.model.named_buffers():
            if name in shards["weights"]:
                shards["weights"][name] = (0, buffer.detach().clone())
        self.saver.save(state.step, CheckpointContents(shards, write_small_files, prune_older))

    def close(self) -> None:
        self.saver.close()

    def _is_new_best(self, state: State, scores: dict[str, Score]) -> bool:
        best_loss = math.inf if state.best_loss is None else state.best_loss
        return bool(scores) and combine_scores(scores).loss < best_loss

    def _decay_starts(self, state: State) -> bool:
        """Whether this is the last step at the peak learning rate, from which the run can later be extended."""
        optim = self._config.optim
        decay_start = 1 - optim.decay_fraction
        has_stable_phase = optim.schedule == "wsd" and decay_start > 0
        return has_stable_phase and state.stable_step is None and decay_start <= state.progress < 1
