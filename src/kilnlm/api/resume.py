"""`resume`: the command that started a run, given again."""

from pathlib import Path
from typing import Any

from kilnlm.api.arguments import StoredKeys
from kilnlm.api.train import Result, train
from kilnlm.planning.stored_run import stored_command
from kilnlm.runs.folder import RunFolder
from kilnlm.runtime.errors import UserError


def resume(run: str | Path, /, **keys: Any) -> Result:
    """Resume from a run's stored config. `keys` may change what is not part of the run's identity."""
    folder = RunFolder(run).existing()
    if keys.get("out") and not RunFolder(keys["out"]).exists():
        raise UserError(
            f"resume goes on in the run's own folder, and {keys['out']} holds no run. To go on elsewhere, copy the "
            f"folder, or use: kilnlm train --from {run} --out {keys['out']}"
        )
    return train(StoredKeys(stored_command(folder) | {"out": str(run)}), **keys)
