"""`train --from`: a new run that goes on from a checkpoint's full state, under a new length or on other data."""

import math
from pathlib import Path
from typing import Any

from kilnlm.config.schema import LENGTH_KEYS, Config, kind_of, overlay
from kilnlm.config.yaml_files import read_keys
from kilnlm.data.sampling.batch import Sampler
from kilnlm.runs.checkpoints import Checkpoint, list_checkpoints
from kilnlm.runs.folder import RunFolder
from kilnlm.runtime import console
from kilnlm.runtime.errors import UserError
from kilnlm.training.optim.schedules import lr_factor
from kilnlm.training.state import State

_COOL_DOWN = 0.2  # of the steps so far
_DECAYED = 0.1
_FIXED = ("model.", "tokenizer", "optim.name", "optim.average")


def _origin(name: str) -> tuple[Checkpoint, int | None]:
    """The checkpoint; and where a finished run was named, its steps."""
    run = RunFolder(name)
    if not run.exists():
        if not (run.path / "state.json").is_file():
            raise UserError(
                f"--from names {name}, which is no run or checkpoint. For weights alone, use model.init_from."
            )
        if damage := Checkpoint(run.path).damage():
            raise UserError(f"{name} is damaged: {damage}. Use another checkpoint.")
        return Checkpoint(run.path), None
    newest = next(
        (found for found in reversed(list_checkpoints(run.checkpoints)) if not found.damage()), None
    )
    if newest is None:
        raise UserError(f"{name} has no whole checkpoint yet. Go on with: {run.resume_command()}")
    state = State.restored(newest.state())
    if state.progress < 1:
        return newest, None
    stable = Checkpoint.at(run.checkpoints, state.stable_step or state.step)
    return (newest, None) if stable.damage() or stable == newest else (stable, state.step)


def _config_of(checkpoint: Checkpoint) -> Config:
    return Config(**read_keys(checkpoint.path / "config.yaml"))


def branch_keys(config: Config) -> dict[str, Any]:
    """The origin's resolved keys, with the command's laid over them."""
    origin, finished_at = _origin(config.branch_from or "")
    given, state, old = config.given(), State.restored(origin.state()), _config_of(origin).values()
    for key, value in given.items():
        named_at_last = key == "tokenizer" and old[key] is None
        if key.startswith(_FIXED) and kind_of(key) != "free" and value != old.get(key) and not named_at_last:
            raise UserError(
                f"A branch keeps {key}, which is {old.get(key)}. For new settings, use model.init_from."
            )
    if ":" in old["model.arch"] and "model.arch" not in given and not config.model.trust_remote_code:
        raise UserError(f"{origin.path} runs the code in {old['model.arch']}. Add --model.trust_remote_code.")
    dropped = {*LENGTH_KEYS, "out", "train.time_limit", "train.stop_at_step", "model.trust_remote_code"}
    if other_data := given.get("data.train", old["data.train"]) != old["data.train"]:
        dropped |= {"data.weights", "data.layout"}
    dropped |= {key for key in old if kind_of(key) == "hardware"} - {"train.recompute"}
    if not finished_at and not any(given.get(key) for key in LENGTH_KEYS):
        old |= {"optim.schedule": "wsd", "optim.decay_fraction": 1.0, "optim.final_lr_fraction": 0.0}
    keys = overlay({key: value for key, value in old.items() if key not in dropped}, given)
    keys |= {"branch_from": str(origin.path)} | ({"tokenizer": str(origin.path)} if old["tokenizer"] else {})

    if keys.get("train.epochs") and (
        other_data or any(keys[k] != old[k] for k in ("train.batch_size", "train.seq_len"))
    ):
        raise UserError(
            "Epochs cannot span a change of data or batch. Give --train.steps, --train.tokens or --budget."
        )
    if tokens := keys.pop("train.tokens", None):
        keys["train.steps"] = state.step + math.ceil(
            (tokens - state.tokens) / keys["train.batch_size"] / keys["train.seq_len"]
        )
    elif not any(keys.get(key) for key in LENGTH_KEYS):
        keys["train.steps"] = finished_at or state.step + max(10, math.ceil(_COOL_DOWN * state.step))
    if (steps := keys.get("train.steps")) is not None and steps <= state.step:
        raise _too_short(origin.path, state)
    return keys


def _too_short(origin: Path, state: State) -> UserError:
    return UserError(
        f"{origin} has {state.step} steps and {console.count(state.tokens)} tokens behind it, and a branch's length "
        "counts those too. Give a greater one, or none to cool down now."
    )


def _progress(config: Config, state: State, sampler: Sampler, expected_steps: int) -> float:
    if config.budget:
        return state.step / (state.step + expected_steps)
    if config.train.steps:
        return state.step / config.train.steps
    return sampler.epochs_at(state.position) / (config.train.epochs or 1)


def fitted_context_warmup(config: Config, sampler: Sampler, expected_steps: int) -> float:
    """It ends at the step where the origin's would have, or else halfway through the branch."""
    origin = Checkpoint(Path(config.branch_from or ""))
    state = State.restored(origin.state())
    if (progress := _progress(config, state, sampler, expected_steps)) >= 1:
        raise _too_short(origin.path, state)
    return min((_config_of(origin).train.context_warmup or 0) * progress / state.progress, (1 + progress) / 2)


def branched(config: Config, content: dict[str, str], sampler: Sampler, expected_steps: int) -> State:
    origin = Checkpoint(Path(config.branch_from or ""))
    if damage := origin.damage(skip="optimizer"):
        raise UserError(
            f"{origin.path}, which this run starts from, is gone or damaged: {damage}. Use a new --out."
        )
    old, was = _config_of(origin), State.restored(origin.state())
    kept = ("step", "position", "updates", "tokens", "seconds", "waited", "loss_scale", "steady_steps")
    state = State(**{key: getattr(was, key) for key in kept})
    state.progress = _progress(config, state, sampler, expected_steps)

    same = config.data.train == old.data.train
    if (run := RunFolder(origin.path.parent.parent)).exists():
        theirs = run.record().content
        same = all(
            theirs.get(label) == content.get(label) for label in {*theirs, *content} if "train" in label
        )
    if not same:
        state.position = 0
    elif config.data.layout == "packed":
        state.position = state.position * (old.train.seq_len or 1) // (config.train.seq_len or 1)

    def level(of: Config, progress: float) -> float:
        """Of the decay alone: a warm-up that is still under way goes on by itself."""
        warm = of.optim.warmup_steps or (of.optim.warmup_fraction or 0) * state.step / progress
        if state.step < warm:
            return 1.0
        return lr_factor(of.optim, state.step, progress, min(1.0, progress * (state.step + 1) / state.step))

    before, now = was.lr_scale * level(old, was.progress), level(config, state.progress)
    if before < _DECAYED and was.progress > 0.5:
        console.warn(
            f"The learning rate of {origin.path} had decayed, so it jumps back up. An earlier checkpoint avoids that."
        )
    elif now > 0:
        state.lr_scale = before / now
    if config.optim.schedule == "wsd" and state.progress >= 1 - config.optim.decay_fraction:
        state.stable_step = state.step
    console.say(
        f"Branching from step {state.step} of {origin.path}, on {'the same' if same else 'other'} data."
    )
    return state
