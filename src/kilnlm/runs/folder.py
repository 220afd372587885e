"""A run's folder: what it holds, and the lock that keeps a second job out."""

import shlex
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from kilnlm.config.schema import Config
from kilnlm.config.yaml_files import read_stored_config, write_config
from kilnlm.runs.logs import JsonLines, Row
from kilnlm.runtime.errors import UserError
from kilnlm.runtime.files import check_version, read_json, remove_unfinished, write_json

FORMAT_VERSION = 1
_LOCK_FILE = ".lock"
_LOCK_WAIT_SECONDS = 2  # the ranks of a job that was just killed may need a moment to exit


@dataclass
class RunRecord:
    """`run.json`: how `config.yaml` came about, and what it was trained on."""

    given: dict[str, Any]
    """The keys that the user set."""
    reasons: dict[str, str] = field(default_factory=dict)
    """Why each derived key has its value."""
    content: dict[str, str] = field(default_factory=dict)
    """Digests of the data and the tokenizer."""
    hardware: dict[str, Any] = field(default_factory=dict)
    data: dict[str, Any] = field(default_factory=dict)
    """Statistics of the data, with those of each source under `sources`."""
    parameters: int = 0
    notices: list[dict[str, str]] = field(default_factory=list)
    """The `level` and the `text` of each notice about the input."""


class RunFolder:
    """The paths and logs of a run. Making one touches no file."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path).expanduser()
        self.config_file = self.path / "config.yaml"
        self.record_file = self.path / "run.json"
        self.checkpoints = self.path / "checkpoints"
        self.tokenizer = self.path / "tokenizer"
        self.model = self.path / "model"
        self.report = self.path / "report.html"
        self.metrics = JsonLines(self.path / "metrics.jsonl")
        self.events = JsonLines(self.path / "events.jsonl")
        self.samples = JsonLines(self.path / "samples.jsonl")

    def exists(self) -> bool:
        return self.config_file.is_file() and self.record_file.is_file()

    def existing(self) -> "RunFolder":
        """Itself, or an error if the folder holds no run."""
        if not self.exists():
            raise UserError(
                f"{self.path} is not a run: it lacks config.yaml or run.json. Name a run's --out folder."
            )
        return self

    def resume_command(self) -> str:
        return f"kilnlm resume {shlex.quote(str(self.path))}"

    def config(self) -> Config:
        return read_stored_config(self.config_file)

    def record(self) -> RunRecord:
        stored = read_json(self.record_file)
        check_version(stored.get("format_version"), FORMAT_VERSION, self.record_file)
        return RunRecord(**{key.name: stored[key.name] for key in fields(RunRecord) if key.name in stored})

    def write(self, config: Config, record: RunRecord) -> None:
        write_json(self.record_file, {"format_version": FORMAT_VERSION, **asdict(record)})
        write_config(self.config_file, config)

    def log_event(self, event: str, step: int, **details: Any) -> None:
        """Append to `events.jsonl`, durably: a resume acts on the rollbacks recorded there."""
        self.events.append({"event": event, "step": step, "time": round(time.time(), 3), **details})
        self.events.flush()

    def events_of(self, kind: str) -> list[Row]:
        return [event for event in self.events if event.get("event") == kind]

    def _refuse_foreign_files(self) -> None:
        """A run writes over these names and deletes within them, so they must be its own."""
        if self.record_file.exists():
            return
        reserved = (
            self.config_file,
            self.checkpoints,
            self.tokenizer,
            self.model,
            self.metrics.path,
            self.events.path,
        )
        found = [path.name for path in reserved if path.exists()]
        if found:
            raise UserError(
                f"{self.path} is not a kilnlm run, yet holds {', '.join(found)}. Choose another --out."
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder for one job, and clear away the drafts that a killed job left."""
        self._refuse_foreign_files()
        is_new = not self.path.exists()
        lock = FileLock(self.path / _LOCK_FILE, timeout=_LOCK_WAIT_SECONDS)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise UserError(
                f"Another job is using {self.path}. Stop it first, or choose another --out."
            ) from None
        except OSError as error:
            raise UserError(f"Cannot write to {self.path}: {error.strerror}. Choose another --out.") from None
        try:
            remove_unfinished(self.path)
            remove_unfinished(self.checkpoints)
            yield
        finally:
            # A job that was refused before it wrote anything leaves no folder.
            if is_new and all(path.name == _LOCK_FILE for path in self.path.iterdir()):
                (self.path / _LOCK_FILE).unlink(missing_ok=True)
                self.path.rmdir()
            lock.release()
