"""Where a run goes on from. A rollback is an entry in `events.jsonl` followed by an ordinary resume."""

from functools import partial

from kilnlm.config.schema import Config
from kilnlm.data.sampling.batch import Sampler
from kilnlm.runs.checkpoints import Checkpoint, list_checkpoints
from kilnlm.runs.folder import RunFolder
from kilnlm.runs.logs import Row
from kilnlm.runtime import console
from kilnlm.runtime.distributed import World
from kilnlm.runtime.errors import KilnError
from kilnlm.runtime.files import remove_folder
from kilnlm.tokenizers import Tokenizer
from kilnlm.training.guard import Watch
from kilnlm.training.state import State

_SAME_TROUBLE_STEPS = 100
_ROWS_RECORDED = 256


class RolledBack(Exception):
    """The rollback is on record; training must be set up again from the run's folder."""


def recorded(run: RunFolder, event: str) -> list[Row]:
    return [row for row in run.events if row.get("event") == event]


def newest_good(run: RunFolder, world: World) -> tuple[Checkpoint | None, State]:
    """The checkpoint to go on from, with the logs cut back to it. The ranks share the checking."""
    found, rollbacks = world.on_rank_zero(
        lambda: (list_checkpoints(run.checkpoints), recorded(run, "rollback"))
    )
    for checkpoint in reversed(found):
        if damage := next(
            filter(None, world.all_gather(checkpoint.damage(slice(world.rank, None, world.size)))), None
        ):
            world.on_rank_zero(partial(checkpoint.set_aside, damage))
            world.on_rank_zero(partial(run.note, "damaged_checkpoint", checkpoint.step, damage=damage))
            continue
        state = State.restored(world.on_rank_zero(checkpoint.state))
        if all(rollback["to_step"] >= state.step for rollback in rollbacks[state.rollbacks :]):
            world.on_rank_zero(partial(_cut_logs, run, state.step))
            return checkpoint, state
        world.on_rank_zero(partial(remove_folder, checkpoint.path))
    world.on_rank_zero(partial(_cut_logs, run, 0))
    return None, State()


def _cut_logs(run: RunFolder, step: int) -> None:
    run.metrics.keep(lambda row: row.get("step", 0) <= step)
    if run.samples.path.exists():
        run.samples.keep(lambda row: row.get("step", 0) <= step)
    # Skips after `step` will happen again, unless a rollback has passed over their batches.
    passed = max((rollback["to_position"] for rollback in recorded(run, "rollback")), default=0)
    run.events.keep(
        lambda row: (
            row.get("event") not in ("skip", "replan")
            or row["step"] <= step
            or row.get("position", passed) < passed
        )
    )


def honour_rollbacks(state: State, rollbacks: list[Row]) -> None:
    """Before each step: pass over the batches that a rollback to this step has ruled out."""
    for index in range(state.rollbacks, len(rollbacks)):
        if rollbacks[index]["to_step"] == state.step:
            state.position, state.rollbacks = rollbacks[index]["to_position"], index + 1


def record_rollback(
    run: RunFolder, config: Config, state: State, trouble: str, sampler: Sampler, tokenizer: Tokenizer | None
) -> None:
    """On rank 0. Each further try at the same trouble goes one checkpoint further back."""
    watch = Watch(**state.guard)
    tries = sum(state.step <= earlier["step"] + _SAME_TROUBLE_STEPS for earlier in recorded(run, "rollback"))
    if tries >= config.guard.rollbacks:
        run.note("gave_up", state.step, reason=trouble)
        raise KilnError(
            f"At step {state.step} {trouble}, and {tries} rollbacks did not help. Most often the learning rate is "
            f"too high: train into a new --out with --optim.lr {(config.optim.lr or 0) / 3:.2g} or a longer warm-up. "
            f"Otherwise look at the batches in {run.events.path}. The checkpoints are whole."
        )
    before = [
        found.step for found in list_checkpoints(run.checkpoints) if found.step <= state.step - watch.streak
    ]
    to_step = before[max(0, len(before) - 1 - tries)] if before else 0
    # The last healthy batch comes first, as its update may have been the cause.
    rows = range(min(watch.good_position, watch.streak_position), state.position)[:_ROWS_RECORDED]
    batch = sampler.batch(rows)
    ids = [row[:length].tolist() for row, length in zip(batch.inputs, batch.lengths, strict=True)]
    texts = [tokenizer.decode(row, special=True) if tokenizer else " ".join(map(str, row)) for row in ids]
    run.note(
        "rollback",
        state.step,
        reason=trouble,
        to_step=to_step,
        to_position=state.position,
        first_row=rows.start,
        texts=texts,
    )
    console.warn(
        f"At step {state.step} {trouble}. Rolling back to step {to_step} and passing over the batches since."
    )
