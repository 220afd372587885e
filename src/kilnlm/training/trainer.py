"""The moves that the loop makes."""

import math
import time
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

import torch

from kilnlm.config.files import write_config
from kilnlm.config.values import seconds
from kilnlm.data.batch import IGNORE, HeldOut, Sampler
from kilnlm.inference.evaluation import Score, overall, score
from kilnlm.inference.generation import Sampling, continue_ids, decode_stream, prompt_ids
from kilnlm.models.protocol import model_arguments
from kilnlm.runs.checkpoints import prune
from kilnlm.runs.folder import RunFolder
from kilnlm.runs.saved import model_description
from kilnlm.runs.saving import Contents, Saver
from kilnlm.runtime import console
from kilnlm.runtime.files import write_json
from kilnlm.runtime.launch import stop_file
from kilnlm.runtime.signals import stop_requests
from kilnlm.tokenizers import Tokenizer
from kilnlm.training.engine import Engine
from kilnlm.training.feed import Feed
from kilnlm.training.guard import find_trouble, troubled
from kilnlm.training.monitor import Monitor
from kilnlm.training.pace import fixed_pace, stream_pace
from kilnlm.training.recovery import RolledBack, honour_rollbacks, record_rollback, recorded
from kilnlm.training.schedules import lr_factor
from kilnlm.training.state import Outcome, State
from kilnlm.training.timing import Deadline
from kilnlm.training.trackers import open_trackers


@dataclass(frozen=True)
class Data:
    sampler: Sampler
    held_out: dict[str, HeldOut]
    tokenizer: Tokenizer | None


class Trainer:
    def __init__(self, run: RunFolder, engine: Engine, data: Data, state: State, stack: ExitStack) -> None:
        self.run, self.engine, self.data, self.state = run, engine, data, state
        self.config, self.world, train = engine.config, engine.world, engine.config.train
        self.pace = (fixed_pace if train.steps else stream_pace)(train, data.sampler)
        self.rollbacks = self.world.by_leader(partial(recorded, run, "rollback"))
        self.feed = stack.enter_context(closing(Feed(data.sampler, self.world, train.micro_batch_size or 1)))
        self.saver = stack.enter_context(closing(Saver(run.checkpoints, self.world, seconds(train.timeout))))
        track = stack.enter_context(open_trackers(run, self.config, state.step)) if self.world.leads else None
        show = stack.enter_context(console.progress("Training"))
        self.monitor = Monitor(run, engine, data.sampler, state, show, track)
        self.stop, self.stop_file = stack.enter_context(stop_requests()), stop_file()
        shares = engine.share_to_save().values()
        self.deadline = Deadline(
            train, sum(tensor.nbytes for share in shares for _, tensor in share.values())
        )

    def step(self) -> tuple[range, Outcome]:
        state, began = self.state, time.perf_counter()
        honour_rollbacks(state, self.rollbacks)
        stride = self.pace(state)
        pieces = self.feed.take(stride.rows, more=stride.progress < 1)
        state.waited += time.perf_counter() - began
        factor = lr_factor(self.config.optim, state.step, state.progress, stride.progress)
        stop = self.deadline.near() or bool(self.stop.reason or (self.stop_file and self.stop_file.exists()))
        outcome = self.engine.measure(pieces, state, factor * (self.config.optim.lr or 0), stop)
        self.saver.release()
        self.engine.update(state, outcome, factor)
        state.step, state.position, state.progress = state.step + 1, stride.rows.stop, stride.progress
        state.tokens += outcome.tokens
        state.seconds += time.perf_counter() - began
        self.monitor.stepped(state, stride.rows, outcome)
        return stride.rows, outcome

    def roll_back_if_needed(self, rows: range, outcome: Outcome) -> None:
        if trouble := find_trouble(self.config.guard, self.state, rows, outcome, self._loss_of_batch_at):
            self.saver.wait()
            sampler, tokenizer = self.data.sampler, self.data.tokenizer
            self.world.by_leader(
                partial(record_rollback, self.run, self.config, self.state, trouble, sampler, tokenizer)
            )
            raise RolledBack

    def _loss_of_batch_at(self, position: int) -> float:
        totals = torch.zeros(2)
        with self.engine.inference():
            for _, batch in self.feed.read(range(position, position + (self.config.train.batch_size or 1))):
                loss = self.engine.model(**model_arguments(batch, self.world.device)).loss
                totals += torch.tensor([loss.item(), (batch.targets != IGNORE).sum()])
        self.world.sum(totals)
        return (totals[0] / totals[1]).item()

    def evaluate(self) -> dict[str, Score]:
        with self.engine.inference():
            self._sample()
            rows = self.config.train.micro_batch_size or 1
            return {
                name: score(self.engine.model, held, self.world, rows)
                for name, held in self.data.held_out.items()
            }

    def _sample(self) -> None:
        tokenizer, log, context = self.data.tokenizer, self.config.log, self.config.train.seq_len or 1
        if tokenizer is None or not (self.world.leads or self.engine.layout.shards > 1):
            return
        for prompt in log.prompts:
            start = prompt_ids(tokenizer, prompt, self.config.data.marks)
            count = log.sample_tokens * tokenizer.ids_per_symbol
            # Run to the full count, EOS or not, so that sharded ranks stay in step.
            ids = list(
                continue_ids(
                    self.engine.model,
                    start,
                    count,
                    Sampling(0),
                    vocab_size=tokenizer.vocab_size,
                    context=context,
                )
            )
            if self.world.leads:
                text = "".join(decode_stream(tokenizer, start, ids))
                self.run.samples.append({"step": self.state.step, "prompt": prompt, "text": text})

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
            state.extra_steps = [*state.extra_steps[-2:], state.step]
        snapshot = asdict(state)
        description = model_description(self.engine.model, tokenizer, self.config)
        # While in trouble, every earlier checkpoint is one that a rollback may need.
        limit = None if keep == "all" or troubled(state) else int(keep)
        protected = [state.best_step] if self._keeps_best else []

        def describe(folder: Path) -> None:
            self.run.metrics.flush()
            write_json(folder / "state.json", snapshot)
            write_json(folder / "config.json", description)
            write_config(folder / "config.yaml", self.config)
            self.engine.model.save_code(folder)
            if tokenizer:
                tokenizer.save(folder, add_bos=self.config.data.marks == "bos_eos")

        published = partial(prune, self.run.checkpoints, limit, protected, snapshot["extra_steps"])
        self.saver.save(state.step, Contents(self.engine.share_to_save(), describe, published))
