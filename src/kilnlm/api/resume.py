"""`resume`: the command that started a run, given again."""

from pathlib import Path
from typing import Any

from kilnlm.api.train import Result, train
from kilnlm.planning.resuming import ONE_COMMAND_KEYS
from kilnlm.runs.folder import RunFolder


def resume(run: str | Path, /, **keys: Any) -> Result:
    """Resume from a run's stored config. `keys` may change what is not part of the run's identity."""
    given = RunFolder(run).existing().record().given
    lasting = {key: value for key, value in given.items() if key not in ONE_COMMAND_KEYS}
    return train(lasting | {"out": str(run)}, **keys)
