"""`train` and `resume`."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kilnlm.api.inputs import Recipe, anchored, as_config
from kilnlm.config.schema import Config
from kilnlm.config.yaml_files import as_yaml
from kilnlm.runs.folder import RunFolder
from kilnlm.runtime import clock, console
from kilnlm.runtime.errors import UserError
from kilnlm.runtime.launch import Placement, follow_launcher, launch, placement


@dataclass(frozen=True)
class Result:
    out: Path
    """The run's folder."""
    model: Path
    """The finished model, in Hugging Face layout."""
    metrics: dict[str, Any]
    """The last row of `metrics.jsonl`."""


def _default_out(config: Config) -> str:
    name = Path(config.data.train[0].path).name if config.data.train else ""
    return f"runs/{re.sub(r'[^A-Za-z0-9_-]+', '-', name.partition('.')[0]).strip('-') or 'run'}"


def _ranks_to_start(config: Config) -> int:
    if config.devices:
        return config.devices
    import torch

    return max(1, torch.cuda.device_count()) if config.train.device in ("auto", "cuda") else 1


def train(config: Recipe = None, /, **keys: Any) -> Result:
    """Prepare, train and export. The same call again resumes. `keys` are laid over `config`."""
    clock.start()
    follow_launcher()
    wanted = anchored(as_config(config, keys))
    if wanted.out is None and wanted.branch_from:
        raise UserError("A branch needs a folder of its own. Give --out.")
    if wanted.out is None:
        wanted = wanted.updated({"out": _default_out(wanted)})
        console.say(f"The run's folder is {wanted.out}; --out names another.")
    run, place = RunFolder(wanted.out or ""), placement()
    if place is None and (count := _ranks_to_start(wanted)) > 1:
        launch("train", count, as_yaml(wanted.given()))
    else:
        from kilnlm.api.job import run_job

        run_job(run, wanted, place or Placement())
    return Result(run.path, run.model, run.metrics.last())


def resume(run: str | Path, /, **keys: Any) -> Result:
    """Go on from a run's stored config. `keys` may change what is not part of the run's identity."""
    folder = RunFolder(run).existing()
    once = ("train.time_limit", "train.stop_at_step")
    given = {key: value for key, value in folder.record().given.items() if key not in once}
    return train(given | {"out": str(run)}, **keys)
