"""Planning a sweep before any run starts: what its runs share, how they divide the machine, and how long that takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from kilnlm.config.data import ReadOptions
from kilnlm.config.resolved import Resolution
from kilnlm.config.schema import Config
from kilnlm.data.readers.hf_datasets import is_hub_source
from kilnlm.experiments.grid import Setting
from kilnlm.experiments.slots import Sharing, runs_that_fit, share_cores, share_gpus
from kilnlm.planning.data_probe import bpe_size, survey_sources
from kilnlm.planning.machine import Machine
from kilnlm.planning.planner import plan_run
from kilnlm.planning.rules.hardware import openmp_threads
from kilnlm.reporting.run_comparison import describe_setting
from kilnlm.runtime import console, notices
from kilnlm.runtime.errors import UserError
from kilnlm.runtime.system import host

_STARTUP_SECONDS = 3.0  # of a run's process: mostly importing torch
# Runs that cut the validation text in different ways score different samples of it, unless they score all.
_TOKENS_FOR_OTHER_SAMPLES = 1_000_000


@dataclass(frozen=True)
class SweepPlan:
    shared: dict[str, Any]
    sharing: Sharing
    seconds: list[float | None]
    """Of one run of each setting."""


@dataclass(frozen=True)
class _Planned:
    resolution: Resolution
    forecast: dict[str, Any]


def plan_sweep(
    settings: Sequence[Setting], run_counts: Sequence[int], shared: dict[str, Any], parallel: int | None
) -> SweepPlan:
    """`run_counts` has the runs of each setting that are left to this process, and `shared` what is settled."""
    machine = Machine.here(settings[0].config.updated({"devices": None}))
    sharing, keys = _first_sharing(settings, machine, sum(run_counts), parallel)
    planned = _plan_all(settings, shared | keys)
    if not shared:
        shared = _shared_keys(settings, planned)
        if (
            any(one.resolution.config.tokenizer != shared.get("tokenizer") for one in planned)
            and "tokenizer" in shared
        ):
            planned = _plan_all(settings, shared | keys)
    doubted = [
        (setting, one) for setting, one in zip(settings, planned, strict=True) if one.forecast["warnings"]
    ]
    if doubted:
        setting, one = doubted[0]
        others = f" {len(doubted) - 1} more setting(s) have such a warning." * (len(doubted) > 1)
        notices.warn(
            f"With {describe_setting(setting.keys) or 'these keys'}: {one.forecast['warnings'][0]}{others}"
        )
    seconds = [one.forecast["seconds"] for one in planned]
    if sharing is None:
        sharing, seconds = _fastest_sharing(settings, run_counts, planned, shared, machine)
    return SweepPlan(shared, sharing, seconds)


def run_keys(setting: Setting, added: dict[str, Any]) -> dict[str, Any]:
    """The setting's keys over the sweep's. A read option that is varied holds for the training data alone."""
    config = setting.config
    keys = config.given()
    keys |= {key: value for key, value in added.items() if keys.get(key) in (None, "auto")}
    varied = {name for name in ReadOptions.model_fields if f"data.{name}" in setting.keys}
    if varied and config.data.val:
        defaults = ReadOptions().model_dump(include=varied)
        keys["data.val"] = [defaults | source for source in keys["data.val"]]
    return keys


def _first_sharing(
    settings: Sequence[Setting], machine: Machine, runs: int, parallel: int | None
) -> tuple[Sharing | None, dict[str, Any]]:
    """None where timing has to decide. And the keys with which to plan."""
    configs = [setting.config for setting in settings]
    ranks = max(config.devices or 0 for config in configs)
    has_budget = any(config.budget for config in configs)
    threads = max(config.train.threads or 0 for config in configs) or openmp_threads()
    if machine.device_type == "cuda":
        # Under a budget, the hardware of a run must not depend on how many are left.
        usual = 1 if has_budget else max(1, machine.local_ranks // max(1, parallel or runs))
        sharing = share_gpus(machine.local_ranks, machine.cores, ranks or usual, parallel)
        sharing.keys["train.threads"] = threads or sharing.keys["train.threads"]
    elif parallel:
        threads = threads or max(1, machine.cores // (parallel * max(1, ranks)))
        sharing = Sharing(parallel, {"train.threads": threads})
    elif threads:
        sharing = Sharing(
            max(1, machine.cores // (threads * max(1, ranks))) if machine.device_type == "cpu" else 1
        )
    elif has_budget or ranks > 1 or machine.device_type == "mps" or min(runs, machine.cores) < 2:
        sharing = Sharing()
    else:
        return None, {"train.threads": 1}
    return sharing, sharing.keys


def _fastest_sharing(
    settings: Sequence[Setting],
    run_counts: Sequence[int],
    on_one_core: Sequence[_Planned],
    shared: dict[str, Any],
    machine: Machine,
) -> tuple[Sharing, list[float | None]]:
    """The longest run is timed again, on all cores."""
    most = runs_that_fit(max(one.forecast["peak_memory_bytes"] for one in on_one_core), host.free_memory())
    most = min(most, machine.cores, sum(run_counts))
    seconds = [one.forecast["seconds"] for one in on_one_core]
    if None in seconds:
        return Sharing(most, {"train.threads": machine.cores // most}), seconds
    longest = seconds.index(max(seconds))
    on_all_cores = _plan(settings[longest], shared | {"train.threads": machine.cores})
    saved = (seconds[longest] - on_all_cores.forecast["seconds"]) / (seconds[longest] - _STARTUP_SECONDS)
    parallel_fraction = min(1.0, max(0.0, saved / (1 - 1 / machine.cores)))
    of_each_run = [one for one, count in zip(seconds, run_counts, strict=True) for _ in range(count)]
    sharing, durations = share_cores(of_each_run, parallel_fraction, _STARTUP_SECONDS, machine.cores, most)
    duration_of = dict(zip(of_each_run, durations, strict=True))
    return sharing, [duration_of.get(one, one) for one in seconds]


def _plan_all(settings: Sequence[Setting], added: dict[str, Any]) -> list[_Planned]:
    planned = []
    with console.progress("Planning") as progress:
        for number, setting in enumerate(settings):
            progress(number / len(settings), f"setting {number + 1} of {len(settings)}")
            planned.append(_plan(setting, added))
        progress(1, f"{len(settings)} setting(s)")
    return planned


def _plan(setting: Setting, added: dict[str, Any]) -> _Planned:
    with setting.named_in_errors(), console.showing(quiet=True):
        return _plan_config(Config(**run_keys(setting, added)))


def _plan_config(config: Config) -> _Planned:
    is_remote = any(is_hub_source(source.path) for source in (*config.data.train, *config.data.val))
    survey = None if is_remote or config.branch_from else survey_sources(config)
    resolution, forecast = plan_run(config, survey, Machine.here(config), _STARTUP_SECONDS)
    if not forecast["fits"]:
        raise UserError(forecast["warnings"][0])
    data = resolution.config.data
    if not resolution.validation_tokens or not (data.val or data.val_fraction):
        raise UserError(
            "There is no validation data to rank the runs on. Give --val, or a data.val_fraction."
        )
    return _Planned(resolution, forecast)


def _shared_keys(settings: Sequence[Setting], planned: Sequence[_Planned]) -> dict[str, Any]:
    """Left to each run, the tokenizer and the validation sample would follow its length."""
    configs = [one.resolution.config for one in planned]
    shared: dict[str, Any] = {"eval.max_tokens": max(config.eval.max_tokens for config in configs)}
    sizes = [
        bpe_size(config.tokenizer or "") for config in configs if "tokenizer" in planned[0].resolution.choices
    ]
    if sizes and all(sizes) and "model.vocab_size" not in settings[0].keys:
        shared["tokenizer"] = f"bpe:{max(filter(None, sizes))}"
    cuts = {(shared.get("tokenizer", config.tokenizer), config.train.seq_len) for config in configs}
    if len(cuts) > 1 and not configs[0].budget:
        shared["eval.max_tokens"] = max(shared["eval.max_tokens"], _TOKENS_FOR_OTHER_SAMPLES)
    return shared
