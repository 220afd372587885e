"""A run's `model/`: whether it is there and whole, and exporting it without losing what the user put in it."""

from kilnlm.exporters.huggingface import export_hf
from kilnlm.runs.checkpoints import Checkpoint, list_checkpoints
from kilnlm.runs.folder import RunFolder
from kilnlm.runs.logs import Row
from kilnlm.runs.saved_model import SavedModel
from kilnlm.runtime import console
from kilnlm.runtime.errors import UserError
from kilnlm.runtime.files import atomic_folder, checksum
from kilnlm.runtime.ownership import is_own_file


def exported_step(run: RunFolder) -> int | None:
    """The step whose weights are in `model/`. None where there is no model, or a damaged one."""
    export = _last_export(run)
    if not export or _find_damage(run, export):
        return None
    return export["step"]


def has_outlived_its_checkpoints(run: RunFolder) -> bool:
    """Whether the run has finished and has a model that loads, though its last checkpoint is deleted or damaged.

    With neither that model nor any checkpoint, it is refused: nobody expects a finished run to train again.
    """
    export = _last_export(run)
    has_finished = bool(export) or (run.results.exists() and is_own_file(run.results))
    if not has_finished:
        return False
    newest = run.newest_checkpoint(skip="optimizer")
    if newest and newest.is_final():
        return False
    if problem := _find_load_error(run):
        if list_checkpoints(run.checkpoints):
            return False
        raise UserError(
            f"{run.path} has finished, but its checkpoints are gone and its model does not load: {problem} "
            f"Put {run.model} back, or train again into another --out."
        )
    if damage := _find_damage(run, export):
        console.warn(
            f"{run.model} is not as it was exported, and no checkpoint is left to restore it: {damage}"
        )
    return True


def export_run_model(run: RunFolder, checkpoint: Checkpoint) -> None:
    """The event lists the checksum of each file, by which a later export knows what it may replace."""
    earlier = _last_export(run)
    if earlier and run.model.exists() and (damage := _find_damage(run, earlier)):
        console.warn(f"{run.model} is exported again, as it is damaged: {damage}")
    unchanged = [
        name
        for name, written in _files_of(earlier).items()
        if (run.model / name).is_file() and checksum(run.model / name) == written
    ]
    with atomic_folder(run.model, replaces=unchanged) as draft:
        export_hf(SavedModel(checkpoint.path, trusted=True), draft)
        files = {file.name: checksum(file) for file in sorted(draft.iterdir()) if file.is_file()}
    run.log_event("export", checkpoint.step, files=files)


def _last_export(run: RunFolder) -> Row:
    exports = run.events_of("export")
    return exports[-1] if exports else {}


def _files_of(export: Row) -> dict[str, str]:
    """Release 0.1.0 did not list them."""
    files = export.get("files")
    return (
        {name: written for name, written in files.items() if "/" not in name}
        if isinstance(files, dict)
        else {}
    )


def _find_damage(run: RunFolder, export: Row) -> str | None:
    """A small file that was edited and still loads is no damage, and neither is a missing model card."""
    for name, written in _files_of(export).items():
        path = run.model / name
        if path.suffix != ".md" and not (path.is_file() and path.stat().st_size):
            return f"{name} is missing or empty."
        if path.suffix == ".safetensors" and checksum(path) != written:
            return f"{name} does not match its checksum."
    return _find_load_error(run)


def _find_load_error(run: RunFolder) -> str | None:
    saved = SavedModel(run.model, trusted=True)
    try:
        saved.model_config()
        if not saved.weights.specs:
            return "it holds no weights."
        if saved.tokenizer is None and run.tokenizer.is_dir():
            return "its tokenizer is missing."
    except UserError as error:
        return str(error)
    return None
