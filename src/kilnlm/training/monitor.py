"""What a run shows and logs as it goes."""

import math
from collections.abc import Callable
from typing import Any

from kilnlm.data.sampling.batch import Sampler
from kilnlm.inference.evaluation import Score, overall, perplexity
from kilnlm.runs.folder import RunFolder
from kilnlm.runs.logs import Row
from kilnlm.runtime import console, devices
from kilnlm.training.engine import Engine
from kilnlm.training.state import Outcome, State


class Monitor:
    def __init__(
        self,
        run: RunFolder,
        engine: Engine,
        sampler: Sampler,
        state: State,
        show: console.Progress,
        track: Callable[[Row], None] | None,
    ) -> None:
        self.run, self.world, self.sampler, self.show = run, engine.world, sampler, show
        self.track = track
        self.steps = engine.config.train.steps
        self.began = self.logged = state.tokens, state.seconds
        peak = devices.peak_flops(devices.device_name(self.world.device))
        flops = engine.model.flops_per_token(engine.config.train.seq_len or 1)
        self.best_speed = peak * self.world.size / flops if peak else None

    def stepped(self, state: State, rows: range, outcome: Outcome) -> None:
        if outcome.skipped and self.world.is_rank_zero:
            reason = "fp16 overflowed, so the loss scale is halved" if outcome.overflow else outcome.skipped
            self.run.note("skip", state.step, reason=reason, position=rows.start)
            console.warn(f"Step {state.step} was skipped: {reason}.")
        steps = self.steps or state.planned_steps
        step = f"step {state.step}/{steps}" if steps else f"step {state.step}"
        self.show(
            state.progress,
            f"{step}  loss {outcome.loss:.3f}  {console.count(_speed(self.began, state))} tokens/s",
        )

    def log(self, state: State, outcome: Outcome, scores: dict[str, Score]) -> None:
        if not self.world.is_rank_zero:
            return
        speed, self.logged = _speed(self.logged, state), (state.tokens, state.seconds)
        row: dict[str, Any] = {
            "step": state.step,
            "tokens": state.tokens,
            "seconds": state.seconds,
            "loss": outcome.loss,
            "lr": outcome.lr,
            "grad_norm": outcome.grad_norm,
            "tokens_per_second": speed,
            "perplexity": perplexity(outcome.loss),
            "epochs": self.sampler.epochs_at(state.position),
            "waited_seconds": state.waited,
            "memory_bytes": devices.peak_memory(self.world.device),
            **({"mfu": speed / self.best_speed} if self.best_speed else {}),
            **outcome.metrics,
        }
        if len(epochs := self.sampler.source_epochs_at(state.position)) > 1:
            row |= {f"epochs/{name}": passes for name, passes in epochs.items()}
        if scores:
            row |= _validation(overall(scores), "")
            for name, score in scores.items() if len(scores) > 1 else ():
                row |= _validation(score, f"/{name}")
            bits = (
                f", {row['val_bpb']:.3f} bits per byte"
                if row["val_bpb"] and math.isfinite(row["val_bpb"])
                else ""
            )
            console.say(f"Step {state.step}: validation loss {row['val_loss']:.4f}{bits}")
        self.run.metrics.append(row)
        if self.track:
            self.track(row)


def _speed(since: tuple[int, float], state: State) -> float:
    return (state.tokens - since[0]) / max(state.seconds - since[1], 1e-9)


def _validation(score: Score, suffix: str) -> dict[str, Any]:
    figures = {"loss": score.loss, "bpb": score.bits_per_byte, **score.details}
    return {f"val_{name}{suffix}": value for name, value in figures.items()}
