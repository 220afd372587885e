"""What a finished run leaves: `model/` and `results.json`."""

import gc

from torch import nn

from kilnlm.config.keys import nest
from kilnlm.config.schema import Config
from kilnlm.exporters.run_model import export_run_model, exported_step
from kilnlm.models.build import stored_tensors
from kilnlm.runs.checkpoints import Checkpoint
from kilnlm.runs.folder import RunFolder
from kilnlm.runs.saved_model import SavedModel, copy_tensors
from kilnlm.runtime import console
from kilnlm.runtime.errors import KilnError
from kilnlm.runtime.files import ForeignFile, write_json
from kilnlm.training.state import State

RESULTS_VERSION = 1
_WORTH_COLLECTING_PARAMETERS = 10**7


def finish(run: RunFolder, state: State) -> str:
    """From the run's files alone, so that the other ranks need not wait. Returns a summary for the user."""
    if not state.updates:
        raise KilnError(f"Every step was skipped, so nothing was learnt. {run.events.path} says why.")
    config = run.config()
    parameters = run.record().parameters
    checkpoint = _checkpoint_to_export(run, config, state)
    if exported_step(run) != checkpoint.step:
        if parameters > _WORTH_COLLECTING_PARAMETERS:
            gc.collect()  # frees the trained model, as the export loads it again to check it
        export_run_model(run, checkpoint)

    rows = list(run.metrics)
    metrics = rows[-1] if rows else {}
    results = {
        "format_version": RESULTS_VERSION,
        "parameters": parameters,
        "steps": state.step,
        "tokens": state.tokens,
        "final_loss": metrics.get("loss"),
        "metrics": metrics,
        "model_step": checkpoint.step,
        "samples": [sample for sample in run.samples if sample.get("step") == state.step],
        "config": nest(config.values()),
    }
    try:
        write_json(run.results, results)
    except ForeignFile as error:
        console.warn(str(error))

    skipped = f", {state.step - state.updates} of them skipped" if state.step > state.updates else ""
    epochs = f"{metrics['epochs']:.3g} epochs, " if isinstance(metrics.get("epochs"), int | float) else ""
    whose = " Those figures include its origin's." if config.branch_from else ""
    summary = (
        f"Trained for {state.step} steps{skipped}: {console.format_count(state.tokens)} tokens, "
        f"{epochs}in {console.format_duration(state.seconds)}.{whose} "
        f"The model of step {checkpoint.step} is in {run.model}, and the report in {run.report}."
    )
    losses = {row["step"]: row.get("val_loss") for row in rows}
    if losses.get(0) and losses.get(checkpoint.step):
        summary += f" Its validation loss went from {losses[0]:.4f} to {losses[checkpoint.step]:.4f}."
    if checkpoint.step != state.step:
        summary += (
            f" That step had the lowest validation loss, {state.best_loss:.4f}; "
            f"the last one is in {Checkpoint.at(run.checkpoints, state.step).path}."
        )
    return summary


def give_weights_to(model: object, run: RunFolder) -> None:
    """An instance was trained as a copy. Its owner expects it to have learnt, as in a loop of their own."""
    if isinstance(model, nn.Module):
        copy_tensors(SavedModel(run.model).weights, stored_tensors(model), run.model)


def _checkpoint_to_export(run: RunFolder, config: Config, state: State) -> Checkpoint:
    if config.checkpoint.export == "best" and state.best_step:
        best = Checkpoint.at(run.checkpoints, state.best_step)
        damage = best.find_damage(skip="optimizer")
        if not damage:
            return best
        console.warn(f"The best checkpoint, {best.path}, cannot be used ({damage}), so the last one is.")
    last = Checkpoint.at(run.checkpoints, state.step)
    if not last.path.exists():  # the saver drops a checkpoint that is not finite
        raise KilnError(
            "The last weights are not finite, so there is no model. Train with a lower --optim.lr."
        )
    return last
