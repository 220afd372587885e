"""The moves that the loop makes."""

import math
import shutil
import time
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import torch

from kilnlm.config.values import seconds
from kilnlm.config.yaml_files import write_config
from kilnlm.data.sampling.batch import IGNORE_INDEX, Sampler, ValidationSet
from kilnlm.data.sampling.prefetch import Feed
from kilnlm.inference.evaluation import Score, overall, score
from kilnlm.inference.samples import greedy_samples
from kilnlm.models.protocol import model_arguments
from kilnlm.runs.checkpoint_saver import Contents, Saver
from kilnlm.runs.checkpoints import prune
from kilnlm.runs.folder import RunFolder
from kilnlm.runs.loading import model_description
from kilnlm.runtime import console
from kilnlm.runtime.files import write_json
from kilnlm.runtime.launch import stop_file
from kilnlm.runtime.signals import stop_requests
from kilnlm.tokenizers import Tokenizer
from kilnlm.training.budget_pace import BudgetPace
from kilnlm.training.engine import Engine
from kilnlm.training.guard import find_trouble, troubled
from kilnlm.training.monitor import Monitor
from kilnlm.training.optim.schedules import lr_factor
from kilnlm.training.pace import FixedPace, Pace, StreamPace, context_at
from kilnlm.training.recovery import RolledBack, honour_rollbacks, record_rollback, recorded
from kilnlm.training.state import Outcome, State
from kilnlm.training.timing import Deadline, closing_seconds
from kilnlm.training.trackers import open_trackers


@dataclass(frozen=True)
class Data:
    sampler: Sampler
    held_out: dict[str, ValidationSet]
    tokenizer: Tokenizer | None
    expected_steps: int


