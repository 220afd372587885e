"""The training loop, for every architecture and any number of ranks."""

import math
import time
from contextlib import ExitStack, closing, nullcontext
from dataclasses import replace
from functools import partial

import torch

from kilnlm.config.resolved import ResolvedConfig
from kilnlm.data.sampling.prefetch import MicroBatch, Prefetcher
from kilnlm.inference.evaluation import Score, score, total_cross_entropy
from kilnlm.inference.samples import greedy_samples
from kilnlm.models.built_in import full_softmax_cost
from kilnlm.runs.folder import RunFolder
from kilnlm.runs.logs import Row
from kilnlm.training.budget_pace import BudgetPace, max_epochs
from kilnlm.training.checkpointer import Checkpointer
from kilnlm.training.engine import Engine
from kilnlm.training.extensions.callback_runner import CallbackRunner
from kilnlm.training.extensions.extensions import Extensions
from kilnlm.training.monitoring.loss_probe import log_probe_loss
from kilnlm.training.monitoring.loss_spikes import find_divergence
from kilnlm.training.monitoring.metrics_logger import MetricsLogger, validation_metrics
from kilnlm.training.optim.schedules import lr_factor, warmup_seq_len
from kilnlm.training.pace import FixedPace, Pace, StreamPace
from kilnlm.training.recovery import RolledBack, record_rollback, skip_rolled_back_data
from kilnlm.training.startup.token_counts import candidate_sampler
from kilnlm.training.state import State, StepResult
from kilnlm.training.stopping import Stopper
from kilnlm.training.timing import IntervalTimer, shutdown_seconds
from kilnlm.training.training_data import TrainingData


