"""Finding the runs below a folder."""

import os
from pathlib import Path

from kilnlm.runs.folder import RunFolder
from kilnlm.runtime.errors import UserError
from kilnlm.runtime.ownership import is_run

_NEVER_HOLD_RUNS = ("node_modules", "site-packages", "__pycache__", "checkpoints", "wandb")


def find_runs(folder: str | Path) -> list[RunFolder]:
    """Also the folder itself, and runs that have yet to write their config. Hidden folders are not entered."""
    top = Path(folder).expanduser()
    if not top.is_dir():
        raise UserError(f"{top} is not a folder. Name a run, or a folder with runs in it.")
    runs = []
    for parent, children, _ in os.walk(top):
        children[:] = sorted(name for name in children if not name.startswith("."))
        # `walk` does not enter these.
        linked = [Path(parent, name) for name in children if Path(parent, name).is_symlink()]
        runs += [RunFolder(path) for path in (Path(parent), *linked) if is_run(path)]
        children[:] = [
            name for name in children if name not in _NEVER_HOLD_RUNS or is_run(Path(parent, name))
        ]
    return runs
