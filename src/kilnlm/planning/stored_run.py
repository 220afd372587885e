"""The run that a command finds in its folder: its config, its command, its tokenizer and the digests of its data."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kilnlm.config.data import DataConfig, Source
from kilnlm.config.schema import Config, kind_of
from kilnlm.config.yaml_files import read_stored_config
from kilnlm.data.corpus import resolve_tokenizer
from kilnlm.data.digest_labels import TOKENIZER_LABEL
from kilnlm.data.readers.discovery import list_files
from kilnlm.data.readers.hf_datasets import is_hub_source
from kilnlm.data.readers.reader_messages import abbreviate
from kilnlm.runs.checkpoints import TENSOR_KINDS
from kilnlm.runs.folder import RunFolder, RunRecord
from kilnlm.runs.logs import Row
from kilnlm.runtime.errors import UserError
from kilnlm.tokenizers import Tokenizer, has_tokenizer, load_tokenizer
from kilnlm.tokenizers.loading import is_source_of

# These apply to one command, so a resume does not inherit them.
ONE_COMMAND_KEYS = ("train.time_limit", "train.stop_at_step")


def stored_command(run: RunFolder) -> dict[str, Any]:
    """The keys that the user gave. One that may change and was edited in `config.yaml` has its value from there."""
    record = run.record()
    given = {key: value for key, value in record.given.items() if key not in ONE_COMMAND_KEYS}
    try:
        Config(**given)
    except UserError as error:
        raise run.damaged_record(f"has no valid 'given' ({error})") from None
    now, saved_file = run.config().values(), run.saved_config_file()
    before = read_stored_config(saved_file).values() if saved_file else now
    before = before | record.hardware_keys
    # An edit of any other key counts without being given.
    overridden = [key for key in now if kind_of(key) == "hardware" or given.get(key) not in (None, "auto")]
    return given | {
        key: now[key] for key in overridden if kind_of(key) != "identity" and now[key] != before.get(key)
    }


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
        """The run's own copy, unless the command names another tokenizer. A local original must not have changed."""
        own_copy = self._own_tokenizer() if name == self.config.tokenizer else None
        tokenizer = own_copy or resolve_tokenizer(name, data)
        original = Path(name)
        has_original = original.is_absolute() and (original.is_file() or has_tokenizer(original))
        if not self._is_the_runs(tokenizer) or (
            own_copy and has_original and not is_source_of(original, own_copy)
        ):
            self.refuse([f"the tokenizer ({name}) has changed"])
        return tokenizer

    def _own_tokenizer(self) -> Tokenizer | None:
        """From `tokenizer/`, or where that is damaged from a checkpoint."""
        checkpoint = self.folder.newest_checkpoint(skip=TENSOR_KINDS)
        for folder in (self.folder.tokenizer, checkpoint.path if checkpoint else self.folder.model):
            with suppress(UserError):
                tokenizer = load_tokenizer(str(folder)) if has_tokenizer(folder) else None
                if tokenizer and self._is_the_runs(tokenizer):
                    return tokenizer
        return None

    def _is_the_runs(self, tokenizer: Tokenizer) -> bool:
        return tokenizer.fingerprint == self.record.content.get(TOKENIZER_LABEL)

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
        sources = (*self.config.data.train, *self.config.data.val)
        if differences and (newer := self._files_written_since(sources)):
            differences.append(f"these files are newer than the run: {abbreviate(newer)}")
        if not self.record.hub_listings and any(is_hub_source(source.path) for source in sources):
            self.refuse(differences, " --data.revision COMMIT (the Hub data set's commit when the run began)")
        self.refuse(differences)

    def _files_written_since(self, sources: Iterable[Source]) -> list[Path]:
        since = self.folder.config_file.stat().st_mtime
        files: list[Path] = []
        for source in sources:
            with suppress(UserError):  # it is gone, or not local
                files += list_files(source.path, self.config.data.pipeline_version)
        return [file for file in files if file.stat().st_mtime > since]

    def refuse(self, differences: list[str], options: str = "") -> None:
        if differences:
            raise UserError(
                f"{self.folder.path} holds a different run: {'; '.join(differences)}. Choose another --out, or "
                f"resume that run as it was set up: {self.folder.resume_command()}{options}"
            )