class Trainer:
    def __init__(self, run: RunFolder, engine: Engine, data: Data, state: State, stack: ExitStack) -> None:
        self.run, self.engine, self.data, self.state = run, engine, data, state
        self.config, self.world, train = engine.config, engine.world, engine.config.train
        self.rollbacks = self.world.on_rank_zero(partial(recorded, run, "rollback"))
        self.feed = stack.enter_context(closing(Feed(data.sampler, self.world, train.micro_batch_size or 1)))
        self.saver = stack.enter_context(closing(Saver(run.checkpoints, self.world, seconds(train.timeout))))
        track = (
            stack.enter_context(open_trackers(run, self.config, state.step))
            if self.world.is_rank_zero
            else None
        )
        show = stack.enter_context(console.progress("Training"))
        self.monitor = Monitor(run, engine, data.sampler, state, show, track)
        self.stop, self.stop_file = stack.enter_context(stop_requests()), stop_file()
        shares = engine.share_to_save().values()
        bytes_to_save = sum(tensor.nbytes for share in shares for _, tensor in share.values())
        self.deadline, self.pace = Deadline(train, bytes_to_save), self._pace(bytes_to_save)

    def _pace(self, bytes_to_save: int) -> Pace:
        config, data = self.config, self.data
        if not config.budget:
            return (FixedPace if config.train.steps else StreamPace)(config.train, data.sampler)

        def record(**details: float) -> None:
            if self.world.is_rank_zero:
                self.run.note("replan", self.state.step, **details)

        return BudgetPace(
            config,
            data.sampler,
            self.state,
            steps=data.expected_steps,
            held_out_rows=sum(map(len, data.held_out.values())),
            closing=self.world.on_rank_zero(partial(closing_seconds, bytes_to_save * self.world.size)),
            record=record,
        )

    def step(self) -> tuple[range, Outcome]:
        state, began = self.state, time.perf_counter()
        honour_rollbacks(state, self.rollbacks)
        stride = self.pace.stride(state)
        length = context_at(self.config.train, state.progress)
        pieces = [
            (rows, batch.split_sequences(length))
            for rows, batch in self.feed.take(stride.rows, stride.progress < 1)
        ]
        state.waited += time.perf_counter() - began
        factor = state.lr_scale * lr_factor(self.config.optim, state.step, state.progress, stride.progress)
        stop = self.deadline.near() or bool(self.stop.reason or (self.stop_file and self.stop_file.exists()))
        outcome = self.engine.measure(pieces, state, factor * (self.config.optim.lr or 0), stop)
        self.saver.release()
        self.engine.update(state, outcome, factor, stride.progress)
        state.step, state.position, state.progress = state.step + 1, stride.rows.stop, stride.progress
        state.tokens += outcome.tokens
        state.seconds += time.perf_counter() - began
        if isinstance(self.pace, BudgetPace):
            self.pace.observe(state, outcome.clock)
        self.monitor.stepped(state, stride.rows, outcome)
        return stride.rows, outcome

    def roll_back_if_needed(self, rows: range, outcome: Outcome) -> None:
        if trouble := find_trouble(self.config.guard, self.state, rows, outcome, self._loss_of_batch_at):
            self.saver.wait()
            sampler, tokenizer = self.data.sampler, self.data.tokenizer
            self.world.on_rank_zero(
                partial(record_rollback, self.run, self.config, self.state, trouble, sampler, tokenizer)
            )
            raise RolledBack

    def _loss_of_batch_at(self, position: int) -> float:
        totals = torch.zeros(2)
        with self.engine.inference():
            for _, batch in self.feed.read(range(position, position + (self.config.train.batch_size or 1))):
                loss = self.engine.model(**model_arguments(batch, self.world.device)).loss
                totals += torch.tensor([loss.item(), (batch.targets != IGNORE_INDEX).sum()])
        self.world.all_reduce(totals)
        return (totals[0] / totals[1]).item()

    def evaluate(self) -> dict[str, Score]:
        engine, tokenizer, config = self.engine, self.data.tokenizer, self.config
        if isinstance(self.pace, BudgetPace):
            self.pace.evaluated()
        with engine.inference():
            if tokenizer and (self.world.is_rank_zero or engine.layout.shards > 1):
                for row in greedy_samples(
                    engine.model,
                    tokenizer,
                    config.log.prompts,
                    length=config.log.sample_tokens,
                    context=config.train.seq_len or 1,
                    marks=config.data.marks,
                ):
                    if self.world.is_rank_zero:
                        self.run.samples.append({"step": self.state.step} | row)
            rows, by_distance = config.train.micro_batch_size or 1, bool(config.eval.by_distance)
            return {
                name: score(engine.model, held, self.world, rows, by_distance=by_distance)
                for name, held in self.data.held_out.items()
            }

    def starts_decay(self) -> bool:
        """Notes the last step at the full learning rate, from which the run can later be extended."""
        optim, state = self.config.optim, self.state
        decays = optim.schedule == "wsd" and 0 < 1 - optim.decay_fraction <= state.progress < 1
        if now := decays and state.stable_step is None and not troubled(state):
            state.stable_step = state.step
        return now

    def is_best(self, scores: dict[str, Score]) -> bool:
        """Notes a new lowest validation loss, and says whether it calls for a checkpoint."""
        state, loss = self.state, overall(scores).loss
        if troubled(state) or not loss < (math.inf if state.best_loss is None else state.best_loss):
            return False
        state.best_step, state.best_loss = state.step, loss
        return self._keeps_best

    @property
    def _keeps_best(self) -> bool:
        return self.config.checkpoint.keep_best or self.config.checkpoint.export == "best"

    def save(self, regular: bool) -> None:
        state, keep, tokenizer = self.state, self.config.checkpoint.keep, self.data.tokenizer
        if not regular:
            recent = [state.stable_step, state.best_step, *state.extra_steps[-2:]]
            state.extra_steps = [*(step for step in state.extra_steps if step in recent), state.step]
        snapshot = asdict(state)
        description = model_description(self.engine.model, tokenizer, self.config)
        # While in trouble, every earlier checkpoint is one that a rollback may need.
        limit = None if keep == "all" or troubled(state) else int(keep)
        protected = [state.stable_step, state.best_step if self._keeps_best else None]

        def describe(folder: Path) -> None:
            self.run.metrics.flush()
            write_json(folder / "state.json", snapshot)
            write_json(folder / "config.json", description)
            write_config(folder / "config.yaml", self.config)
            for code in self.engine.model.code_files():
                shutil.copyfile(code, folder / code.name)
            if tokenizer:
                tokenizer.save(folder, add_bos=self.config.data.marks == "bos_eos")

        published = partial(prune, self.run.checkpoints, limit, protected, snapshot["extra_steps"])
        self.saver.save(state.step, Contents(self.engine.share_to_save(), describe, published))
