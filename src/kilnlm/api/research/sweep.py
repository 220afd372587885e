"""`sweep`: a grid of runs, ranked."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from kilnlm.api.arguments import Recipe, parse_config, read_recipe
from kilnlm.config.keys import SOURCE_KEYS, canonical_key, flatten, quoted
from kilnlm.config.schema import Config, overlay
from kilnlm.data.in_memory import with_data_stored, with_named_sources
from kilnlm.data.readers.listing_scope import listing_scope
from kilnlm.experiments.grid import make_grid
from kilnlm.experiments.sweep_folder import SweepFolder
from kilnlm.experiments.sweep_job import SweepJob
from kilnlm.runtime import console, notices
from kilnlm.runtime.errors import UserError
from kilnlm.runtime.launch import find_placement

_OBJECT_ARGUMENTS = ("model", "optimizer", "schedule", "callbacks")


def sweep(
    config: Recipe = None,
    /,
    *,
    vary: Mapping[str, Iterable[Any]] | None = None,
    seeds: int = 1,
    out: str | Path | None = None,
    parallel: int | None = None,
    dry_run: bool = False,
    quiet: bool = False,
    **keys: Any,
) -> dict[str, Any]:
    """Train each combination of the values in `vary` with so many `seeds`. Returns what `kilnlm sweep --json` prints.

    The same call again resumes, and one with more values or seeds adds only the runs that are new.
    """
    notices.start()
    out = out or read_recipe(config).get("out")
    _check_arguments(vary, seeds, out, parallel, keys)
    assert out is not None
    vary = vary or {}
    folder = SweepFolder(out)
    with console.showing(quiet=quiet), listing_scope():
        keys = _with_data_read(flatten(with_named_sources(keys, "val")))
        for key in keys.keys() & {canonical_key(str(key)) for key in vary}:
            console.say(f"{key} is given and varied too. The varied values count.")

        def parse(setting: dict[str, Any]) -> Config:
            given = parse_config(config, overlay(keys, setting)).given()
            return Config(**{key: value for key, value in given.items() if key != "out"})

        with console.showing(quiet=True):  # each setting would repeat what parsing has to say
            settings = make_grid(vary, seeds, parse)
        parse(
            {str(key): next(iter(values)) for key, values in vary.items() if isinstance(values, list | tuple)}
        )
        result = SweepJob(settings, seeds, folder, parallel).run(plan_only=dry_run)
        for warning in result["warnings"]:
            console.warn(warning)
    return result


def _with_data_read(keys: dict[str, Any]) -> dict[str, Any]:
    """Once for all settings, as a generator can be read only once."""
    data_keys = {
        key: value for key, value in keys.items() if key.startswith("data.") or key == "train.tokens"
    }
    return keys | {key: value for key, value in with_data_stored(data_keys).items() if key in SOURCE_KEYS}


def _check_arguments(
    vary: object, seeds: object, out: object, parallel: object, keys: dict[str, Any]
) -> None:
    if not isinstance(vary, Mapping | None):
        raise UserError(
            f"vary is {quoted(vary)}. Give a dict of keys and their values, as {{'optim.lr': [0.01, 0.02]}}."
        )
    for name, count in (("seeds", seeds), ("parallel", 1 if parallel is None else parallel)):
        if type(count) is not int or count < 1:
            raise UserError(f"--{name} is {quoted(count)}. Give a whole number from 1 up.")
    if not vary and seeds == 1:
        raise UserError("There is nothing to sweep. Give --vary KEY=A,B,C, or --seeds N.")
    if not isinstance(out, str | Path) or not str(out).strip():
        raise UserError("Name the sweep's folder with --out.")
    for name in _OBJECT_ARGUMENTS:
        if name in keys and (name != "model" or callable(keys[name])):
            raise UserError(
                f"A sweep's runs are processes of their own, which a Python object under {name} cannot reach. Call "
                "kilnlm.train in a loop, and compare the runs with kilnlm.report."
            )
    if (placement := find_placement()) and placement.size > 1:
        raise UserError(
            "A sweep starts its own runs. Start it once, or as a Slurm array, and not on every rank."
        )
