"""One rank's part in a training job, from the config to the exported model."""

import gc
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from kilnlm.api.inputs import find_tokenizer, open_data, survey_data
from kilnlm.config.tree import Config
from kilnlm.config.values import seconds
from kilnlm.data.corpus import Survey, resolve_tokenizer
from kilnlm.exporters.hf import export_hf
from kilnlm.planning.architecture import adopt_architecture
from kilnlm.planning.choices import Choices
from kilnlm.planning.continuing import content_differences, inherited_keys, refuse_another_run
from kilnlm.planning.derive import derive
from kilnlm.planning.hardware import describe_hardware
from kilnlm.reporting import leave_report
from kilnlm.runs.checkpoints import Checkpoint
from kilnlm.runs.folder import Record, RunFolder
from kilnlm.runs.saved import SavedModel
from kilnlm.runtime import console, devices
from kilnlm.runtime.errors import KilnError, UserError
from kilnlm.runtime.files import atomic_folder
from kilnlm.runtime.launch import Placement
from kilnlm.runtime.world import World, join
from kilnlm.tokenizers import Tokenizer, has_tokenizer, load_tokenizer
from kilnlm.training.engine import Engine
from kilnlm.training.loop import train_to_the_end
from kilnlm.training.preflight import preflight
from kilnlm.training.recovery import RolledBack, newest_good, recorded
from kilnlm.training.sizing import find_micro_batch
from kilnlm.training.state import State
from kilnlm.training.trainer import Data, Trainer


def run_job(run: RunFolder, config: Config, place: Placement) -> None:
    found = survey_data(config)
    with ExitStack() as lock:
        with join(devices.device_type(config.train.device), place, seconds(config.train.timeout)) as world:
            world.by_leader(lambda: lock.enter_context(run.locked()))
            with ExitStack() as stack:
                job = _Job(run, config, world, found, stack)
                state = job.train()
        if world.leads:  # from files alone, so the other ranks need not wait
            job.finish(state)


class _Job:
    def __init__(self, run: RunFolder, config: Config, world: World, found: Survey, stack: ExitStack) -> None:
        self.run, self.world = run, world
        hardware = describe_hardware(world)
        earlier = world.by_leader(lambda: run.record() if run.exists() else None)
        keys = world.by_leader(lambda: inherited_keys(run, config, hardware) if earlier else config.given())
        self.choices = choices = Choices(keys)
        if not earlier:
            adopt_architecture(choices)
        tokenizer = self._stored_tokenizer(earlier) if earlier else find_tokenizer(choices, found)
        corpus = stack.enter_context(open_data(choices, tokenizer))
        content = corpus.identity() | ({"the tokenizer": tokenizer.fingerprint} if tokenizer else {})
        if earlier:
            refuse_another_run(run, content_differences(earlier, content))
        model, sampler, held_out = derive(choices, corpus, found.text_bytes, world)
        choices.keys = world.by_leader(lambda: choices.keys)  # nodes may differ; the first one decides

        resolved, parameters = choices.config(), sum(parameter.numel() for parameter in model.parameters())
        self.record = replace(
            earlier or Record({}),
            given=config.given(),
            content=content,
            hardware=hardware,
            data=corpus.summary(),
            parameters=parameters,
        )
        self.data = Data(sampler, held_out, tokenizer)
        if resolved.checkpoint.export == "best" and not self.data.held_out:
            raise UserError(
                "checkpoint.export is best, but nothing is held out. Give --val, or a data.val_fraction."
            )
        devices.tune(world.device, resolved.train.threads or 1)
        self.resuming = earlier is not None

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
        while True:
            checkpoint, state = newest_good(self.run, self.world) if self.resuming else (None, State())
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
                preflight(engine, self.data.sampler.batch(range(1)))
            self._choose_micro_batch(engine)
            engine.config = self.choices.config()
            self.world.by_leader(partial(self._begin, engine.config, state))
            engine.start(state)
            with ExitStack() as stack:
                train_to_the_end(Trainer(self.run, engine, self.data, state, stack))
        except (RuntimeError, MemoryError) as error:
            if not devices.is_out_of_memory(error):
                raise
            raise self._out_of_memory(state) from None

    def _choose_micro_batch(self, engine: Engine) -> None:
        choices = self.choices
        if choices["train.micro_batch_size"] is None:
            choices.fill(
                "train.micro_batch_size", find_micro_batch(engine), "the most that fits and gains speed"
            )
        failures = self.world.by_leader(partial(recorded, self.run, "out_of_memory"))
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

    def finish(self, state: State) -> None:
        run = self.run
        if not state.updates:
            raise KilnError(f"Every step was skipped, so nothing was learnt. {run.events.path} says why.")
        source = Checkpoint.at(run.checkpoints, state.step)
        if self.choices["checkpoint.export"] == "best" and state.best_step:
            best = Checkpoint.at(run.checkpoints, state.best_step)
            if damage := best.damage(skip="optimizer"):
                console.warn(
                    f"The best checkpoint, {best.path}, cannot be used ({damage}), so the last one is."
                )
            source = source if damage else best
        if not source.path.exists():
            raise KilnError(
                "The last weights are not finite, so there is no model. Train with a lower --optim.lr."
            )
        exported = recorded(run, "export")
        if not run.model.exists() or not exported or exported[-1]["step"] != source.step:
            export_hf(SavedModel(source.path, trusted=True), run.model)
            run.note("export", source.step)
        leave_report(run)
        skipped = f", {state.step - state.updates} of them skipped" if state.step > state.updates else ""
        console.say(
            f"Trained for {state.step} steps{skipped}: {console.count(state.tokens)} tokens, "
            f"{run.metrics.last().get('epochs', 0):.3g} epochs, in {console.duration(state.seconds)}. "
            f"The model of step {source.step} is in {run.model}."
        )
