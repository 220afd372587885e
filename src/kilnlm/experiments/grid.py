"""The settings of a sweep: every combination of the varied values, each a checked config."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from typing import Any

from kilnlm.config.keys import canonical_key, quoted
from kilnlm.config.schema import Config
from kilnlm.reporting.run_comparison import describe_setting
from kilnlm.runtime.errors import UserError

MAX_RUNS = 10_000
_NOT_VARIED = {
    "out": "Each run gets a folder of its own.",
    "data.val": "The runs are ranked on one validation set.",
}
# The other keys of `data` change which text is split off for validation.
_KEYS_BESIDE_THE_SPLIT = (
    "weights",
    "marks",
    "mask_documents",
    "parse_special_tokens",
    "chat_loss",
    "workers",
    "cache_dir",
)


@dataclass(frozen=True)
class Setting:
    keys: dict[str, Any]
    """The varied keys, under kilnlm's names and with parsed values."""
    config: Config

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        with _prefixing_errors(self.keys):
            yield


def make_grid(
    vary: Mapping[str, Any], seeds: int, parse: Callable[[dict[str, Any]], Config]
) -> list[Setting]:
    """`parse` lays a setting's keys over the sweep's other keys."""
    values = {canonical_key(str(key)): _as_values(key, listed) for key, listed in vary.items()}
    for key in values.keys() & _NOT_VARIED.keys():
        raise UserError(f"{key} cannot be varied. {_NOT_VARIED[key]}")
    if "seed" in values and seeds > 1:
        raise UserError("seed is varied, and --seeds is given too. Give only one of them.")
    runs = seeds * math.prod(map(len, values.values()))
    if runs > MAX_RUNS:
        raise UserError(
            f"The grid has {runs:,} runs, and a sweep takes at most {MAX_RUNS:,}. Vary fewer values."
        )

    combinations = [dict(zip(values, chosen, strict=True)) for chosen in product(*values.values())]
    configs: list[Config] = []
    for combination in combinations:
        with _prefixing_errors(combination):
            configs.append(parse(combination))
    parsed = [config.values() | config.given() for config in configs]
    # A flag such as --learning_rate stands for another key, which shows in how the configs differ.
    keys = [key for key in values if any(key in one for one in parsed)]
    keys += [key for key in _differing(parsed) if key not in keys]
    settings: dict[str, Setting] = {}  # 1e-3 and 0.001 are one value
    for config, one in zip(configs, parsed, strict=True):
        setting = Setting({key: one.get(key) for key in keys}, config)
        settings.setdefault(repr(setting.keys), setting)
    _refuse_moving_validation(keys, configs[0])
    return list(settings.values())


def _differing(configs: list[dict[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for config in configs for key in config)
    return [key for key in keys if any(config.get(key) != configs[0].get(key) for config in configs)]


def _as_values(key: object, listed: Any) -> list[Any]:
    is_list = isinstance(listed, Iterable) and not isinstance(listed, str | bytes | Mapping)
    values = [value.item() if hasattr(value, "item") else value for value in listed] if is_list else []
    if not values:
        raise UserError(f"vary has {quoted(listed)} for {key}. Give a list of values.")
    return values


def _refuse_moving_validation(keys: list[str], config: Config) -> None:
    for key in keys:
        section, _, name = key.partition(".")
        if section == "data" and name not in _KEYS_BESIDE_THE_SPLIT and not config.data.val:
            raise UserError(f"With {key} varied, each run would split off other validation text. Give --val.")


@contextmanager
def _prefixing_errors(keys: Mapping[str, Any]) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        if not keys:
            raise
        raise UserError(f"With {describe_setting(keys)}: {error} No run was started.") from None
