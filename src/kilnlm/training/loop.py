"""The training loop, for every architecture and any number of ranks."""

from kilnlm.runtime.errors import Stopped
from kilnlm.training.guard import troubled
from kilnlm.training.timing import Every
from kilnlm.training.trainer import Trainer


def train_to_the_end(trainer: Trainer) -> None:
    config, state = trainer.config, trainer.state
    logs, evaluations, saves = (
        Every(section.every) for section in (config.log, config.eval, config.checkpoint)
    )
    while state.progress < 1:
        rows, outcome = trainer.step()
        trainer.roll_back_if_needed(rows, outcome)
        last = state.progress >= 1

        scores = trainer.evaluate() if evaluations.due(state.step, outcome.clock) or last else {}
        if logs.due(state.step, outcome.clock) or scores or last:
            trainer.monitor.log(state, outcome, scores)

        stop = (outcome.stop or state.step == config.train.stop_at_step) and not last
        regular = last or stop or (not troubled(state) and saves.due(state.step, outcome.clock))
        if any([trainer.is_best(scores), trainer.starts_decay(), regular]):
            trainer.save(regular)
        if stop:
            trainer.saver.wait()
            raise Stopped(
                f"Stopped after step {state.step}, which is saved. To go on: {trainer.run.resume_command()}"
            )
    trainer.saver.wait()
