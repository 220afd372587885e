"""`report`: one offline page for one run or several."""

from pathlib import Path


def report(*runs: str | Path, to: str | Path | None = None) -> Path:
    raise NotImplementedError
