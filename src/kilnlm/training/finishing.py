"""What a finished run leaves: `model/` and `results.json`."""

import gc

from kilnlm.config.keys import nest
from kilnlm.config.schema import Config
from kilnlm.exporters.huggingface import export_hf
from kilnlm.runs.checkpoints import Checkpoint
from kilnlm.runs.folder import RunFolder
from kilnlm.runs.saved_model import SavedModel
from kilnlm.runtime import console
from kilnlm.runtime.errors import KilnError
from kilnlm.runtime.files import write_json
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
    exports = run.events_of("export")
    is_exported = run.model.exists() and exports and exports[-1]["step"] == checkpoint.step
    if not is_exported:
        if parameters > _WORTH_COLLECTING_PARAMETERS:
            gc.collect()  # frees the trained model, as the export loads it again to check it
        export_hf(SavedModel(checkpoint.path, trusted=True), run.model)
        run.log_event("export", checkpoint.step)

    metrics = run.metrics.last()
    results = {
        "format_version": RESULTS_VERSION,
        "parameters": parameters,
        "steps": state.step,
        "tokens": state.tokens,
        "final_loss": metrics.get("loss"),
        "metrics": metrics,
        "model_step": checkpoint.step,
        "samples": [sample for sample in run.samples if sample["step"] == state.step],
        "config": nest(config.values()),
    }
    write_json(run.path / "results.json", results)

    skipped = f", {state.step - state.updates} of them skipped" if state.step > state.updates else ""
    return (
        f"Trained for {state.step} steps{skipped}: {console.format_count(state.tokens)} tokens, "
        f"{metrics.get('epochs', 0):.3g} epochs, in {console.format_duration(state.seconds)}. "
        f"The model of step {checkpoint.step} is in {run.model}, and the report in {run.report}."
    )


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
