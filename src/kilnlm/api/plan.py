"""`plan`: resolve a run as `train` would, and estimate it without training."""

from pathlib import Path
from typing import Any

from kilnlm.api.arguments import Recipe, parse_config, taking_model_object, with_model_object_among_keys
from kilnlm.config.keys import flatten, quoted
from kilnlm.config.schema import Config
from kilnlm.config.yaml_files import is_built_in, read_keys
from kilnlm.data.corpus import Survey
from kilnlm.data.readers.hf_datasets import is_hub_source
from kilnlm.data.readers.listing_scope import listing_scope
from kilnlm.planning.data_probe import survey_sources
from kilnlm.runtime import clock, console, notices
from kilnlm.runtime.errors import UserError


def plan(config: Recipe = None, /, *, gpu: str | None = None, **keys: Any) -> dict[str, Any]:
    """Return what `kilnlm plan --json` prints. With `gpu`, an estimate for `devices` of that kind."""
    clock.start()
    notices.start()
    config, keys = with_model_object_among_keys(config, keys)
    with taking_model_object(config, keys) as keys:
        return _plan(config, gpu, keys)


def _plan(config: Recipe, gpu: str | None, keys: dict[str, Any]) -> dict[str, Any]:
    given = parse_config(config, keys)
    if given.branch_from:
        raise UserError("plan takes no --from. Plan with the run's config.yaml and the new length.")
    if not isinstance(gpu, str | None):
        raise UserError(
            f"gpu is {quoted(gpu)}, but should be a name such as H100. The number of GPUs is devices."
        )
    names_data = bool(flatten(keys).keys() & {"data.train", "data.train.path", "data_path"})
    with listing_scope([given.out]):
        survey = _survey_if_local(given, may_be_absent=isinstance(config, str | Path) and not names_data)
        return _resolve_and_forecast(config, given, survey, gpu)


def _resolve_and_forecast(
    config: Recipe, given: Config, survey: Survey | None, gpu: str | None
) -> dict[str, Any]:
    # Imported here, so that a mistake in the keys does not wait for torch.
    from kilnlm.planning.machine import Machine
    from kilnlm.planning.planner import plan_run

    machine = Machine.with_gpus(gpu, given.devices or 1) if gpu else Machine.here(given)
    startup_seconds = clock.elapsed()  # the run will find its tokens cached, so tokenizing them here is free
    # A built-in recipe is planned with no network.
    has_recipes_tokenizer = is_built_in(config) and given.tokenizer == read_keys(str(config))["tokenizer"]
    return plan_run(given, survey, machine, startup_seconds, may_download=not has_recipes_tokenizer)[1]


def _survey_if_local(config: Config, may_be_absent: bool) -> Survey | None:
    """A recipe may be planned far from its data."""
    sources = [*config.data.train, *config.data.val]
    if not config.data.train or any(is_hub_source(source.path) for source in sources):
        return None
    try:
        return survey_sources(config)
    except UserError as error:
        if not may_be_absent:
            raise
        console.say(f"Planning without the data: {error}")
        return None
