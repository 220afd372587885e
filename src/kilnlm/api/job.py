"""One rank's part in a training job, from the config to the exported model."""

import gc
import time
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from kilnlm.api.finishing import finish
from kilnlm.api.inputs import find_tokenizer, open_data, survey_data
from kilnlm.config.schema import Config
from kilnlm.config.values import seconds
from kilnlm.data.corpus import resolve_tokenizer
from kilnlm.models.build import count_parameters
from kilnlm.planning.architecture import adopt_architecture, warn_of_another_tokenizer
from kilnlm.planning.branching import branch_keys, branched, fitted_context_warmup
from kilnlm.planning.choices import Choices
from kilnlm.planning.continuing import content_differences, inherited_keys, refuse_another_run
from kilnlm.planning.derive import derive
from kilnlm.planning.hardware import Machine, choose_threads
from kilnlm.planning.speed import Speed
from kilnlm.reporting.curves import warm_up_plotting
from kilnlm.reporting.page import leave_report
from kilnlm.runs.checkpoints import Checkpoint
from kilnlm.runs.folder import Record, RunFolder
from kilnlm.runtime import clock, console, devices
from kilnlm.runtime.distributed import World, join
from kilnlm.runtime.errors import KilnError, Stopped, UserError
from kilnlm.runtime.files import atomic_folder
from kilnlm.runtime.launch import Placement
from kilnlm.tokenizers import Tokenizer, has_tokenizer, load_tokenizer
from kilnlm.training.engine import Engine
from kilnlm.training.loop import train_to_the_end
from kilnlm.training.recovery import RolledBack, newest_good, recorded
from kilnlm.training.startup.embedding_init import start_from_word_vectors
from kilnlm.training.startup.micro_batch import find_micro_batch
from kilnlm.training.startup.preflight import preflight
from kilnlm.training.state import State
from kilnlm.training.trainer import Data, Trainer

_WORTH_COLLECTING = 10**7  # parameters: the export loads the model again


def run_job(run: RunFolder, config: Config, place: Placement) -> None:
    with ExitStack() as lock:
        with join(devices.device_type(config.train.device), place, seconds(config.train.timeout)) as world:
            world.on_rank_zero(lambda: lock.enter_context(run.locked()))
            with ExitStack() as stack:
                job = _Job(run, config, world, stack)
                try:
                    state = job.train()
                except KilnError as error:
                    # One that was asked to stop may have only moments left.
                    if (
                        world.is_rank_zero
                        and run.metrics.last()
                        and not isinstance(error, Stopped | UserError)
                    ):
                        leave_report(run)
                    raise
        if world.is_rank_zero:
            if job.record.parameters > _WORTH_COLLECTING:
                gc.collect()
            finish(run, state)


