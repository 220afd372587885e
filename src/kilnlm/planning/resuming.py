"""What a resume inherits from the run in its folder, and refusing a command that describes another run."""

import json
import os
from itertools import count
from typing import Any

from kilnlm.config.model import IN_PROCESS
from kilnlm.config.schema import CUSTOM, FORMAT_VERSION, KEY_OF_FUNCTION, LENGTH_KEYS, Config, kind_of
from kilnlm.config.yaml_files import read_stored_config
from kilnlm.data.readers.hf_datasets import at_revision
from kilnlm.planning.stored_run import ONE_COMMAND_KEYS, StoredRun
from kilnlm.runs.checkpoints import TENSOR_KINDS
from kilnlm.runs.folder import RunFolder
from kilnlm.runs.model_code import checked_model_code
from kilnlm.runtime.console import format_value
from kilnlm.runtime.errors import UserError
from kilnlm.runtime.system.file_system import stored_name
from kilnlm.runtime.system.terminal import quote


def resumed_config(given: Config, stored: StoredRun, hardware: dict[str, Any]) -> Config:
    """The stored config, with the command's keys laid over it where their kind allows a change."""
    given_now, given_before = given.given(), stored.record.given
    keys = stored.config.values()
    _refuse_edited_config(stored.folder, stored.config)
    if given_now.get("tokenizer") == given_before.get("tokenizer"):
        given_now.pop("tokenizer", None)  # keep the stored one, which on a branch is its origin's copy
    changes = _identity_changes(given, given_before, keys) | _bpe_change(given_now, keys)
    if changes and changes.keys() <= set(LENGTH_KEYS):
        _refuse_other_length(stored, given_now, list(changes.values()))
    stored.refuse(list(changes.values()))
    keys["model.arch"] = checked_model_code(stored.folder, given_now.get("model.arch", keys["model.arch"]))

    # Hardware keys were chosen to suit each other, so a change to one of them opens them all.
    hardware_keys = [key for key in keys if kind_of(key) == "hardware"]
    flags_changed = any(given_now.get(key) != given_before.get(key) for key in hardware_keys)
    is_same_hardware = hardware == stored.record.hardware
    if flags_changed or not is_same_hardware:
        # No rule chooses activation checkpointing, so it stays where a branch or a model brought it.
        # The others follow from the hardware alone, and a second timed trial might choose otherwise.
        kept = {"train.recompute"}
        if is_same_hardware:
            kept |= {"train.precision", "train.custom_gemm"}
        for key in hardware_keys:
            if key not in kept or key in given_before or key in given_now:
                del keys[key]

    keys |= dict.fromkeys(ONE_COMMAND_KEYS)
    keys["model.trust_remote_code"] = False
    if "data.val" in given_before:
        keys["data.val"] = []  # so that leaving out --val shows as a change of content
    for key, value in given_now.items():
        if kind_of(key) != "identity" and value not in (None, "auto"):
            keys[key] = value
    revision = given_now.get("data.revision")
    if revision not in (None, keys["data.revision"]):
        # It says where the same data is to be found, as a new path does, and the digests check that.
        for key in ("data.train", "data.val"):
            keys[key] = [at_revision(source, revision) for source in keys[key]]
    return Config(**keys | {"format_version": FORMAT_VERSION})


