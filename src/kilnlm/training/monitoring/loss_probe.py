"""The loss on a few fixed sequences, before and after a run that starts from trained weights.

A run from scratch must beat ln(vocab_size). A fine-tune or a branch must beat the model that it started from. The
curves of a branch, or of a run without validation data, do not show that: they begin after the first steps.
"""

from collections.abc import Callable

from kilnlm.data.sampling.batch import Batch
from kilnlm.data.sampling.prefetch import micro_batches
from kilnlm.inference.evaluation import total_cross_entropy
from kilnlm.runs.folder import RunFolder
from kilnlm.training.engine import Engine
from kilnlm.training.state import State
from kilnlm.training.training_data import TrainingData

_TOKENS_PER_SOURCE = 8192  # few will do, as the same ones are scored both times


def log_probe_loss(run: RunFolder, engine: Engine, data: TrainingData, state: State) -> None:
    """On every rank, before the loop and after its last step. Each probe is an event."""
    config, world = engine.config, engine.world

    def is_due() -> bool:
        has_first_probe = bool(run.events_of("probe"))
        if state.progress >= 1:
            return has_first_probe
        return not has_first_probe and not run.metrics.last()

    if not (engine.may_be_pretrained or config.branch_from) or not world.on_rank_zero(is_due):
        return

    def loss_on(names: list[str]) -> float | None:
        batches = (
            batch.trimmed()
            for read, indices in _sequences(data, names, config.train.seq_len, config.train.batch_size)
            for _, batch in micro_batches(read, indices, world, config.train.micro_batch_size)
        )
        with engine.inference_mode():
            nats, targets = total_cross_entropy(engine.model, batches, world)
        return nats / targets if targets else None

    loss = loss_on([name for name in data.validation_sets if name not in data.forgetting_sets])
    plain_text = {name: loss_on([name]) for name in data.forgetting_sets}
    if world.is_rank_zero and loss is not None:
        run.log_event("probe", state.step, loss=loss, **({"plain_text": plain_text} if plain_text else {}))


def _sequences(
    data: TrainingData, names: list[str], seq_len: int, batch_size: int
) -> list[tuple[Callable[[range], Batch], range]]:
    """From all over each validation set. Where there is none, from the first training batch."""
    count = max(1, _TOKENS_PER_SOURCE // seq_len)
    if not data.validation_sets:
        return [(data.sampler.batch, range(min(count, batch_size)))]
    return [
        (one.batch, range(0, len(one), max(1, len(one) // count))[:count])
        for one in map(data.validation_sets.__getitem__, names)
    ]
