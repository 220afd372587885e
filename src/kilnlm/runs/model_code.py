"""The Python file of a user's own model, as it was when the run began. `model_code/` keeps a copy."""

import importlib.util
from contextlib import suppress
from pathlib import Path

from kilnlm.runs.checkpoints import TENSOR_KINDS
from kilnlm.runs.folder import RunFolder
from kilnlm.runtime import console, notices
from kilnlm.runtime.errors import UserError
from kilnlm.runtime.files import atomic_folder
from kilnlm.runtime.system.file_system import stored_name
from kilnlm.runtime.system.terminal import quote


def save_model_code(run: RunFolder, arch: str) -> None:
    file = _source_file(arch)
    if file and not (run.model_code / file.name).exists():
        with atomic_folder(run.model_code) as draft:
            (draft / file.name).write_bytes(file.read_bytes())


def checked_model_code(run: RunFolder, arch: str) -> str:
    """`arch`, or the run's copy of a file that is gone.

    A file that has changed is refused. A module only gets a warning, as any upgrade of its package changes it.
    """
    file = _source_file(arch)
    copy = _find_copy(run, stored_name(str(file))) if file else None
    if file is None or copy is None or (file.is_file() and _lines(file) == _lines(copy)):
        return arch
    where, _, class_name = arch.rpartition(":")
    if not where.endswith(".py"):
        notices.warn(
            f"{file} has changed since {run.path} began, and the new code is used. The old is in {copy}."
        )
        return arch
    old_arch = f"{copy.absolute()}:{class_name}"
    if not file.is_file():
        console.say(f"{file} is gone, so the run's copy is used.")
        return old_arch
    old_code = f"{run.resume_command()} --model.arch {quote(old_arch)}"
    raise UserError(
        f"{file} has changed since {run.path} began. To go on with the old code: {old_code}\n"
        "To train the new code, choose another --out; to give it this run's weights and optimizer state, add: "
        f"--from {quote(str(run.path))}"
    )


def _source_file(arch: str) -> Path | None:
    where = arch.rpartition(":")[0]
    if where.endswith(".py"):
        return Path(where)
    with suppress(ImportError, ValueError):  # building the model explains that
        spec = importlib.util.find_spec(where) if where else None
        if spec and spec.origin and spec.origin.endswith(".py"):
            return Path(spec.origin)
    return None


def _find_copy(run: RunFolder, name: str) -> Path | None:
    """A run of release 0.1.0 has it only in its checkpoints and its model."""
    checkpoint = run.newest_checkpoint(skip=TENSOR_KINDS)
    folders = [run.model_code, checkpoint.path if checkpoint else run.model]
    return next((folder / name for folder in folders if (folder / name).is_file()), None)


def _lines(path: Path) -> list[bytes]:
    return path.read_bytes().splitlines()  # a checkout on another system may change the line ends
