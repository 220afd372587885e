"""What a finished run leaves: the model, `results.json` and the report."""

from kilnlm.config.keys import nest
from kilnlm.exporters.huggingface import export_hf
from kilnlm.reporting.page import leave_report
from kilnlm.runs.checkpoints import Checkpoint
from kilnlm.runs.folder import RunFolder
from kilnlm.runs.loading import SavedModel
from kilnlm.runtime import console
from kilnlm.runtime.errors import KilnError
from kilnlm.runtime.files import write_json
from kilnlm.training.recovery import recorded
from kilnlm.training.state import State

RESULTS_VERSION = 1


def _chosen_checkpoint(run: RunFolder, state: State) -> Checkpoint:
    last = Checkpoint.at(run.checkpoints, state.step)
    if run.config().checkpoint.export == "best" and state.best_step:
        best = Checkpoint.at(run.checkpoints, state.best_step)
        if not (damage := best.damage(skip="optimizer")):
            return best
        console.warn(f"The best checkpoint, {best.path}, cannot be used ({damage}), so the last one is.")
    if not last.path.exists():
        raise KilnError(
            "The last weights are not finite, so there is no model. Train with a lower --optim.lr."
        )
    return last


def finish(run: RunFolder, state: State) -> None:
    """From the run's files alone, so that the other ranks need not wait."""
    if not state.updates:
        raise KilnError(f"Every step was skipped, so nothing was learnt. {run.events.path} says why.")
    source, exported, last = _chosen_checkpoint(run, state), recorded(run, "export"), run.metrics.last()
    if not run.model.exists() or not exported or exported[-1]["step"] != source.step:
        export_hf(SavedModel(source.path, trusted=True), run.model)
        run.note("export", source.step)
    results = {
        "format_version": RESULTS_VERSION,
        "parameters": run.record().parameters,
        "steps": state.step,
        "tokens": state.tokens,
        "final_loss": last.get("loss"),
        "metrics": last,
        "model_step": source.step,
        "samples": [row for row in run.samples if row["step"] == state.step],
        "config": nest(run.config().values()),
    }
    write_json(run.path / "results.json", results)
    leave_report(run)
    skipped = f", {state.step - state.updates} of them skipped" if state.step > state.updates else ""
    console.say(
        f"Trained for {state.step} steps{skipped}: {console.count(state.tokens)} tokens, "
        f"{last.get('epochs', 0):.3g} epochs, in {console.duration(state.seconds)}. "
        f"The model of step {source.step} is in {run.model}, and the report in {run.report}."
    )