def _refuse_other_length(stored: StoredRun, given: dict[str, Any], changes: list[str]) -> None:
    """The schedule was laid out for the old length, so more steps are a branch."""
    run = stored.folder
    key = next((key for key in LENGTH_KEYS if given.get(key)), None)
    checkpoint = run.newest_checkpoint(skip=TENSOR_KINDS)
    if key is None or checkpoint is None:
        return
    state = checkpoint.state()
    done = {
        "train.steps": state["step"],
        "train.tokens": state["tokens"],
        "train.epochs": run.metrics.last().get("epochs") or 0,
    }
    if key in done and given[key] <= done[key]:
        return
    names = (f"{os.path.normpath(run.path)}-longer{f'-{number}' * (number > 1)}" for number in count(1))
    out = next(name for name in names if not os.path.lexists(name))
    command = (
        f"kilnlm train --from {quote(str(run.path))} --{key} {format_value(given[key])} --out {quote(out)}"
    )
    if ":" in stored.config.model.arch or stored.config.model.trust_remote_code:
        command += " --model.trust_remote_code"
    if objects := _python_objects(stored.config):
        keys = {"branch_from": str(run.path), key: given[key], "out": out}
        command = f"kilnlm.train({keys!r}, {', '.join(f'{name}={name}' for name in objects)})"
    if state["progress"] >= 1:
        raise UserError(
            f"{run.path} has finished, as a different run: {'; '.join(changes)}. To train on:\n  {command}"
        )
    raise UserError(
        f"{run.path} holds a different run: {'; '.join(changes)}. To resume it as it was set up:\n  "
        f"{run.resume_command()}\nTo go on with the new length:\n  {command}"
    )


def _python_objects(config: Config) -> list[str]:
    """The arguments of `train` that no command line can give."""
    values = config.values()
    functions = [name for name, key in KEY_OF_FUNCTION.items() if values[key] == CUSTOM]
    return ["model", *functions] if config.model.arch.startswith(IN_PROCESS) else functions


def _refuse_edited_config(run: RunFolder, config: Config) -> None:
    """`config.yaml` may be edited only in the keys that a command may change too."""
    saved_file = run.saved_config_file()
    if saved_file is None:
        return
    saved = read_stored_config(saved_file)
    before, now = saved.values(), config.values()
    left_out = [key for key in saved.given() if key not in config.given() and kind_of(key) != "hardware"]
    missing = [key for key in left_out if before[key] != now.get(key)]
    if missing:
        raise UserError(f"{run.config_file} lacks {missing[0]}.{run.restore_config_advice()}")
    changes = [
        _describe_change(key, before.get(key), now.get(key))
        for key in sorted(before.keys() | now.keys())
        if kind_of(key) == "identity" and not _is_same(key, before.get(key), now.get(key))
    ]
    if changes:
        raise UserError(
            f"{run.config_file} was edited: {'; '.join(changes)}.{run.restore_config_advice()} To go on from its "
            f"weights with other settings, give them to: kilnlm train --from {quote(str(run.path))} --out NEW"
        )


def _identity_changes(given: Config, given_before: dict[str, Any], stored: dict[str, Any]) -> dict[str, str]:
    """A key may be given as it was before, or as it was resolved."""
    values = given.values()
    changes = {}
    for key in sorted(given.given().keys() | given_before.keys()):
        now = values.get(key)
        resolved = stored.get(key, now)
        before = given_before.get(key, resolved)
        left_out_both_times = now is None and given_before.get(key) is None
        is_same = _is_same(key, now, resolved) or now == before or left_out_both_times
        if kind_of(key) == "identity" and key != "data.revision" and not is_same:
            changes[key] = _describe_change(key, resolved, now)
    return changes


def _is_same(key: str, one: Any, other: Any) -> bool:
    if key == "model.arch":  # the file of a user's own model is compared by its content, not by its folder
        return stored_name(one) == stored_name(other)
    return one == other


def _describe_change(key: str, before: Any, now: Any) -> str:
    return f"{key} was {_format(before)} and is now {_format(now)}"


def _bpe_change(given: dict[str, Any], stored: dict[str, Any]) -> dict[str, str]:
    """Other tokenizers are compared by fingerprint. A new `bpe:N` would first have to be trained."""
    name = given.get("tokenizer")
    if name and name.startswith("bpe:") and name != stored["tokenizer"]:
        return {"tokenizer": _describe_change("tokenizer", stored["tokenizer"], name)}
    return {}


def _format(value: Any) -> str:
    return "not given" if value is None else json.dumps(value).strip('"')
