"""One rank's training job: build the model, run the loop, and start again after a rollback.

This is also where running out of memory is dealt with, and a fast path that gives wrong results.
"""

import gc
import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from kilnlm.config.resolved import Choice, Resolution, ResolvedConfig
from kilnlm.config.schema import kind_of
from kilnlm.config.values import parse_duration
from kilnlm.runs.checkpoints import Checkpoint
from kilnlm.runs.folder import RunFolder, RunRecord
from kilnlm.runs.model_code import checked_model_code, save_model_code
from kilnlm.runtime import console, devices, notices
from kilnlm.runtime.arithmetic import ceil_div
from kilnlm.runtime.distributed import World
from kilnlm.runtime.errors import KilnError, first_line
from kilnlm.runtime.files import atomic_folder
from kilnlm.runtime.system.shared_cores import sharing_cores
from kilnlm.training.engine import Engine
from kilnlm.training.extensions.extensions import Extensions
from kilnlm.training.extensions.model_description import describe_given_model
from kilnlm.training.monitoring.announcement import announce_start, note_gaps_in_expert_training
from kilnlm.training.recovery import RolledBack, restore_latest
from kilnlm.training.startup.branch_state import branch_state
from kilnlm.training.startup.embedding_init import init_from_counts
from kilnlm.training.startup.fallback import FellBack, plainer_keys, record_fallback, recorded_fallback
from kilnlm.training.startup.fast_path_check import Verdict, check_fast_path, check_preparation
from kilnlm.training.startup.micro_batch import RebuildWithMicroBatch, fitting_micro_batch_size
from kilnlm.training.startup.preflight import preflight
from kilnlm.training.startup.trial_passes import plain_arithmetic
from kilnlm.training.state import State
from kilnlm.training.trainer import Trainer
from kilnlm.training.training_data import TrainingData

CHECKED_DEVICES = ("cuda", "mps")
"""Where the fast path is checked before each start. On a CPU that would slow the start; `kilnlm doctor` does it."""
_MAX_COMPILING_FRACTION = 0.5  # of a budget, without a warning


