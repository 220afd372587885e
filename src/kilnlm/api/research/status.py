"""`status`: every run below a folder."""

from pathlib import Path
from typing import Any

from kilnlm.reporting.run_status import run_status
from kilnlm.runs.run_search import find_runs


def status(folder: str | Path = ".", /) -> dict[str, Any]:
    """Returns what `kilnlm status --json` prints."""
    return {"runs": [run_status(run) for run in find_runs(folder)]}
