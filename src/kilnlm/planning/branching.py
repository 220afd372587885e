"""What `train --from` inherits: the origin's config, under a new length or on other data."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kilnlm.config.resolved import Resolution
from kilnlm.config.schema import FORMAT_VERSION, LENGTH_KEYS, Config, kind_of, overlay
from kilnlm.planning.stored_run import ONE_COMMAND_KEYS
from kilnlm.runs.checkpoints import STATE, Checkpoint, list_checkpoints
from kilnlm.runs.folder import RunFolder
from kilnlm.runtime import notices
from kilnlm.runtime.arithmetic import ceil_div
from kilnlm.runtime.errors import UserError
from kilnlm.training.startup.branch_state import branch_too_short, stored_config
from kilnlm.training.state import State

# A cooldown over a fifth of the steps matches a full cosine schedule (Hägele et al., 2024, arXiv 2405.18392).
_COOLDOWN_FRACTION = 0.2
_MIN_COOLDOWN_STEPS = 10
_COOLDOWN_SCHEDULE = {"optim.schedule": "wsd", "optim.decay_fraction": 1.0, "optim.final_lr_fraction": 0.0}
_FIXED_BY_THE_CHECKPOINT = ("model.", "tokenizer", "optim.name", "optim.average")


@dataclass(frozen=True)
class _Origin:
    checkpoint: Checkpoint
    finished_steps: int | None = None
    """The length of a finished run, when `checkpoint` is the one from before its decay."""


def branch_config(given: Config, branch_from: str) -> Config:
    """The origin's resolved config, with the command's keys laid over it."""
    origin = _find_origin(branch_from)
    path = origin.checkpoint.path
    state = State.restored(origin.checkpoint.state())
    old, new = stored_config(origin.checkpoint).values(), given.given()
    _refuse_fixed_keys(old, new)
    if ":" in old["model.arch"] and "model.arch" not in new and not given.model.trust_remote_code:
        raise UserError(f"{path} runs the code in {old['model.arch']}. Add --model.trust_remote_code.")

    has_other_data = new.get("data.train", old["data.train"]) != old["data.train"]
    inherited = _inherited_keys(old, has_other_data)
    if new.get("budget") or old["budget"]:  # a budget has a rule of its own for the export
        del inherited["checkpoint.export"]
    if not origin.finished_steps and not any(new.get(key) for key in LENGTH_KEYS):
        inherited |= _COOLDOWN_SCHEDULE
    keys = overlay(inherited, new)
    keys.update(branch_from=str(path), format_version=FORMAT_VERSION)
    if old["tokenizer"]:
        keys["tokenizer"] = str(path)

    has_other_batch = any(keys[key] != old[key] for key in ("train.batch_size", "train.seq_len"))
    if keys.get("train.epochs") and (has_other_data or has_other_batch):
        raise UserError(
            "Epochs cannot span a change of data or batch. Give --train.steps, --train.tokens or --budget."
        )
    # A branch's length counts from its origin's start, where the batch may have been another.
    if tokens := keys.pop("train.tokens", None):
        batch_tokens = keys["train.batch_size"] * keys["train.seq_len"]
        keys["train.steps"] = state.step + ceil_div(tokens - state.tokens, batch_tokens)
    elif not any(keys.get(key) for key in LENGTH_KEYS):
        cooldown = max(_MIN_COOLDOWN_STEPS, math.ceil(_COOLDOWN_FRACTION * state.step))
        keys["train.steps"] = origin.finished_steps or state.step + cooldown
    if keys.get("train.steps") is not None and keys["train.steps"] <= state.step:
        raise branch_too_short(path, state)
    return Config(**keys)


def warn_of_short_extension(given: Config, resolution: Resolution) -> None:
    """A budget does not show that a branch first repeats its origin's decay, which is most of that run."""
    exports = RunFolder(given.branch_from).events_of("export") if given.branch_from and given.budget else []
    if not exports or given.data.train or given.train.batch_size:
        return
    start = Checkpoint(Path(resolution.config.branch_from or "")).step
    steps, origin_steps = start + resolution.expected_steps, exports[-1]["step"]
    if steps < origin_steps:
        notices.warn(
            f"The branch starts at step {start:,}, before its origin's decay, and will end near step {steps:,}. The "
            f"origin's model has {origin_steps:,} steps, and is likely to stay the better one. Give a longer --budget."
        )


def origin_run(branch_from: str | None) -> RunFolder | None:
    """The run that `--from` names, or that holds the checkpoint which it names."""
    if branch_from is None:
        return None
    runs = (RunFolder(branch_from), RunFolder(Path(branch_from).parent.parent))
    return next((run for run in runs if run.readable_record()), None)


def _find_origin(name: str) -> _Origin:
    run = RunFolder(name)
    if not list_checkpoints(run.checkpoints) and not run.exists():
        checkpoint = Checkpoint(run.path)
        if not (run.path / STATE).is_file():
            raise UserError(
                f"--from names {name}, which is no run or checkpoint. For weights alone, use model.init_from."
            )
        if damage := checkpoint.find_damage():
            raise UserError(f"{name} is damaged: {damage}. Use another checkpoint.")
        return _Origin(checkpoint)

    newest = run.newest_checkpoint()
    if newest is None:
        raise UserError(f"{name} has no complete checkpoint yet. Resume it with: {run.resume_command()}")
    state = State.restored(newest.state())
    if state.progress >= 1 and state.stable_step and state.stable_step != state.step:
        before_decay = Checkpoint.at(run.checkpoints, state.stable_step)
        if not before_decay.find_damage():
            return _Origin(before_decay, finished_steps=state.step)
    return _Origin(newest)


def _refuse_fixed_keys(old: dict[str, Any], new: dict[str, Any]) -> None:
    for key, value in new.items():
        if key == "tokenizer" and old[key] is None:  # a run on token ids may be given its tokenizer now
            continue
        if key.startswith(_FIXED_BY_THE_CHECKPOINT) and kind_of(key) != "free" and value != old.get(key):
            raise UserError(
                f"A branch keeps {key}, which is {old.get(key)}. For new settings, use model.init_from."
            )


def _inherited_keys(old: dict[str, Any], has_other_data: bool) -> dict[str, Any]:
    dropped = {*LENGTH_KEYS, *ONE_COMMAND_KEYS, "out", "model.trust_remote_code"}
    dropped |= {key for key in old if kind_of(key) == "hardware" and key != "train.recompute"}
    if has_other_data:
        dropped |= {"data.weights", "data.layout"}
        if not old["data.mask_documents"]:
            dropped.add("data.mask_documents")  # conversations turn it on
    return {key: value for key, value in old.items() if key not in dropped}
