"""A run resolved as `train` would resolve it, and estimated, with nothing trained."""

from contextlib import ExitStack
from typing import Any

import torch

from kilnlm.config.resolved import Resolution
from kilnlm.config.schema import Config
from kilnlm.data.corpus import Survey
from kilnlm.planning.branching import origin_run
from kilnlm.planning.data_probe import CountedData, EstimatedData
from kilnlm.planning.estimates.forecast import forecast
from kilnlm.planning.machine import Machine
from kilnlm.planning.resolve import resolve
from kilnlm.runtime.distributed import World

_MAX_TOKENIZED_BYTES = 200e6  # more text than this is estimated, and not read


def plan_run(
    given: Config,
    survey: Survey | None,
    machine: Machine,
    startup_seconds: float,
    *,
    may_download: bool = True,
) -> tuple[Resolution, dict[str, Any]]:
    """The resolution, and what `kilnlm plan --json` prints. `survey` is None where the data is out of reach."""
    with ExitStack() as files:
        probe: CountedData | EstimatedData
        if given.branch_from:
            probe, unread = CountedData(files, origin=origin_run(given.branch_from)), None
        elif survey and (survey.all_token_files or survey.text_bytes < _MAX_TOKENIZED_BYTES):
            given = given.updated({"data.stream": False})
            probe, unread = CountedData(files, survey=survey), None
        else:
            probe = unread = EstimatedData(survey, may_download=may_download)
        resolution = resolve(
            given, machine, probe, World(torch.device("cpu")), elapsed=lambda: startup_seconds
        )
    return resolution, forecast(resolution, machine, unread, startup_seconds)
