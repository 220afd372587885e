"""A run's folder: what it holds, and the lock that keeps a second job out."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from kilnlm.config.schema import LENGTH_KEYS, Config
from kilnlm.config.yaml_files import read_stored_config, write_config
from kilnlm.data.readers.hub_pins import HubListing
from kilnlm.runs.checkpoints import TENSOR_KINDS, Checkpoint, list_checkpoints
from kilnlm.runs.logs import JsonLines, Row
from kilnlm.runtime.accelerators.gpu_specs import Rating
from kilnlm.runtime.errors import Stopped, UserError, first_line
from kilnlm.runtime.files import (
    check_version,
    read_json,
    remove_file,
    remove_if_empty,
    remove_unfinished,
    write_json,
)
from kilnlm.runtime.locks import Lock
from kilnlm.runtime.ownership import RUN_LOCK, RUN_MARKER, RUN_NAMES, has_run_record
from kilnlm.runtime.system.file_system import refuse_long_path, supports_flock
from kilnlm.runtime.system.terminal import quote

FORMAT_VERSION = 1
# Those that a resume acts on.
_EVENT_FIELDS: dict[str, dict[str, type]] = {
    "rollback": {"to_step": int, "to_position": int},
    "out_of_memory": {"micro_batch_size": int, "hardware": dict},
    "fallback": {"keys": dict, "setup": dict},
    "stop": {"reason": str, "launches": list},
    "wandb": {"id": str},
}
_LOCK_WAIT_SECONDS = 2  # the ranks of a job that was just killed may need a moment to exit


@dataclass
class RunRecord:
    """`run.json`: how `config.yaml` came about, and what it was trained on."""

    given: dict[str, Any]
    """The keys that the user set."""
    content: dict[str, str]
    """Digests of the data and the tokenizer."""
    hardware: dict[str, Any]
    reasons: dict[str, str] = field(default_factory=dict)
    """Why each derived key has its value."""
    data: dict[str, Any] = field(default_factory=dict)
    """Statistics of the data, with those of each source under `sources`."""
    parameters: int = 0
    notices: list[dict[str, str]] = field(default_factory=list)
    """The `level` and the `text` of each notice about the input."""
    hardware_keys: dict[str, Any] = field(default_factory=dict)
    """As they were written to `config.yaml`, which tells an edit of one from a new choice."""
    hub_listings: dict[str, HubListing] = field(default_factory=dict)
    """The commit and the files of each Hub source, as they were when the run began."""
    rating: Rating | None = None
    """Of each GPU: what `mfu` is a fraction of."""
    python: dict[str, Any] = field(default_factory=dict)
    """What tells again the callbacks, the schedule and the model that the run was given from Python."""


_RECORD_TYPE = TypeAdapter(RunRecord)


def _is_valid_event(event: Row) -> bool:
    kind = event.get("event")
    if not isinstance(kind, str) or not isinstance(event.get("position", 0), int):
        return False
    return all(isinstance(event.get(key), type_) for key, type_ in _EVENT_FIELDS.get(kind, {}).items())


class RunFolder:
    """The paths and logs of a run. Making one touches no file."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config_file = self.path / "config.yaml"
        self.record_file = self.path / "run.json"
        self.checkpoints = self.path / "checkpoints"
        self.tokenizer = self.path / "tokenizer"
        self.model_code = self.path / "model_code"
        self.model = self.path / "model"
        self.results = self.path / "results.json"
        self.report = self.path / "report.html"
        self.metrics = JsonLines(self.path / "metrics.jsonl")
        self.events = JsonLines(self.path / "events.jsonl", _is_valid_event)
        self.samples = JsonLines(self.path / "samples.jsonl")

    def exists(self) -> bool:
        return self.config_file.is_file() and self.record_file.is_file()

    def existing(self) -> "RunFolder":
        """Itself, or an error if the folder holds no run."""
        if self.exists():
            return self
        if not self.saved_config_file():
            raise UserError(
                f"{self.path} is not a run: it lacks config.yaml or run.json. Name a run's --out folder."
            )
        if not self.record_file.is_file():
            raise self.damaged_record("is missing")
        raise UserError(f"{self.config_file} is missing.{self.restore_config_advice()}")

    def resume_command(self) -> str:
        return f"kilnlm resume {quote(str(self.path))}"

    def config(self) -> Config:
        try:
            return read_stored_config(self.config_file)
        except UserError as error:
            where = "" if str(self.config_file) in str(error) else f"{self.config_file}: "
            raise UserError(f"{where}{error}{self.restore_config_advice()}") from None

    def record(self) -> RunRecord:
        try:
            stored = read_json(self.record_file)
        except UserError:
            raise self.damaged_record("cannot be read as JSON") from None
        version = stored.get("format_version")
        if not isinstance(version, int) or version < 1:
            raise self.damaged_record("has no valid format_version")
        check_version(version, FORMAT_VERSION, self.record_file)
        try:
            return _RECORD_TYPE.validate_python(stored)
        except ValidationError as error:
            raise self.damaged_record(f"has no valid {error.errors()[0]['loc'][0]!r}") from None

    def readable_record(self) -> RunRecord | None:
        """For a checkpoint's sake, which is whole without its run."""
        try:
            return self.record()
        except UserError:
            return None

    def write(self, config: Config, record: RunRecord) -> None:
        self.write_record(record)
        write_config(self.config_file, config)

    def write_record(self, record: RunRecord) -> None:
        write_json(self.record_file, {"format_version": FORMAT_VERSION, **asdict(record)})

    def log_event(self, event: str, step: int, **details: Any) -> None:
        """Append to `events.jsonl`, durably: a resume acts on the rollbacks recorded there."""
        self.events.append({"event": event, "step": step, "time": round(time.time(), 3), **details})
        self.events.flush()

    def log_failure(self, error: Exception) -> None:
        """For `kilnlm status`. A stop is no failure, and a job that is killed records nothing."""
        if not isinstance(error, Stopped):
            with suppress(OSError):
                self.log_event("error", self.metrics.last().get("step", 0), message=first_line(error))

    def events_of(self, kind: str) -> list[Row]:
        return [event for event in self.events if event.get("event") == kind]

    def newest_checkpoint(self, *, skip: str | tuple[str, ...] = ()) -> Checkpoint | None:
        """The newest intact one. Files whose names begin with one of `skip` are not checked."""
        newest_first = reversed(list_checkpoints(self.checkpoints))
        return next((saved for saved in newest_first if not saved.find_damage(skip=skip)), None)

    def saved_config_file(self) -> Path | None:
        """`config.yaml` as the last checkpoint has it, where no edit or damage has reached it."""
        checkpoint = self.newest_checkpoint(skip=TENSOR_KINDS)
        return checkpoint.path / self.config_file.name if checkpoint else None

    def restore_config_advice(self) -> str:
        saved = self.saved_config_file()
        return f" To resume the run as it was, copy {saved} to {self.config_file}." if saved else ""

    def damaged_record(self, problem: str) -> UserError:
        checkpoint = self.newest_checkpoint(skip=TENSOR_KINDS)
        if checkpoint is None:
            return UserError(f"{self.path} is not a kilnlm run: run.json {problem}. Name another folder.")
        if checkpoint.is_final():
            return UserError(
                f"{self.record_file} {problem}. The run has finished, so restore that file, or name "
                f"{checkpoint.path} or {self.model} in place of the run."
            )
        stored = read_stored_config(checkpoint.path / self.config_file.name).values()
        length = next(f"--{key} {stored[key]}" for key in LENGTH_KEYS if stored[key])
        return UserError(
            f"{self.record_file} {problem}. Restore it, or go on from the last checkpoint: "
            f"kilnlm train --from {quote(str(checkpoint.path))} {length} --out NEW"
        )

    def _refuse_foreign_folder(self) -> None:
        """A run writes over some names, so the folder must hold none of them, or be provably a run."""
        found = [name for name in RUN_NAMES if os.path.lexists(self.path / name)]
        has_record = has_run_record(self.path)
        if has_record and found == [self.record_file.name]:  # killed between its first two files
            return
        if has_record or list_checkpoints(self.checkpoints):
            self.existing().record()
            return
        lock = self.path / RUN_LOCK
        if lock.is_file() and lock.stat().st_size and supports_flock(self.path):  # ours is empty then
            found.append(RUN_LOCK)
        if found:
            raise UserError(
                f"{self.path} is not a kilnlm run, yet holds {', '.join(found)}. Choose another --out."
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder for one job, and clear away the drafts that a killed job left."""
        refuse_long_path(self.path, "--out")
        is_new = not self.path.exists()
        had_lock_file = os.path.lexists(self.path / RUN_LOCK)
        marker = self.path / RUN_MARKER
        try:
            self._refuse_foreign_folder()
            self.path.resolve().mkdir(
                parents=True, exist_ok=True
            )  # it may be a link to a folder yet to be made
            lock = Lock(self.path / RUN_LOCK)
            if not lock.acquire(_LOCK_WAIT_SECONDS):
                raise UserError(
                    f"Another job is using {self.path}. Stop it first, or choose another --out.{lock.way_out()}"
                )
            if not self.exists():
                marker.touch()
        except OSError as error:
            raise UserError(f"Cannot write to {self.path}: {error.strerror}. Choose another --out.") from None
        try:
            for folder in (self.path, self.checkpoints, self.model):
                remove_unfinished(folder)
            yield
        finally:
            # A job that was refused before it wrote anything leaves nothing behind.
            if not self.record_file.exists() and not had_lock_file:
                lock.remove_file()
            remove_file(marker)
            lock.release()
            if is_new:
                remove_if_empty(self.path)
