"""What a run shows and logs as it goes. Only rank 0 writes."""

import math
from contextlib import ExitStack

import numpy as np

from kilnlm.config.resolved import ResolvedConfig
from kilnlm.data.sampling.batch import Sampler
from kilnlm.inference.evaluation import Score, combine_scores, perplexity
from kilnlm.models.built_in import training_flops_per_token
from kilnlm.models.protocol import EXPERT_LOAD
from kilnlm.runs.folder import RunFolder
from kilnlm.runs.logs import Row
from kilnlm.runtime import console, devices
from kilnlm.training.engine import Engine
from kilnlm.training.monitoring.expert_load import CollapseWatch
from kilnlm.training.monitoring.trackers import open_trackers
from kilnlm.training.state import State, StepResult

BUILT_IN_METRICS = frozenset(
    {
        "step",
        "tokens",
        "seconds",
        "loss",
        "lr",
        "grad_norm",
        "tokens_per_second",
        "perplexity",
        "epochs",
        "mfu",
    }
    | {"waited_seconds", "memory_bytes", "loss_is_estimate", "aux_loss", "val_loss", "val_bpb", EXPERT_LOAD}
)
_LOAD_DECIMALS = 5


class _Throughput:
    """Tokens/s of training time, since it was made."""

    def __init__(self, state: State) -> None:
        self._tokens = state.tokens
        self._seconds = state.seconds

    def tokens_per_second(self, state: State) -> float:
        return (state.tokens - self._tokens) / max(state.seconds - self._seconds, 1e-9)


class MetricsLogger:
    def __init__(
        self,
        run: RunFolder,
        config: ResolvedConfig,
        engine: Engine,
        sampler: Sampler,
        state: State,
        stack: ExitStack,
    ) -> None:
        self._run = run
        self._world = world = engine.world
        self._sampler = sampler
        self._total_steps = config.train.steps
        self._send = (
            stack.enter_context(open_trackers(run, config, state.step)) if world.is_rank_zero else None
        )
        self._show_progress = stack.enter_context(console.progress("Training"))
        self._since_start = _Throughput(state)
        self._since_last_row = _Throughput(state)
        self._lr = 0.0
        self._last_row_step = state.step if state.progress >= 1 else None  # only `on_end` is left then
        self._collapse = CollapseWatch()
        train = config.train
        self._loss_is_estimate = train.sampled_softmax > 0
        self._flops_per_token = training_flops_per_token(engine.model, train.seq_len, train.sampled_softmax)
        self._rating = run.record().rating if world.is_rank_zero else None

    def after_step(self, state: State, positions: range, result: StepResult, lr: float) -> None:
        self._lr = lr
        if result.skip_reason and self._world.is_rank_zero:
            reason = "fp16 overflowed, so the loss scale is halved" if result.overflow else result.skip_reason
            self._run.log_event("skip", state.step, reason=reason, position=positions.start)
            console.warn(f"Step {state.step} was skipped: {reason}.")
        if EXPERT_LOAD in result.metrics and not result.skip_reason:
            self._collapse.add(state.step, result.metrics[EXPERT_LOAD])
        total_steps = self._total_steps or state.planned_steps
        step = f"step {state.step}/{total_steps}" if total_steps else f"step {state.step}"
        speed = console.format_count(self._since_start.tokens_per_second(state))
        loss = "estimated loss" if self._loss_is_estimate else "loss"
        self._show_progress(state.progress, f"{step}  {loss} {result.loss:.3f}  {speed} tokens/s")

    def replanned(self, state: State) -> None:
        if self._world.is_rank_zero:
            spent = round(state.spent, 2)
            self._run.log_event(
                "replan", state.step, steps=state.planned_steps, progress=state.progress, seconds_spent=spent
            )

    def step_metrics(self, state: State, result: StepResult) -> Row:
        """What every rank knows of the last step."""
        row: Row = {
            "step": state.step,
            "tokens": state.tokens,
            "seconds": state.seconds,
            "loss": result.loss,
            "lr": self._lr,
            "grad_norm": result.grad_norm,
        }
        return row | result.metrics

    def write_row(self, state: State, metrics: Row) -> None:
        """`metrics`, and the speed and the memory, as a row of `metrics.jsonl`. It also goes to the trackers."""
        if self._send is None:
            return
        if state.step == self._last_row_step:
            self._amend_row(metrics)
            return
        speed = self._since_last_row.tokens_per_second(state)
        self._since_last_row = _Throughput(state)
        row: Row = metrics | {
            "tokens_per_second": speed,
            "perplexity": perplexity(metrics["loss"]),
            "epochs": self._sampler.epochs_at(state.position),
            "waited_seconds": state.waited,
            "memory_bytes": devices.peak_memory(self._world.device),
        }
        if self._loss_is_estimate and state.step:
            row["loss_is_estimate"] = True
        if self._rating:
            row["mfu"] = speed * self._flops_per_token / (self._rating.peak_flops * self._world.size)
        if EXPERT_LOAD in row:
            row |= _expert_metrics(row[EXPERT_LOAD])
        source_epochs = self._sampler.source_epochs_at(state.position)
        if len(source_epochs) > 1:
            row |= {f"epochs/{name}": epochs for name, epochs in source_epochs.items()}
        if "val_loss" in row:
            _announce(row)
        self._run.metrics.append(row)
        self._send(row)
        self._last_row_step = state.step

    def _amend_row(self, metrics: Row) -> None:
        """A step has one row, also where a callback logs after it was written."""
        assert self._send is not None
        added = {
            name: value for name, value in metrics.items() if name.partition("/")[0] not in BUILT_IN_METRICS
        }
        self._run.metrics.amend_last(added)
        self._send(added | {"step": metrics["step"]})


def validation_metrics(scores: dict[str, Score]) -> Row:
    """Of all sources together, and of each where there are several."""
    row = _validation_metrics(combine_scores(scores)) if scores else {}
    if len(scores) > 1:
        for name, score in scores.items():
            row |= _validation_metrics(score, suffix=f"/{name}")
    return row


def _expert_metrics(load: list[list[float]]) -> Row:
    """Trackers take numbers alone, so they get the extremes, as multiples of an even share."""
    shares = np.array(load)
    return {
        EXPERT_LOAD: shares.round(_LOAD_DECIMALS).tolist(),
        "max_expert_load": float(shares.max() * shares.shape[1]),
        "min_expert_load": float(shares.min() * shares.shape[1]),
    }


def _validation_metrics(score: Score, suffix: str = "") -> Row:
    metrics = {"loss": score.loss, "bpb": score.bits_per_byte, **score.details}
    return {f"val_{name}{suffix}": value for name, value in metrics.items()}


def _announce(row: Row) -> None:
    message = f"Step {row['step']}: validation loss {row['val_loss']:.4f}"
    if row["val_bpb"] and math.isfinite(row["val_bpb"]):
        message += f", {row['val_bpb']:.3f} bits per byte"
    console.say(message)