class Trainer:
    def __init__(
        self,
        run: RunFolder,
        config: ResolvedConfig,
        engine: Engine,
        data: TrainingData,
        state: State,
        expected_steps: int,
        extensions: Extensions,
        stack: ExitStack,
    ) -> None:
        """Its threads and signal handlers last until `stack` closes."""
        self.run = run
        self.config = config
        self.engine = engine
        self.data = data
        self.state = state
        self.world = world = engine.world
        self.rollbacks = world.on_rank_zero(partial(run.events_of, "rollback"))
        started = time.perf_counter()
        candidates = candidate_sampler(config, engine.model.vocab_size, data.sampler)
        state.seconds += time.perf_counter() - started
        self.prefetcher = stack.enter_context(
            closing(Prefetcher(data.sampler, world, config.train.micro_batch_size, candidates))
        )
        self.extensions = extensions
        self.callbacks = CallbackRunner(extensions, run, engine, data.tokenizer, state)
        self.checkpointer = stack.enter_context(
            closing(Checkpointer(run, config, engine, data.tokenizer, extensions.callback_states))
        )
        self.logger = MetricsLogger(run, config, engine, data.sampler, state, stack)
        self.stopper = Stopper(run, config, world, self.checkpointer.bytes_per_rank, stack)
        self.pace = self._make_pace(expected_steps)

    def train(self) -> None:
        config, state, callbacks = self.config, self.state, self.callbacks
        log_interval = IntervalTimer(config.log.every)
        eval_interval = IntervalTimer(config.eval.every)
        log_probe_loss(self.run, self.engine, self.data, state)
        if state.step == 0 and self.engine.may_be_pretrained and self.data.validation_sets:
            self._score_starting_weights()
        while state.progress < 1:
            positions, result = self.train_step()
            self._roll_back_if_diverged(positions, result)
            metrics = self.logger.step_metrics(state, result)
            callbacks.call("on_step", metrics)
            callbacks.end_run_if_asked()

            scores = {}
            if eval_interval.is_due(state.step, result.clock) or state.progress >= 1:
                scores = self.evaluate(metrics)
                callbacks.end_run_if_asked()
            is_last = state.progress >= 1
            stops = not is_last and (result.stop_requested or state.step == config.train.stop_at_step)
            if is_last:
                log_probe_loss(self.run, self.engine, self.data, state)
            logged = callbacks.take_logged()
            if log_interval.is_due(state.step, result.clock) or scores or is_last or logged:
                self.logger.write_row(state, metrics | logged)
            if self.checkpointer.save_if_due(state, result.clock, scores, is_final=is_last or stops):
                self._call_once_saved("on_checkpoint", metrics | logged)
            if stops:
                self.checkpointer.saver.wait()
                raise self.stopper.stopped(state.step)
        self.checkpointer.saver.wait()
        if self.extensions.listens_to("on_end"):
            self._call_once_saved("on_end", self.world.on_rank_zero(self.run.metrics.last))

    def train_step(self) -> tuple[range, StepResult]:
        """One optimizer step. Returns the positions of its sequences, and what it measured."""
        config, state = self.config, self.state
        started = time.perf_counter()
        skip_rolled_back_data(state, self.rollbacks)
        positions, next_progress = self.pace.next_step(state)
        micro_batches = self.prefetcher.take(positions, prefetch_next=next_progress < 1)
        seq_len = warmup_seq_len(config.train, state.progress)
        micro_batches = [MicroBatch(where, batch.split_sequences(seq_len)) for where, batch in micro_batches]
        state.waited += time.perf_counter() - started

        result = self.engine.forward_backward(
            micro_batches, state.loss_scale, request_stop=self.stopper.is_requested()
        )
        self.checkpointer.saver.release()  # a checkpoint that is being written must not see the update
        state.lr_factor = state.lr_scale * self._lr_factor(next_progress)
        self.engine.optimizer_step(state, result, state.lr_factor, next_progress)

        state.step += 1
        state.position = positions.stop
        state.progress = next_progress
        state.tokens += result.tokens
        state.seconds += time.perf_counter() - started
        self.pace.after_step(state, result.clock)
        self.logger.after_step(state, positions, result, lr=state.lr_factor * self.engine.optimizer.peak_lr)
        return positions, result

    def evaluate(self, metrics: Row) -> dict[str, Score]:
        """The score of each validation set, which is also added to `metrics`. Writes the samples too."""
        model, config = self.engine.model, self.config
        self.pace.before_evaluation()
        with self.engine.inference_mode():
            self._write_samples()
            scores = {
                name: score(
                    model,
                    validation_set,
                    self.world,
                    config.train.micro_batch_size,
                    by_distance=config.eval.by_distance,
                )
                for name, validation_set in self.data.validation_sets.items()
            }
        scores |= {name: replace(scores[name], counts_in_total=False) for name in self.data.forgetting_sets}
        if scores:
            metrics |= validation_metrics(scores)
            self.callbacks.call("on_evaluation", metrics)
        return scores

    def _lr_factor(self, next_progress: float) -> float:
        if self.extensions.schedule:
            return self.extensions.lr_factor(self.state.step, self.state.progress)
        return lr_factor(self.config.optim, self.state.step, self.state.progress, next_progress)

    def _score_starting_weights(self) -> None:
        """The row of step 0, which shows what the run gains. Its `loss` is that of the first batch."""
        metrics: Row = {"step": 0, "tokens": 0, "seconds": 0.0, "lr": 0.0, "grad_norm": 0.0}
        metrics["loss"] = self._loss_of_batch_at(self.state.position)
        self.evaluate(metrics)
        self.logger.write_row(self.state, metrics | self.callbacks.take_logged())

    def _call_once_saved(self, event: str, metrics: Row) -> None:
        if not self.extensions.listens_to(event):
            return
        self.checkpointer.saver.wait()
        self.world.all_gather(None)  # rank 0 is the last to finish it
        self.callbacks.call(event, metrics)
        if logged := self.callbacks.take_logged():
            self.logger.write_row(self.state, metrics | logged)

    def _write_samples(self) -> None:
        config, tokenizer = self.config, self.data.tokenizer
        is_sharded = self.engine.layout.shards > 1  # then every rank must take part in each forward pass
        if tokenizer is None or not (self.world.is_rank_zero or is_sharded):
            return
        # FSDP has cast the weights already. Elsewhere autocast would cast them all again for each token.
        with nullcontext() if is_sharded else torch.autocast(self.world.device.type, enabled=False):
            for sample in greedy_samples(
                self.engine.model,
                tokenizer,
                config.log.prompts,
                length=config.log.sample_tokens,
                context=config.train.seq_len,
                marks=config.data.marks,
                as_chat=self.data.has_conversations,
                may_stop_early=not is_sharded,
            ):
                if self.world.is_rank_zero:
                    self.run.samples.append({"step": self.state.step} | sample)

    def _roll_back_if_diverged(self, positions: range, result: StepResult) -> None:
        reason = find_divergence(self.config.guard, self.state, positions, result, self._loss_of_batch_at)
        if reason:
            self.checkpointer.saver.wait()
            self.world.on_rank_zero(
                partial(record_rollback, self.run, self.config, self.state, reason, self.data)
            )
            raise RolledBack

    def _loss_of_batch_at(self, position: int) -> float:
        micro_batches = self.prefetcher.read(range(position, position + self.config.train.batch_size))
        with self.engine.inference_mode():
            nats, targets = total_cross_entropy(
                self.engine.model, [batch for _, batch in micro_batches], self.world
            )
        return nats / targets if targets else math.nan

    def _make_pace(self, expected_steps: int) -> Pace:
        config, train, sampler = self.config, self.config.train, self.data.sampler
        if config.budget:
            checkpoint_bytes = self.checkpointer.bytes_per_rank * self.world.size
            scoring_cost = full_softmax_cost(self.engine.model, train.seq_len, train.sampled_softmax)
            return BudgetPace(
                self.state,
                sampler,
                budget=config.budget,
                max_epochs=max_epochs(config),
                batch_size=train.batch_size,
                expected_steps=expected_steps,
                eval_every=config.eval.every,
                validation_sequences=scoring_cost * sum(map(len, self.data.validation_sets.values())),
                shutdown_seconds=self.world.on_rank_zero(partial(shutdown_seconds, checkpoint_bytes)),
                on_replan=self.logger.replanned,
            )
        if train.steps:
            return FixedPace(train.steps, train.batch_size, train.epochs, sampler)
        assert train.epochs is not None
        return StreamPace(train.epochs, train.batch_size, sampler)
