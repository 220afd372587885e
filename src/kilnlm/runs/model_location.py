"""From the MODEL of a command (a run, a checkpoint, a model folder or a Hub name) to the folder with its files."""

from contextlib import suppress
from pathlib import Path

from kilnlm.runs.checkpoints import STATE, Checkpoint, list_checkpoints
from kilnlm.runs.folder import RunFolder
from kilnlm.runs.saved_config import CONFIG_FILE
from kilnlm.runs.saved_weights import (
    ADAPTER_CONFIG_FILE,
    WEIGHTS_FILE,
    WEIGHTS_INDEX_FILE,
    open_weights,
    refuse_adapter,
)
from kilnlm.runtime import console, notices
from kilnlm.runtime.errors import UserError, first_line
from kilnlm.tokenizers.loading import TOKENIZER_FILES, is_hub_name

_SMALL_FILES = ["*.json", "*.py", "README.md", *TOKENIZER_FILES]  # with remote code and the model card
_WEIGHT_FILES = ["model*.safetensors"]
# A `*` matches a slash too. Of the sub-folders, only `additional_chat_templates` is wanted.
_IN_SUB_FOLDERS = ["*/*.json", "*/*.py", "*/*.model", "*/*.tiktoken", "*/*.safetensors"]


def locate_model(name: str | Path, *, weights: bool) -> Path:
    """Without `weights`, only the small files of a Hub model are downloaded."""
    path = Path(name).expanduser()
    run = RunFolder(path)
    # Its weights serve without its run.json and its config.yaml.
    has_weights = (run.model / CONFIG_FILE).is_file() or list_checkpoints(run.checkpoints)
    if run.exists() or (has_weights and not (path / CONFIG_FILE).is_file()):
        return _locate_in_run(run)
    if (path / STATE).exists():
        damage = Checkpoint(path).find_damage(skip="optimizer")
        if damage:
            raise UserError(f"{path} is damaged: {damage}. Use another checkpoint.")
    # `runs/typo` has the form of a Hub name, but where `runs` exists it is meant as a path.
    is_local = path.exists() or (len(path.parts) > 1 and Path(path.parts[0]).exists())
    if not is_local and is_hub_name(str(name)):
        path = _download(str(name), weights=weights)
    if (path / ADAPTER_CONFIG_FILE).is_file() and _holds_adapter(path, None if is_local else str(name)):
        refuse_adapter(str(path if is_local else name), path)
    if not (path / CONFIG_FILE).is_file():
        problem = f"holds no {CONFIG_FILE}" if path.exists() else "does not exist"
        raise UserError(f"{name} {problem}. Name a run, a checkpoint, a model folder or a Hub model.")
    return path


def _holds_adapter(folder: Path, hub_name: str | None) -> bool:
    """A merged model may have its adapter's config left beside it."""
    files = (hub_name and _list_hub_files(hub_name)) or [path.name for path in folder.iterdir()]
    is_whole = CONFIG_FILE in files and (WEIGHTS_FILE in files or WEIGHTS_INDEX_FILE in files)
    return not is_whole or any(file.startswith("adapter_model.") for file in files)


def _locate_in_run(run: RunFolder) -> Path:
    if (run.model / CONFIG_FILE).is_file() or (run.model / WEIGHTS_FILE).is_file():
        return run.model
    checkpoint = find_newest_intact_checkpoint(run)
    if checkpoint is None:
        raise UserError(f"{run.path} has no complete checkpoint yet. Resume it with: {run.resume_command()}")
    console.say(f"{run.path} has no finished model yet, so {checkpoint.name} is used.")
    return checkpoint


def find_newest_intact_checkpoint(run: RunFolder) -> Path | None:
    for checkpoint in reversed(list_checkpoints(run.checkpoints)):
        damage = checkpoint.find_damage(skip="optimizer")
        if damage is None:
            return checkpoint.path
        console.warn(f"{checkpoint.path} is damaged ({damage}), so it is skipped.")
    return None


def lacks_safetensors(hub_name: str) -> bool:
    """Asks the Hub, and downloads nothing. False where it gives no answer."""
    files = _list_hub_files(hub_name)
    return files is not None and {WEIGHTS_FILE, WEIGHTS_INDEX_FILE}.isdisjoint(files)


def _list_hub_files(hub_name: str) -> list[str] | None:
    from huggingface_hub import list_repo_files

    try:
        return list_repo_files(hub_name)
    except Exception:  # the client raises its HTTP library's errors as well as its own
        return None


def _find_in_hub_cache(name: str, *, weights: bool) -> Path | None:
    """The client refuses a snapshot that lacks any file that is asked for, even the model card."""
    from huggingface_hub import try_to_load_from_cache

    config = try_to_load_from_cache(name, CONFIG_FILE)
    with suppress(UserError):  # a shard is missing
        if isinstance(config, str) and (not weights or open_weights(Path(config).parent)):
            return Path(config).parent
    return None


def _download(name: str, *, weights: bool) -> Path:
    from huggingface_hub import snapshot_download

    patterns = _SMALL_FILES + _WEIGHT_FILES if weights else _SMALL_FILES
    try:
        return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns=_IN_SUB_FOLDERS))
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        if cached := _find_in_hub_cache(name, weights=weights):
            notices.note(
                f"{name} is read from the files in the Hub's cache. The Hub said: {first_line(error)}"
            )
            return cached
        raise UserError(
            f"{name} is not a local folder, and could not be fetched from the Hugging Face Hub: "
            f"{first_line(error)}. Check the name, set HF_TOKEN for a gated model, or give a folder."
        ) from None
