"""What a resume inherits from the run in its folder, and refusing a command that describes another run."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kilnlm.config.data import DataConfig
from kilnlm.config.schema import FORMAT_VERSION, Config, kind_of
from kilnlm.data.corpus import resolve_tokenizer
from kilnlm.runs.folder import RunFolder, RunRecord
from kilnlm.runs.logs import Row
from kilnlm.runtime.errors import UserError
from kilnlm.tokenizers import Tokenizer, has_tokenizer, load_tokenizer

TOKENIZER_LABEL = "the tokenizer"  # of its digest in `run.json`
# These apply to one command, so a resume does not inherit them.
ONE_COMMAND_KEYS = ("train.time_limit", "train.stop_at_step")


@dataclass(frozen=True)
class StoredRun:
    folder: RunFolder
    config: Config
    record: RunRecord
    out_of_memory_events: list[Row]

    @classmethod
    def find(cls, folder: RunFolder) -> "StoredRun | None":
        if not folder.exists():
            return None
        failures = folder.events_of("out_of_memory")
        return cls(folder, record=folder.record(), config=folder.config(), out_of_memory_events=failures)

    def load_tokenizer(self, name: str, data: DataConfig) -> Tokenizer:
        """The run's own copy, unless the command names another tokenizer, or a file that may have changed."""
        is_local_file = Path(name).is_absolute() and Path(name).exists()
        if name != self.config.tokenizer or is_local_file or not has_tokenizer(self.folder.tokenizer):
            tokenizer = resolve_tokenizer(name, data)
        else:
            tokenizer = load_tokenizer(str(self.folder.tokenizer))
        if tokenizer.fingerprint != self.record.content.get(TOKENIZER_LABEL):
            self.refuse([f"the tokenizer ({name}) has changed"])
        return tokenizer

    def refuse_other_content(self, digests: dict[str, str]) -> None:
        before = self.record.content
        differences = []
        for label in sorted(before.keys() | digests.keys()):
            if label not in before:
                differences.append(f"{label} is new")
            elif label not in digests:
                differences.append(f"{label} is gone")
            elif before[label] != digests[label]:
                differences.append(f"{label} has changed")
        self.refuse(differences)

    def refuse(self, differences: list[str]) -> None:
        if differences:
            raise UserError(
                f"{self.folder.path} holds a different run: {'; '.join(differences)}. Choose another --out, or "
                f"resume that run as it was set up: {self.folder.resume_command()}"
            )


def resumed_config(given: Config, stored: StoredRun, hardware: dict[str, Any]) -> Config:
    """The stored config, with the command's keys laid over it where their kind allows a change."""
    given_now, given_before = given.given(), stored.record.given
    keys = stored.config.values()
    if given_now.get("tokenizer") == given_before.get("tokenizer"):
        given_now.pop("tokenizer", None)  # keep the stored one, which on a branch is its origin's copy
    stored.refuse(_identity_changes(given, given_before, keys) + _bpe_change(given_now, keys))

    # Hardware keys were chosen to suit each other, so a change to one of them opens them all.
    hardware_keys = [key for key in keys if kind_of(key) == "hardware"]
    flags_changed = any(given_now.get(key) != given_before.get(key) for key in hardware_keys)
    if flags_changed or hardware != stored.record.hardware:
        for key in hardware_keys:
            # No rule chooses activation checkpointing, so it stays where a branch or a model brought it.
            if key != "train.recompute" or key in given_before:
                del keys[key]

    keys |= dict.fromkeys(ONE_COMMAND_KEYS)
    keys["model.trust_remote_code"] = False
    if "data.val" in given_before:
        keys["data.val"] = []  # so that leaving out --val shows as a change of content
    for key, value in given_now.items():
        if kind_of(key) != "identity" and value not in (None, "auto"):
            keys[key] = value
    return Config(**keys | {"format_version": FORMAT_VERSION})


def _identity_changes(given: Config, given_before: dict[str, Any], stored: dict[str, Any]) -> list[str]:
    """A key may be given as it was before, or as it was resolved."""
    values = given.values()
    changes = []
    for key in sorted(given.given().keys() | given_before.keys()):
        now = values.get(key)
        resolved = stored.get(key, now)
        before = given_before.get(key, resolved)
        left_out_both_times = now is None and given_before.get(key) is None
        if kind_of(key) == "identity" and now not in (resolved, before) and not left_out_both_times:
            changes.append(f"{key} was {_format(resolved)} and is now {_format(now)}")
    return changes


def _bpe_change(given: dict[str, Any], stored: dict[str, Any]) -> list[str]:
    """Other tokenizers are compared by fingerprint. A new `bpe:N` would first have to be trained."""
    name = given.get("tokenizer")
    if name and name.startswith("bpe:") and name != stored["tokenizer"]:
        return [f"tokenizer was {_format(stored['tokenizer'])} and is now {name}"]
    return []


def _format(value: Any) -> str:
    return "not given" if value is None else json.dumps(value).strip('"')
