"""From the MODEL of a command (a run, a checkpoint, a model folder or a Hub name) to the folder with its files."""

import re
from pathlib import Path

from kilnlm.runs.checkpoints import STATE, Checkpoint, list_checkpoints
from kilnlm.runs.folder import RunFolder
from kilnlm.runtime import console
from kilnlm.runtime.errors import UserError, first_line

_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_SMALL_FILES = ["*.json", "*.py", "*.txt", "*.model"]  # configs, remote code and tokenizers
_WEIGHT_FILES = ["model*.safetensors"]


def locate_model(name: str | Path, *, weights: bool) -> Path:
    """Without `weights`, only the small files of a Hub model are downloaded."""
    path = Path(name).expanduser()
    run = RunFolder(path)
    if run.exists():
        return run.model if run.model.is_dir() else _find_newest_intact_checkpoint(run)
    if (path / STATE).exists():
        damage = Checkpoint(path).find_damage(skip="optimizer")
        if damage:
            raise UserError(f"{path} is damaged: {damage}. Use another checkpoint.")
    if (path / "config.json").is_file():
        return path
    # `runs/typo` has the form of a Hub name, but where `runs` exists it is meant as a path.
    is_local = path.exists() or (len(path.parts) > 1 and Path(path.parts[0]).exists())
    if is_local or not _HUB_NAME.fullmatch(str(name)):
        problem = "holds no config.json" if path.exists() else "does not exist"
        raise UserError(f"{name} {problem}. Name a run, a checkpoint, a model folder or a Hub model.")
    return _download(str(name), _SMALL_FILES + _WEIGHT_FILES if weights else _SMALL_FILES)


def _find_newest_intact_checkpoint(run: RunFolder) -> Path:
    for checkpoint in reversed(list_checkpoints(run.checkpoints)):
        damage = checkpoint.find_damage(skip="optimizer")
        if damage is None:
            console.say(f"{run.path} has no finished model yet, so {checkpoint.path.name} is used.")
            return checkpoint.path
        console.warn(f"{checkpoint.path} is damaged ({damage}), so it is skipped.")
    raise UserError(f"{run.path} has no complete checkpoint yet. Resume it with: {run.resume_command()}")


def _download(name: str, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=["*/*"]))
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        raise UserError(
            f"{name} is not a local folder, and could not be fetched from the Hugging Face Hub: "
            f"{first_line(error)}. Check the name, set HF_TOKEN for a gated model, or give a folder."
        ) from None
