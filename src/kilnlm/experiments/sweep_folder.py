"""A sweep's folder. Its `sweep.json` has each run's keys, so that a later grid finds the runs that it shares."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from kilnlm.config.schema import Config, kind_of
from kilnlm.reporting.run_comparison import describe_setting, short_value
from kilnlm.runs.folder import RunFolder
from kilnlm.runtime.errors import UserError
from kilnlm.runtime.files import check_version, read_json, write_json
from kilnlm.runtime.locks import locked
from kilnlm.runtime.ownership import SWEEP_LOCK, SWEEP_LOGS, SWEEP_RECORD, is_run, is_sweep

FORMAT_VERSION = 1
_MAX_NAME_CHARS = 60
# A resume may change these, but they change a run's score.
_SCORE_KEYS = ("train.precision", "eval.max_tokens", "checkpoint.export")
_UNSAFE_IN_A_NAME = re.compile(r"[^A-Za-z0-9_.,=+-]")


@dataclass
class SweepRecord:
    varied: list[str] = field(default_factory=list)
    """By any command so far."""
    shared: dict[str, Any] = field(default_factory=dict)
    """Derived keys that were chosen once for all runs, so that their losses compare."""
    runs: dict[str, dict[str, Any]] = field(default_factory=dict)
    """By the name of its folder: the keys that the user gave each."""
    sources: dict[str, str] = field(default_factory=dict)
    """By its path, a digest of each local source."""


class SweepFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.record_file = self.path / SWEEP_RECORD
        self.logs = self.path / SWEEP_LOGS
        self.report = self.path / "report.html"

    def run(self, name: str) -> RunFolder:
        return RunFolder(self.path / name)

    def log_of(self, run: RunFolder) -> Path:
        return self.logs / f"{run.path.name}.log"

    def record(self) -> SweepRecord:
        """Empty for a new sweep. Refuses a folder in which a sweep would write over something else."""
        if is_run(self.path):
            raise UserError(f"{self.path} is a run. Give the sweep another --out.")
        if not is_sweep(self.path):
            if os.path.lexists(self.path) and not self.path.is_dir():
                raise UserError(f"{self.path} is a file. Give the sweep another --out.")
            for taken in filter(os.path.lexists, (self.record_file, self.logs)):
                raise UserError(
                    f"{self.path} holds {taken.name}, but no {SWEEP_RECORD} that can be read. Restore that, or choose "
                    "another --out."
                )
            return SweepRecord()
        stored = read_json(self.record_file)
        check_version(stored.get("format_version"), FORMAT_VERSION, self.record_file)
        with suppress(ValidationError):
            record = TypeAdapter(SweepRecord).validate_python(stored)
            if not any(_UNSAFE_IN_A_NAME.search(name) or name.startswith(".") for name in record.runs):
                return record
        raise UserError(f"{self.record_file} is damaged. Restore it, or choose another --out.")

    @contextmanager
    def editing_record(self) -> Iterator[SweepRecord]:
        """The tasks of a Slurm array take turns."""
        self.path.mkdir(parents=True, exist_ok=True)
        with locked(self.path / SWEEP_LOCK):
            record = self.record()
            yield record
            write_json(self.record_file, {"format_version": FORMAT_VERSION, **asdict(record)})

    def refuse_other_sweep(self, record: SweepRecord, given: dict[str, Any], varied: list[str]) -> None:
        """A key that no command has varied must stay as it was."""
        if not record.runs:
            return
        name, before = next(iter(record.runs.items()))
        for key, (old, new) in self._differences(name, before, given, []).items():
            if key not in (*varied, *record.varied, "seed"):
                compare = (
                    "" if key == "data.val" else f", or to compare the two give both to --vary {key}=..."
                )
                raise UserError(
                    f"{self.path} holds a different sweep: {key} was {_format(old)} and is now {_format(new)}. "
                    f"Choose another --out{compare or '.'}"
                )

    def find_run(self, record: SweepRecord, given: dict[str, Any], varied: list[str]) -> str | None:
        alike = (name for name, old in record.runs.items() if not self._differences(name, old, given, varied))
        return next(alike, None)

    def add_run(self, record: SweepRecord, given: dict[str, Any], setting: dict[str, Any]) -> str:
        stem = _UNSAFE_IN_A_NAME.sub("_", describe_setting(setting).replace(" ", ","))[
            :_MAX_NAME_CHARS
        ].strip(".,")
        taken = {name.lower() for name in record.runs}  # as on a Mac's or Windows' disk
        name, number = stem, 1
        while name.lower() in taken or os.path.lexists(self.path / name):
            number += 1
            name = f"{stem}-{number}"
        record.runs[name] = given
        return name

    def _differences(
        self, name: str, old: dict[str, Any], new: dict[str, Any], varied: list[str]
    ) -> dict[str, tuple[Any, Any]]:
        """A key that the old run was not given counts as the same, where it has that value by default or by a rule."""
        differences = {}
        for key in sorted(old.keys() | new.keys()):
            before, now = old.get(key), new.get(key)
            if before == now or not (
                key in (*varied, *_SCORE_KEYS) or kind_of(key) in ("identity", "content")
            ):
                continue
            if key not in old and self._resolved(name).get(key) == now:
                continue
            if key in new or Config().values().get(key) != before:
                differences[key] = (before, now)
        return differences

    def _resolved(self, name: str) -> dict[str, Any]:
        run = self.run(name)
        return (run.config() if run.exists() else Config()).values()


def _format(value: Any) -> str:
    if isinstance(value, list) and value and isinstance(value[0], dict):
        return ", ".join(str(source.get("path")) for source in value)
    return "not given" if value is None else value if isinstance(value, str) else short_value(value)
