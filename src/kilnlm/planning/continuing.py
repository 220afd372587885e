"""Whether a command is the run that its folder holds, and what it inherits from that run."""

import json
from typing import Any

from kilnlm.config.schema import Config, kind_of
from kilnlm.runs.folder import Record, RunFolder
from kilnlm.runtime.errors import UserError


def _shown(value: Any) -> str:
    return "not given" if value is None else json.dumps(value).strip('"')


def refuse_another_run(run: RunFolder, differences: list[str]) -> None:
    if differences:
        raise UserError(
            f"{run.path} holds a different run: {'; '.join(differences)}. Choose another --out, or go on with "
            f"that run as it was set up: {run.resume_command()}"
        )


def inherited_keys(run: RunFolder, config: Config, hardware: dict[str, Any]) -> dict[str, Any]:
    """The stored keys with the command's laid over them. Refuses a change to the run's identity."""
    record, stored, given, defaults = run.record(), run.config().values(), config.given(), config.values()
    differences = []
    for key in sorted(given.keys() | record.given.keys()):
        now, resolved = given.get(key, defaults.get(key)), stored.get(key, defaults.get(key))
        if (
            kind_of(key) == "identity"
            and now not in (resolved, record.given.get(key, resolved))
            and (now is not None or record.given.get(key) is not None)
        ):
            differences.append(f"{key} was {_shown(resolved)} and is now {_shown(now)}")
    if given.get("tokenizer") == record.given.get("tokenizer"):
        given.pop("tokenizer", None)  # on a branch, the stored one is its origin's copy
    if str(given.get("tokenizer")).startswith("bpe:") and given["tokenizer"] != stored.get("tokenizer"):
        differences.append(f"tokenizer was {_shown(stored.get('tokenizer'))} and is now {given['tokenizer']}")
    refuse_another_run(run, differences)

    # A hardware key stays while the hardware does, and whatever it was chosen beside.
    def changed(key: str) -> bool:
        return kind_of(key) == "hardware" and given.get(key) != record.given.get(key)

    same = record.hardware == hardware and not any(map(changed, {*given, *record.given}))
    open_again = {key for key in stored if kind_of(key) == "hardware" and not same}
    open_again -= {"train.recompute"} - record.given.keys()  # a branch inherits it, and nothing derives it
    kept = {key: value for key, value in stored.items() if key not in open_again}
    kept |= {"train.time_limit": None, "train.stop_at_step": None, "model.trust_remote_code": False}
    kept |= {"data.val": []} if "data.val" in record.given else {}
    return kept | {
        key: value
        for key, value in given.items()
        if kind_of(key) != "identity" and value not in (None, "auto")
    }


def content_differences(record: Record, content: dict[str, str]) -> list[str]:
    def what_happened(label: str) -> str:
        return (
            "is new" if label not in record.content else "is gone" if label not in content else "has changed"
        )

    labels = sorted(record.content.keys() | content.keys())
    return [
        f"{label} {what_happened(label)}"
        for label in labels
        if record.content.get(label) != content.get(label)
    ]
