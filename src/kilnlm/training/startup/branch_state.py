"""The state in which a branch (`train --from`) starts: its origin's, placed within the new length."""

from pathlib import Path

from kilnlm.config.resolved import ResolvedConfig, ResolvedOptim
from kilnlm.config.schema import CUSTOM, Config
from kilnlm.config.yaml_files import read_stored_config
from kilnlm.data.digest_labels import TRAIN_SOURCE_LABEL
from kilnlm.data.sampling.batch import Sampler
from kilnlm.runs.checkpoints import Checkpoint
from kilnlm.runs.folder import RunFolder
from kilnlm.runtime import console
from kilnlm.runtime.errors import UserError
from kilnlm.training.optim.schedules import lr_factor
from kilnlm.training.state import State
from kilnlm.training.training_data import TrainingData

_DECAYED_LR_FRACTION = 0.1  # going on from below this would learn too little
_LATE_IN_THE_RUN = 0.5  # before this, a low rate may still be one-cycle's rise


def stored_config(checkpoint: Checkpoint) -> ResolvedConfig:
    return ResolvedConfig.of(read_stored_config(checkpoint.path / "config.yaml"))


def branch_too_short(origin: Path, state: State) -> UserError:
    return UserError(
        f"{origin} has {state.step} steps and {console.format_count(state.tokens)} tokens behind it, and a "
        "branch's length counts those too. Give a greater one, or none to cool down now."
    )


def branch_progress(config: Config, origin: State, sampler: Sampler, expected_steps: int) -> float:
    """How much of the branch's length its origin has done already."""
    if config.train.steps:
        return origin.step / config.train.steps
    if config.train.epochs:
        return sampler.epochs_at(origin.position) / config.train.epochs
    return origin.step / (origin.step + expected_steps)  # a budget is the new command's own


def branch_state(
    origin: Checkpoint, config: ResolvedConfig, data: TrainingData, expected_steps: int
) -> State:
    if damage := origin.find_damage(skip="optimizer"):
        raise UserError(
            f"{origin.path}, which this run starts from, is gone or damaged: {damage}. Use a new --out."
        )
    old_config = stored_config(origin)
    old = State.restored(origin.state())
    state = State(
        step=old.step,
        position=old.position,
        progress=branch_progress(config, old, data.sampler, expected_steps),
        updates=old.updates,
        tokens=old.tokens,
        seconds=old.seconds,
        waited=old.waited,
        loss_scale=old.loss_scale,
        steady_steps=old.steady_steps,
    )

    has_same_data = _has_same_data(origin, old_config, config, data)
    if not has_same_data:
        state.position = 0
    elif config.data.layout == "packed":
        state.position = old.position * old_config.train.seq_len // config.train.seq_len

    if config.optim.schedule != CUSTOM:  # a user's function is followed as it is
        _continue_learning_rate(origin, old_config.optim, old, config.optim, state)
    if config.optim.schedule == "wsd" and state.progress >= 1 - config.optim.decay_fraction:
        state.stable_step = state.step
    console.say(
        f"Branching from step {state.step} of {origin.path}, on {'the same' if has_same_data else 'other'} data."
    )
    return state


def _continue_learning_rate(
    origin: Checkpoint, old_optim: ResolvedOptim, old: State, optim: ResolvedOptim, state: State
) -> None:
    old_progress = old.ended_early_at or old.progress
    if old_optim.schedule == CUSTOM:
        old_lr = old.lr_factor
    else:
        old_lr = old.lr_scale * _decay_factor(old_optim, old.step, old_progress)
    new_lr = _decay_factor(optim, state.step, state.progress)
    if old_lr < _DECAYED_LR_FRACTION and old_progress > _LATE_IN_THE_RUN:
        console.warn(
            f"The learning rate of {origin.path} had decayed, so it jumps back up. An earlier checkpoint avoids that."
        )
    elif new_lr > 0:
        state.lr_scale = old_lr / new_lr


def _has_same_data(origin: Checkpoint, old_config: Config, config: Config, data: TrainingData) -> bool:
    """By content where the origin's run is still there, and otherwise by path."""
    record = RunFolder(origin.path.parent.parent).readable_record()
    if record is None:
        return config.data.train == old_config.data.train
    theirs = record.content
    labels = [label for label in theirs.keys() | data.digests.keys() if label.startswith(TRAIN_SOURCE_LABEL)]
    return all(theirs.get(label) == data.digests.get(label) for label in labels)


def _decay_factor(optim: ResolvedOptim, step: int, progress: float) -> float:
    """The schedule without its warm-up, which counts steps and so goes on by itself."""
    if step < optim.warmup_length(step / progress):
        return 1.0
    next_progress = min(1.0, progress * (step + 1) / step)
    return lr_factor(optim, step, progress, next_progress)
