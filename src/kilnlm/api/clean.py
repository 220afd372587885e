"""`clean`: from a pile of files to a corpus, with a reason for all that is removed."""

import importlib.util
import os
from pathlib import Path
from typing import Any

from kilnlm.api.arguments import Recipe, parse_config, read_recipe
from kilnlm.config.cleaning import CleanConfig, clean_keys
from kilnlm.config.data import DataConfig, ReadOptions
from kilnlm.config.keys import flatten, unknown_key_message
from kilnlm.reporting.cleaning_page import render_cleaning_page
from kilnlm.runtime import console, notices
from kilnlm.runtime.errors import UserError
from kilnlm.runtime.launch import Placement, find_placement
from kilnlm.runtime.ownership import CORPUS_REPORT
from kilnlm.runtime.system import host

_LIBRARIES = ("docx", "duckdb", "fastwarc", "loky", "pycld2", "pypdfium2", "rensa", "resiliparse")
_DATA_KEYS = [f"data.{name}" for name in ("train", "val", "workers", "cache_dir", *ReadOptions.model_fields)]


def clean(
    config: Recipe = None, /, *, to: str | Path | None = None, overwrite: bool = False, **keys: Any
) -> dict[str, Any]:
    """Clean `data` into the folder `to`, and return what `kilnlm clean --json` prints."""
    notices.start()
    if missing := [name for name in _LIBRARIES if not importlib.util.find_spec(name)]:
        raise UserError(
            f"Cleaning needs {', '.join(missing)}. Install them with: pip install 'kilnlm[clean]'"
        )
    from kilnlm.curation.pipeline import clean_pile
    from kilnlm.curation.workers import Workers

    placement = find_placement() or Placement()
    console.mute(placement.rank > 0)
    given = _with_full_names(read_recipe(config)) | _with_full_names(flatten(keys))
    to = given.pop("to", None) if to is None else to
    given.pop("to", None)
    data, settings = _parse_keys(given)
    if not isinstance(to, str | os.PathLike) or not str(to).strip():
        raise UserError("Name the folder for the corpus with --to.")
    folder = Path(os.path.abspath(os.path.expanduser(to)))  # noqa: PTH100, PTH111

    workers = Workers(data.workers or max(1, host.cores() // placement.local_size))
    summary = clean_pile(data, settings, folder, workers, overwrite, render_cleaning_page)
    for warning in summary["warnings"]:
        console.warn(warning)
    return summary | {"corpus": str(folder), "report": str(folder / CORPUS_REPORT)}


def _with_full_names(keys: dict[str, Any]) -> dict[str, Any]:
    return {"clean.languages" if key == "languages" else key: value for key, value in keys.items()}


def _parse_keys(keys: dict[str, Any]) -> tuple[DataConfig, CleanConfig]:
    from kilnlm.curation.stages.language import parse_languages

    own = {key: value for key, value in keys.items() if key.startswith("clean.")}
    for key in keys.keys() - own.keys():
        if not any(key == known or key.startswith(f"{known}.") for known in _DATA_KEYS):
            message = unknown_key_message(key, [*clean_keys(), *_DATA_KEYS, "languages", "to"])
            raise UserError(message.replace("Unknown key", "kilnlm clean has no key"))
    data = parse_config({key: value for key, value in keys.items() if key not in own}, {}).data
    if not data.train:
        raise UserError("Name the files to clean with --data.")
    if any(source.weight for source in data.train):
        notices.note(
            "The sources' weights have no effect here. To mix by weight, clean each into its own folder."
        )
    config = CleanConfig.of(own)
    held_out = [os.path.expanduser(path) for path in config.held_out]  # noqa: PTH111
    return data, config.model_copy(
        update={"languages": parse_languages(config.languages), "held_out": held_out}
    )
