"""Where a run goes on from. A rollback is an entry in `events.jsonl`, followed by an ordinary resume.

Going back to a checkpoint and skipping the batches since is how PaLM got past its loss spikes (arXiv 2204.02311).
"""

from functools import partial

from kilnlm.config.resolved import ResolvedConfig
from kilnlm.config.schema import CUSTOM
from kilnlm.runs.checkpoints import Checkpoint, list_checkpoints
from kilnlm.runs.folder import RunFolder
from kilnlm.runs.logs import Row
from kilnlm.runtime import console
from kilnlm.runtime.distributed import World
from kilnlm.runtime.errors import KilnError
from kilnlm.runtime.files import remove_folder
from kilnlm.training.monitoring.loss_spikes import LossHistory
from kilnlm.training.state import State
from kilnlm.training.training_data import TrainingData

_SAME_DIVERGENCE_STEPS = 100
_MAX_RECORDED_SEQUENCES = 256


class RolledBack(Exception):
    """The rollback is on record; training must be set up again from the run's folder."""


def restore_latest(run: RunFolder, world: World) -> tuple[Checkpoint | None, State]:
    """The newest checkpoint that is intact and not rolled back, with the logs cut back to it."""
    checkpoints = world.on_rank_zero(partial(list_checkpoints, run.checkpoints))
    rollbacks = world.on_rank_zero(partial(run.events_of, "rollback"))
    for checkpoint in reversed(checkpoints):
        if damage := _find_damage(checkpoint, world):
            world.on_rank_zero(partial(checkpoint.set_aside, damage))
            world.on_rank_zero(partial(run.log_event, "damaged_checkpoint", checkpoint.step, damage=damage))
            continue
        state = State.restored(world.on_rank_zero(checkpoint.state))
        later_rollbacks = rollbacks[state.rollbacks :]
        if any(rollback["to_step"] < state.step for rollback in later_rollbacks):
            world.on_rank_zero(partial(remove_folder, checkpoint.path))
            continue
        world.on_rank_zero(partial(_truncate_logs, run, state.step))
        return checkpoint, state
    stops = world.on_rank_zero(partial(run.events_of, "stop"))
    if stops and not checkpoints and not rollbacks:
        console.warn(
            f"Step {stops[-1]['step']} was saved, but {run.checkpoints} is empty, so the run starts again."
        )
    world.on_rank_zero(partial(_truncate_logs, run, -1))
    return None, State()


def _find_damage(checkpoint: Checkpoint, world: World) -> str | None:
    """Each rank checks its share of the files."""
    skip = "optimizer" if world.on_rank_zero(checkpoint.is_final) else ()
    findings = world.all_gather(checkpoint.find_damage(slice(world.rank, None, world.size), skip=skip))
    return next((damage for damage in findings if damage), None)


def _truncate_logs(run: RunFolder, step: int) -> None:
    """Drop what the run is about to log again, so that each step appears once."""
    run.metrics.keep(lambda row: row.get("step", 0) <= step)
    if run.samples.path.exists():
        run.samples.keep(lambda row: row.get("step", 0) <= step)

    skipped_to = max((rollback["to_position"] for rollback in run.events_of("rollback")), default=0)

    def will_not_recur(event: Row) -> bool:
        if event.get("event") not in ("skip", "replan", "early_stop") or event["step"] <= step:
            return True
        return "position" in event and event["position"] < skipped_to

    run.events.keep(will_not_recur)


def skip_rolled_back_data(state: State, rollbacks: list[Row]) -> None:
    """Before each step: skip the batches that a rollback to this step has ruled out."""
    for index in range(state.rollbacks, len(rollbacks)):
        if rollbacks[index]["to_step"] == state.step:
            state.position = rollbacks[index]["to_position"]
            state.rollbacks = index + 1


def record_rollback(
    run: RunFolder, config: ResolvedConfig, state: State, reason: str, data: TrainingData
) -> None:
    """On rank 0. Each further attempt at the same divergence goes back one more checkpoint."""
    attempts = sum(
        state.step <= earlier["step"] + _SAME_DIVERGENCE_STEPS for earlier in run.events_of("rollback")
    )
    if attempts >= config.guard.rollbacks:
        run.log_event("gave_up", state.step, reason=reason)
        lr = None if config.optim.name == CUSTOM else config.optim.lr
        lower_lr = f"--optim.lr {lr / 3:.2g}" if lr else "a lower one"
        raise KilnError(
            f"At step {state.step} {reason}, and {attempts} rollbacks did not help. Most often the learning rate is "
            f"too high: train into a new --out with {lower_lr} or a longer warm-up. "
            f"Otherwise look at the batches in {run.events.path}. The checkpoints are whole."
        )
    history = LossHistory.of(state)
    last_healthy_step = state.step - history.streak
    healthy = [saved.step for saved in list_checkpoints(run.checkpoints) if saved.step <= last_healthy_step]
    to_step = healthy[max(0, len(healthy) - 1 - attempts)] if healthy else 0

    # The last healthy batch comes first, as its update may have been the cause.
    suspects = range(min(history.good_position, history.streak_position), state.position)
    run.log_event(
        "rollback",
        state.step,
        reason=reason,
        to_step=to_step,
        to_position=state.position,
        first_row=suspects.start,
        texts=_decode(data, suspects[:_MAX_RECORDED_SEQUENCES]),
    )
    console.warn(
        f"At step {state.step} {reason}. Rolling back to step {to_step} and skipping the batches since."
    )


def _decode(data: TrainingData, positions: range) -> list[str]:
    batch = data.sampler.batch(positions)
    texts = []
    for inputs, length in zip(batch.inputs, batch.lengths, strict=True):
        ids = inputs[:length].tolist()
        texts.append(data.tokenizer.decode(ids, special=True) if data.tokenizer else " ".join(map(str, ids)))
    return texts