class _Job:
    def __init__(self, run: RunFolder, config: Config, world: World, stack: ExitStack) -> None:
        self.run, self.world, machine = run, world, Machine.of(world)
        earlier = world.on_rank_zero(lambda: run.record() if run.exists() else None)
        self.resuming = earlier is not None
        self.choices = choices = Choices(world.on_rank_zero(partial(self._keys, config, machine)))
        choices.is_new = not earlier
        found = survey_data(choices.config())
        devices.tune(world.device, choose_threads(choices, machine))
        if choices["budget"]:
            warm_up_plotting()  # now, as its first use on a machine can take seconds
            choices.speed = world.on_rank_zero(partial(Speed.measured, world.device, machine, choices))
            choices.elapsed = world.on_rank_zero(clock.elapsed)
        if from_the_start := not earlier and not config.branch_from:
            adopt_architecture(choices)
        tokenizer = self._stored_tokenizer(earlier) if earlier else find_tokenizer(choices, found)
        if from_the_start:
            warn_of_another_tokenizer(choices.config().model, tokenizer)
        corpus = stack.enter_context(open_data(choices, tokenizer))
        content = corpus.identity() | ({"the tokenizer": tokenizer.fingerprint} if tokenizer else {})
        if earlier:
            refuse_another_run(run, content_differences(earlier, content))
        choices.elapsed = world.on_rank_zero(clock.elapsed)
        model, sampler, held_out, steps = derive(choices, corpus, tokenizer, found.text_bytes, machine)
        if config.branch_from and not earlier and config.train.context_warmup is None:
            choices.keys["train.context_warmup"] = fitted_context_warmup(choices.config(), sampler, steps)
        choices.keys = world.on_rank_zero(lambda: choices.keys)  # nodes may differ; the first decides

        self.record = replace(
            earlier or Record({}),
            given=config.given(),
            content=content,
            hardware=machine.described(),
            data=corpus.summary(),
            parameters=count_parameters(model),
        )
        self.data = Data(sampler, held_out, tokenizer, steps)
        if choices["checkpoint.export"] == "best" and not held_out:
            raise UserError(
                "checkpoint.export is best, but nothing is held out. Give --val, or a data.val_fraction."
            )

    def _keys(self, config: Config, machine: Machine) -> dict[str, Any]:
        if self.resuming:
            return inherited_keys(self.run, config, machine.described())
        return branch_keys(config) if config.branch_from else config.given()

    def _stored_tokenizer(self, earlier: Record) -> Tokenizer | None:
        """The run's own copy serves, unless the command names one that may have changed."""
        if (spec := self.choices["tokenizer"]) is None:
            return None
        named_anew = spec != self.run.config().tokenizer or (Path(spec).is_absolute() and Path(spec).exists())
        if named_anew or not has_tokenizer(self.run.tokenizer):
            tokenizer = resolve_tokenizer(spec, self.choices.config().data)
        else:
            tokenizer = load_tokenizer(str(self.run.tokenizer))
        if tokenizer.fingerprint != earlier.content.get("the tokenizer"):
            refuse_another_run(self.run, [f"the tokenizer ({spec}) has changed"])
        return tokenizer

    def train(self) -> State:
        spent_before = None
        while True:
            checkpoint, state = newest_good(self.run, self.world) if self.resuming else (None, State())
            if checkpoint is None and (origin := self.choices["branch_from"]):
                arguments = (
                    self.choices.config(),
                    self.record.content,
                    self.data.sampler,
                    self.data.expected_steps,
                )
                checkpoint, state = (
                    Checkpoint(Path(origin)),
                    self.world.on_rank_zero(partial(branched, *arguments)),
                )
            # After a rollback the state's time includes this command's, which the clock counts already.
            state.spent = spent_before = state.spent if spent_before is None else spent_before
            if state.progress >= 1:
                console.say(f"{self.run.path} has finished its {state.step} steps already.")
                return state
            try:
                self._train_from(checkpoint, state)
                return state
            except RolledBack:
                self.resuming = True
            gc.collect()  # the old model must be gone before the next is made

    def _train_from(self, checkpoint: Checkpoint | None, state: State) -> None:
        try:
            engine = Engine(self.choices.config(), self.world, checkpoint)
            if not checkpoint:
                self._first_weights(engine, state)
            self._choose_micro_batch(engine)
            engine.config = self.choices.config()
            self.world.on_rank_zero(partial(self._begin, engine.config, state))
            engine.start(state)
            with ExitStack() as stack:
                trainer = Trainer(self.run, engine, self.data, state, stack)
                if checkpoint and checkpoint.path.parent != self.run.checkpoints:
                    trainer.save(regular=True)  # so that a branch outlives its origin
                train_to_the_end(trainer)
        except (RuntimeError, MemoryError) as error:
            if not devices.is_out_of_memory(error):
                raise
            raise self._out_of_memory(state) from None

    def _first_weights(self, engine: Engine, state: State) -> None:
        if engine.config.train.counted_tokens:
            if engine.config.model.arch not in ("llama", "qwen3") or engine.config.model.init_from:
                raise UserError("train.counted_tokens serves a Llama or Qwen3 from scratch. Leave it out.")
            began, sampler = time.perf_counter(), self.data.sampler
            window = engine.config.data.shuffle_window // (engine.config.train.seq_len or 1)
            start_from_word_vectors(engine, sampler, sampler.sequences_per_epoch or max(1, window))
            state.seconds += time.perf_counter() - began  # it is learning, so it counts as training time
        preflight(engine)

    def _choose_micro_batch(self, engine: Engine) -> None:
        choices = self.choices
        if choices["train.micro_batch_size"] is None:
            choices.fill(
                "train.micro_batch_size", find_micro_batch(engine), "the most that fits and gains speed"
            )
        failures = self.world.on_rank_zero(partial(recorded, self.run, "out_of_memory"))
        here = [
            failure["micro_batch_size"] for failure in failures if failure["hardware"] == self.record.hardware
        ]
        if here and choices["train.micro_batch_size"] >= min(here) > 1:
            choices.keys["train.micro_batch_size"] = min(here) // 2
            choices.reasons["train.micro_batch_size"] = f"{min(here)} ran out of memory"

    def _out_of_memory(self, state: State) -> KilnError:
        share = -(-self.choices["train.batch_size"] // self.world.size)
        size = min(self.choices["train.micro_batch_size"] or 1, share)
        if size == 1 or not self.run.exists():
            return KilnError(
                "Out of memory with one sequence at a time. Set --train.recompute, shard over more devices, "
                "or choose a smaller model or train.seq_len."
            )
        self.run.note("out_of_memory", state.step, micro_batch_size=size, hardware=self.record.hardware)
        return KilnError(
            f"Out of memory in step {state.step + 1}, with a micro batch of {size}. "
            f"This goes on with {size // 2} and the same global batch: {self.run.resume_command()}"
        )

    def _begin(self, config: Config, state: State) -> None:
        run, record, tokenizer = self.run, self.record, self.data.tokenizer
        if lines := self.choices.lines():
            console.say("\n".join(["Chosen for this run:", *lines]))
        record.reasons |= self.choices.reasons
        self.choices.reasons = {}
        run.write(config, record)
        if tokenizer and not run.tokenizer.exists():
            with atomic_folder(run.tokenizer) as draft:
                tokenizer.save(draft)
        run.events.path.touch()
        if self.resuming:
            run.note("resume", state.step, hardware=record.hardware)
        verb = f"Resuming {run.path} from step {state.step}:" if self.resuming else "Training"
        console.say(
            f"{verb} {console.count(record.parameters)} parameters on {self.world.size} x {record.hardware['device']}."
        )