class Job:
    def __init__(
        self, run: RunFolder, resolution: Resolution, data: TrainingData, world: World, extensions: Extensions
    ) -> None:
        self.extensions = extensions
        self.run = run
        self.resolution = resolution
        self.data = data
        self.world = world
        self.is_resuming = world.on_rank_zero(run.exists)
        self.fallback_keys: dict[str, Any] = {}
        if self.is_resuming:
            self._fall_back_to(world.on_rank_zero(partial(recorded_fallback, run, resolution)))

    @property
    def config(self) -> ResolvedConfig:
        return self.resolution.config

    def train(self) -> State:
        """To the end of the run. Raises `Stopped` where it saves and stops before that."""
        devices.configure_torch(self.world.device, self.config.train.threads)
        checkpoint, state = self._starting_point()
        described = self.world.on_rank_zero(lambda: self.run.record().python if self.is_resuming else {})
        if state.progress >= 1 and not self._owes_last_callback():
            if self.extensions.optimizer:  # loading its state refuses another optimizer
                Engine(self.config, self.world, checkpoint, self.extensions.optimizer)
            console.say(f"{self.run.path} has finished its {state.step} steps already.")
            return state
        self.extensions.check_nothing_is_missing(self.config, described)
        spent_by_earlier_commands = state.spent
        while True:
            try:
                with (
                    nullcontext() if self.config.train.kernels else plain_arithmetic(),
                    sharing_cores() if self.world.device.type == "cpu" else nullcontext(),
                ):
                    self._build_and_train(checkpoint, state)
                return state
            except (RolledBack, FellBack, RebuildWithMicroBatch):
                self.is_resuming = self.world.on_rank_zero(self.run.exists)
            except (RuntimeError, MemoryError) as error:
                if not devices.is_out_of_memory(error):
                    raise
                raise self._record_out_of_memory(state) from None
            gc.collect()  # the old model must be gone before the next is built
            checkpoint, state = self._starting_point()
            state.spent = spent_by_earlier_commands  # the clock has counted this command's time already

    def _owes_last_callback(self) -> bool:
        """A job that ended between the last checkpoint and the export may have ended in `on_end`."""
        if not self.extensions.listens_to("on_end"):
            return False
        return not self.world.on_rank_zero(partial(self.run.events_of, "export"))

    def _starting_point(self) -> tuple[Checkpoint | None, State]:
        if self.is_resuming:
            self.world.on_rank_zero(partial(checked_model_code, self.run, self.config.model.arch))
            checkpoint, state = restore_latest(self.run, self.world)
            if checkpoint:
                return checkpoint, state
        if self.config.branch_from:
            origin = Checkpoint(Path(self.config.branch_from))
            steps = self.resolution.expected_steps
            return origin, self.world.on_rank_zero(
                partial(branch_state, origin, self.config, self.data, steps)
            )
        return None, State()

    def _build_and_train(self, checkpoint: Checkpoint | None, state: State) -> None:
        engine = Engine(self.config, self.world, checkpoint, self.extensions.optimizer)
        if checkpoint is None and (self.config.train.counted_tokens or self.config.train.induction_init):
            # It learns from the data, so it counts as training time.
            started = time.perf_counter()
            init_from_counts(engine, self.data.sampler)
            state.seconds += time.perf_counter() - started
        if self._has_unchecked_path(is_prepared=False):  # first, or the preflight would blame the model
            self._fall_back_on_fault(partial(check_fast_path, engine, training=False), is_prepared=False)
        if checkpoint is None:
            preflight(engine)
        self.world.on_rank_zero(partial(note_gaps_in_expert_training, engine.model, self.run))
        if "train.micro_batch_size" in self.resolution.choices or self.fallback_keys:
            self._try_micro_batch(engine)

        # Nothing is written before this, so a run that is refused leaves no folder.
        self.world.on_rank_zero(partial(self._write_run_files, state))
        self.resolution = replace(self.resolution, choices={})  # shown and stored once, not after a rollback
        prepare = partial(self._prepare, engine, state)
        if self._has_unchecked_path(is_prepared=True):
            self._fall_back_on_fault(partial(check_preparation, engine, prepare), is_prepared=True)
        else:
            prepare()
        with self._recording_failure(), ExitStack() as stack:
            steps = self.resolution.expected_steps
            trainer = Trainer(self.run, self.config, engine, self.data, state, steps, self.extensions, stack)
            if checkpoint and checkpoint.path.parent != self.run.checkpoints:
                trainer.checkpointer.save(state, is_regular=True)  # so that a branch outlives its origin
            if self.world.is_rank_zero:
                stack.callback(self._store_notices)
            trainer.train()

    @contextmanager
    def _recording_failure(self) -> Iterator[None]:
        try:
            yield
        except RolledBack:
            raise
        except Exception as error:
            if self.world.is_rank_zero:
                self.run.log_failure(error)
            raise

    def _prepare(self, engine: Engine, state: State) -> None:
        """Compiling shows no progress, and nothing can cut it short, so its time is told."""
        config, started = self.config, time.perf_counter()
        if config.train.compile:
            console.say("Compiling.")
        engine.prepare_for_training(state, self.resolution.expected_steps)
        if not config.train.compile or engine.graphs.compile_failure:
            return
        seconds = time.perf_counter() - started
        duration = console.format_duration(seconds)
        budget_left = parse_duration(config.budget) - state.spent if config.budget else math.inf
        if seconds <= _MAX_COMPILING_FRACTION * budget_left:
            console.say(f"Compiled in {duration}.")
            return
        notices.warn(
            f"Compiling took {duration} of a budget of {config.budget}, which leaves little time to train. The "
            "compiled code is cached now: run it again with another --out, or with --train.compile false."
        )

    def _has_unchecked_path(self, is_prepared: bool) -> bool:
        return self.world.device.type in CHECKED_DEVICES and bool(plainer_keys(self.resolution, is_prepared))

    def _fall_back_on_fault(self, check: Callable[[], Verdict], is_prepared: bool) -> None:
        keys = plainer_keys(self.resolution, is_prepared)
        options = " ".join(f"--{key} {str(value).lower()}" for key, value in keys.items())
        try:
            verdict = check()
            if verdict.fault:
                torch.get_device_module(self.world.device).synchronize()
        except torch.AcceleratorError as error:  # such as an illegal address, after which no kernel runs
            raise KilnError(
                f"The device failed while its fast path was checked: {first_line(error)}. "
                f"Add {options}, or see what `kilnlm doctor` finds."
            ) from None
        if verdict.fault:
            notices.warn(
                f"The fast path is wrong on {self.resolution.hardware['device']}: {verdict.fault}. The run goes on "
                f"with {options}, which is slower. `kilnlm doctor` tells more."
            )
            self._fall_back_to(keys)
            raise FellBack
        if verdict.obstacle and is_prepared:
            notices.note(f"The fast path could not be checked: {verdict.obstacle}.")

    def _fall_back_to(self, keys: dict[str, Any]) -> None:
        self.fallback_keys |= keys
        for key, value in keys.items():
            self._override(key, value, "the fast path failed its check")

    def _override(self, key: str, value: Any, reason: str) -> None:
        if value != self.config.values()[key]:
            self.resolution = replace(
                self.resolution,
                config=ResolvedConfig.of(self.config, {key: value}),
                choices=self.resolution.choices | {key: Choice(value, reason)},
            )

    def _store_notices(self) -> None:
        """A stream is still being read during training."""
        with suppress(OSError):  # a full disk has a message of its own
            record = self.run.record()
            if (extended := _with_new_notices(record)) != record:
                self.run.write_record(extended)

    def _try_micro_batch(self, engine: Engine) -> None:
        """The memory estimate behind the micro batch can be wrong, and other programs may hold memory too."""
        key, estimated = "train.micro_batch_size", self.config.train.micro_batch_size
        reason = f"{estimated} did not fit in a trial step"
        try:
            self._override(key, fitting_micro_batch_size(engine), reason)
        except RebuildWithMicroBatch as smaller:
            self._override(key, smaller.size, reason)
            raise
        engine.config = self.config

    def _record_out_of_memory(self, state: State) -> KilnError:
        """The job ends, as the other ranks cannot recover in step. The resume takes half the micro batch."""
        train = self.config.train
        size = min(train.micro_batch_size, ceil_div(train.batch_size, self.world.size))
        if size == 1 or not self.run.exists():
            return KilnError(
                f"Out of memory with a micro batch of {size}. Turn on activation checkpointing with "
                "--train.recompute, shard over more devices, or choose a smaller model or train.seq_len."
            )
        self.run.log_event(
            "out_of_memory", state.step, micro_batch_size=size, hardware=self.resolution.hardware
        )
        return KilnError(
            f"Out of memory in step {state.step + 1}, with a micro batch of {size}. "
            f"This resumes with {size // 2} and the same global batch: {self.run.resume_command()}"
        )

    def _write_run_files(self, state: State) -> None:
        run, resolution, tokenizer = self.run, self.resolution, self.data.tokenizer
        earlier = run.record() if self.is_resuming else None
        reasons = earlier.reasons if earlier else {}
        reasons |= {key: choice.reason for key, choice in resolution.choices.items()}
        described = self.extensions.describe(resolution.expected_steps) | describe_given_model(
            self.config.model
        )
        record = RunRecord(
            given=resolution.given,
            reasons=reasons,
            content=self.data.digests,
            hardware=resolution.hardware,
            data=self.data.summary,
            parameters=resolution.parameters,
            notices=earlier.notices if earlier else [],
            hardware_keys={
                key: value for key, value in self.config.values().items() if kind_of(key) == "hardware"
            },
            hub_listings=self.data.hub_listings,
            rating=resolution.rating,
            python=described | (earlier.python if earlier else {}),
        )
        run.write(self.config, _with_new_notices(record))
        if tokenizer and not run.tokenizer.exists():
            with atomic_folder(run.tokenizer) as draft:
                tokenizer.save(draft)
        save_model_code(run, self.config.model.arch)
        run.events.path.touch()
        record_fallback(run, resolution, self.fallback_keys, state.step)

        if self.is_resuming:
            run.log_event("resume", state.step, hardware=resolution.hardware)
        announce_start(run, resolution, state.step if self.is_resuming else None)


def _with_new_notices(record: RunRecord) -> RunRecord:
    new = [notice for notice in map(asdict, notices.collected()) if notice not in record.notices]
    return replace(record, notices=record.notices + new)
