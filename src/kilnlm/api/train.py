"""`train`: parse, resolve, open, build, loop, finish."""

import re
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from kilnlm.api.arguments import Recipe, parse_config, taking_model_object, with_model_object_among_keys
from kilnlm.config.model import IN_PROCESS
from kilnlm.config.schema import Config
from kilnlm.config.values import parse_duration
from kilnlm.config.yaml_files import as_yaml
from kilnlm.data.readers.listing_scope import listing_scope
from kilnlm.runs.folder import RunFolder
from kilnlm.runtime import clock, console, notices
from kilnlm.runtime.errors import KilnError, Stopped, UserError
from kilnlm.runtime.launch import (
    Placement,
    find_placement,
    follow_launcher,
    launch,
    ranks_to_launch,
    warn_about_idle_gpus,
)
from kilnlm.training.extensions.callback import Callback
from kilnlm.training.extensions.extensions import Extensions, OptimizerFactory, Schedule


@dataclass(frozen=True)
class Result:
    out: Path
    """The run's folder."""
    model: Path
    """The finished model, in Hugging Face layout."""
    metrics: dict[str, Any]
    """The last row of `metrics.jsonl`."""
    history: list[dict[str, Any]] = field(default_factory=list, repr=False)
    """All of its rows, also those from before a resume."""


def train(
    config: Recipe = None,
    /,
    *,
    callbacks: Sequence[Callback] | Callback = (),
    optimizer: OptimizerFactory | None = None,
    schedule: Schedule | None = None,
    quiet: bool = False,
    verbose: bool = False,
    **keys: Any,
) -> Result:
    """Prepare, train and export. The same call again resumes. `keys` are laid over `config`.

    `model` may also be a class, a factory or an instance, and `data` a generator. docs/python.md has examples.
    """
    clock.start()
    notices.start()
    follow_launcher()
    extensions = Extensions(callbacks, optimizer, schedule)
    config, keys = with_model_object_among_keys(config, keys)
    model = keys.get("model")
    with (
        console.showing(quiet=quiet, verbose=verbose),
        taking_model_object(config, extensions.with_keys(keys)) as keys,
    ):
        # Parse
        given = parse_config(config, keys)
        if given.out is None:
            given.out = _default_out(given)
        run = RunFolder(given.out)

        local_ranks = ranks_to_launch(given.devices, given.train.device)
        if local_ranks > 1:
            _refuse_objects_for_other_processes(given, extensions, local_ranks)
            launch("train", local_ranks, as_yaml(given.given()))
        else:
            _train_as_rank(given, run, find_placement() or Placement(), extensions, model)
    history = list(run.metrics)
    return Result(run.path, run.model, history[-1] if history else {}, history)


def _refuse_objects_for_other_processes(given: Config, extensions: Extensions, ranks: int) -> None:
    names = extensions.names() + ["model"] * given.model.arch.startswith(IN_PROCESS)
    if names:
        raise UserError(
            f"The Python objects under {' and '.join(names)} cannot be sent to {ranks} new processes. Give devices=1, "
            f"or start this script on each rank: torchrun --nproc-per-node {ranks} SCRIPT"
        )


def _train_as_rank(
    given: Config, run: RunFolder, this_rank: Placement, extensions: Extensions, model: Any
) -> None:
    # These import torch, which a process that only launches the ranks can do without.
    from kilnlm.exporters.run_model import has_outlived_its_checkpoints
    from kilnlm.planning.branching import origin_run, warn_of_short_extension
    from kilnlm.planning.data_probe import CountedData
    from kilnlm.planning.estimates.memory import refuse_oversized_model
    from kilnlm.planning.machine import Machine
    from kilnlm.planning.resolve import resolve
    from kilnlm.planning.stored_run import StoredRun
    from kilnlm.reporting.curves import warm_up_report
    from kilnlm.reporting.findings import warn_about_outcome
    from kilnlm.reporting.page import try_write_report
    from kilnlm.runtime.devices import device_type
    from kilnlm.runtime.distributed import join
    from kilnlm.training.extensions.model_description import check_given_model
    from kilnlm.training.finishing import finish, give_weights_to
    from kilnlm.training.job import Job
    from kilnlm.training.stopping import refuse_restart_after_stop

    origin = origin_run(given.branch_from)
    with ExitStack() as lock:
        with (
            join(device_type(given.train.device), this_rank, parse_duration(given.train.timeout)) as world,
            listing_scope([run.path, origin.path if origin else None]),
            ExitStack() as files,
        ):
            world.on_rank_zero(lambda: lock.enter_context(run.locked()))
            world.on_rank_zero(partial(refuse_restart_after_stop, run))
            if world.device.type == "cuda":
                warn_about_idle_gpus(this_rank, given.devices)
            if given.budget:
                warm_up_report()  # before the time is shared out, as its first use on a machine takes seconds

            # Resolve
            stored = world.on_rank_zero(partial(StoredRun.find, run))
            probe = CountedData(files, stored, origin=origin)
            machine = Machine.of(world)
            resolution = resolve(given, machine, probe, world, stored)
            if stored is None:
                refuse_oversized_model(resolution, machine)
                warn_of_short_extension(given, resolution)
            else:
                extensions.check_schedule(stored.record.python)
                check_given_model(resolution.config.model, stored.record.python)
            if stored and world.on_rank_zero(partial(has_outlived_its_checkpoints, run)):
                console.say(f"{run.path} has finished already. The model is in {run.model}.")
                give_weights_to(model, run)
                return
            # Open
            data = probe.open(resolution.config)
            # Build and loop
            try:
                state = Job(run, resolution, data, world, extensions).train()
            except KilnError as error:
                # A job that was asked to stop may have only moments left.
                if world.is_rank_zero and run.metrics.last() and not isinstance(error, Stopped | UserError):
                    try_write_report(run)
                raise
        # Finish. The other ranks have left, so a long export times none of them out.
        if world.is_rank_zero:
            try:
                summary = finish(run, state)
            except Exception as error:
                run.log_failure(error)
                raise
            give_weights_to(model, run)
            try_write_report(run)
            warn_about_outcome(run)
            console.say(summary)


def _default_out(config: Config) -> str:
    if config.branch_from:
        raise UserError("A branch needs a folder of its own. Give --out.")
    source = Path(config.data.train[0].path).name if config.data.train else ""
    name = re.sub(r"[^A-Za-z0-9_-]+", "-", source.partition(".")[0]).strip("-")
    out = f"runs/{name or 'run'}"
    console.say(f"The run's folder is {out}; --out names another.")
    return out
