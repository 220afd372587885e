"""The folder that `clean` writes.

    part-00000.parquet   the corpus
    _removed/            the removed documents and lines
    _report.html
    _clean.json          the summary, which is written last: without it the corpus is not whole

Readers of Parquet folders, such as pyarrow's and Spark's, pass over names with an underscore. The work in progress is a
hidden draft, named after the input and the settings. Each rank holds a lock in it, and the last to leave deletes it.
"""

import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kilnlm.runtime import ownership
from kilnlm.runtime.errors import UserError
from kilnlm.runtime.files import (
    UNFINISHED,
    check_version,
    move_file,
    read_json,
    remove_file,
    remove_if_empty,
    remove_unfinished,
    write_json,
    write_text,
)
from kilnlm.runtime.locks import Lock, locked
from kilnlm.runtime.system.file_system import refuse_long_path

FORMAT_VERSION = 1


class CorpusFolder:
    def __init__(self, path: Path, fingerprint: str) -> None:
        self.path = path
        self.work = path / f".work.{fingerprint[:8]}{UNFINISHED}"
        self._fingerprint = fingerprint
        self._summary_path = path / ownership.CORPUS_SUMMARY

    def summary(self) -> dict[str, Any]:
        summary = read_json(self._summary_path)
        check_version(summary.get("format_version"), FORMAT_VERSION, self._summary_path)
        return summary

    def _is_finished(self) -> bool:
        return self._summary_path.exists() and self.summary().get("fingerprint") == self._fingerprint

    @contextmanager
    def in_use(self, overwrite: bool) -> Iterator[bool]:
        """Yields whether there is work to do."""
        self._claim()
        with locked(self.path / ownership.CORPUS_LOCK):
            if overwrite and self._is_finished() and not self.work.exists():
                remove_file(self._summary_path)
            is_finished = self._is_finished() and self._has_all_parts()
            if self._summary_path.exists() and not (self._is_finished() or overwrite or self.work.exists()):
                raise UserError(
                    f"{self.path} holds a corpus that was cleaned from other files or with other settings. Give --to "
                    "another folder, or replace it with --overwrite: a run on the old corpus then cannot resume."
                )
            if not self.work.exists():
                for lock in self._held_locks():
                    raise UserError(
                        f"Another kilnlm clean is writing to {self.path}. Wait for it, or give --to another folder."
                        + lock.way_out()
                    )
                remove_unfinished(self.path)
                self.work.mkdir()
            (self.path / ownership.CORPUS_MARKER).touch()
            user = Lock(self.work / f"user-{uuid.uuid4().hex}.lock")
            user.acquire()
        try:
            yield not is_finished
        finally:
            with locked(self.path / ownership.CORPUS_LOCK):
                user.release()
                remove_file(user.path)
                if self._is_finished() and self._has_all_parts() and not self._held_locks():
                    remove_unfinished(self.path)

    def _has_all_parts(self) -> bool:
        parts = {self.path / name: size for name, size in self.summary()["files"].items()}
        return all(part.exists() and part.stat().st_size == size for part, size in parts.items())

    def _claim(self) -> None:
        refuse_long_path(self.path, "--to")
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"{self.path} is a file. Give --to a new or an empty folder.")
        self.path.mkdir(parents=True, exist_ok=True)
        # Listed before the marker is looked for: another rank writes that first.
        others = [child for child in self.path.iterdir() if not child.name.startswith(".")]
        if others and not ownership.is_corpus(self.path):
            raise UserError(
                f"{self.path} holds {min(others).name}, and is no corpus of kilnlm clean. Give --to a new or an empty "
                "folder."
            )

    def _held_locks(self) -> list[Lock]:
        held = []
        for lock in map(Lock, self.path.glob(f".work.*{UNFINISHED}/user-*.lock")):
            if lock.acquire():
                lock.release()
            else:
                held.append(lock)
        return held

    def remove_earlier_corpus(self) -> None:
        remove_file(self._summary_path)
        for path in (*self.path.glob("part-*"), *self.path.glob(f"{ownership.CORPUS_REMOVED}/*")):
            remove_file(path)
        remove_if_empty(self.path / ownership.CORPUS_REMOVED)

    def publish(self, parts: Path, summary: dict[str, Any], report: str) -> None:
        for part in sorted((*parts.glob("part-*"), *parts.glob(f"{ownership.CORPUS_REMOVED}/[!.]*"))):
            target = self.path / part.relative_to(parts)
            target.parent.mkdir(exist_ok=True)
            move_file(part, target)
        summary = summary | {"files": {name: (self.path / name).stat().st_size for name in summary["files"]}}
        write_text(self.path / ownership.CORPUS_REPORT, report)
        write_json(
            self._summary_path, {"format_version": FORMAT_VERSION, "fingerprint": self._fingerprint} | summary
        )
