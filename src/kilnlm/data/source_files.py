"""The files of each source, and what is known of the data before it is read."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path, PurePath

from kilnlm.config.data import LAST_VERSION_WITHOUT_CHAT, DataConfig, ReadOptions, Source
from kilnlm.data.readers.discovery import find_inputs
from kilnlm.data.readers.file_input import FileInput
from kilnlm.data.readers.listing_scope import once_in_scope
from kilnlm.data.readers.reading_checks import check_reading
from kilnlm.data.readers.records import Input
from kilnlm.data.readers.synthetic import CopyPaste, is_copy_paste
from kilnlm.data.store.token_files import find_token_files
from kilnlm.data.store.token_formats import TokenFormat
from kilnlm.data.store.validation_split import SplitRule, effective_val_fraction

# Typical of English text. They are for estimates only.
BYTES_PER_TOKEN = 4
_COMPRESSION_RATIOS = {".gz": 3.0, ".zst": 3.2, ".zstd": 3.2, ".bz2": 3.8, ".xz": 4.0, ".parquet": 1.8}


@dataclass(frozen=True)
class SourceFiles:
    """A source has either token files, which are read in place, or inputs, which go through the cache."""

    name: str
    """Unique among the training sources, or among the validation sources."""
    options: Source
    token_files: dict[Path, TokenFormat]
    inputs: list[Input]

    @property
    def is_text(self) -> bool:
        """Judged by the first input."""
        if not self.inputs or isinstance(self.inputs[0], CopyPaste):
            return False
        first = self.inputs[0]
        return not isinstance(first, FileInput) or first.is_text

    @property
    def has_conversations(self) -> bool:
        """Judged by the first input that is not empty."""
        first = next((file for file in self.inputs if file.size), None)
        return isinstance(first, FileInput) and first.has_conversations

    def estimate_text_bytes(self) -> int:
        """Uncompressed; for token files, the text that they stand for."""
        if self.token_files:
            itemsize = 4 if self.options.token_dtype == "uint32" else 2
            return sum(path.stat().st_size for path in self.token_files) * BYTES_PER_TOKEN // itemsize
        return int(
            sum(file.size * _COMPRESSION_RATIOS.get(PurePath(file.name).suffix, 1) for file in self.inputs)
        )

    def changed_read_options(self) -> dict[str, object]:
        """Those not at their defaults, so that adding an option changes no cache key and no digest.

        The version counts only where it may change the documents, so that the versions share other entries.
        """
        names = ReadOptions.model_fields.keys() - {"pipeline_version"}
        options = self.options.model_dump(include=names, exclude_defaults=True)
        if any(isinstance(file, FileInput) and file.may_differ_from_first_version for file in self.inputs):
            options["pipeline_version"] = min(self.options.pipeline_version, LAST_VERSION_WITHOUT_CHAT)
        return options


def find_source_files(data: DataConfig, *, validation: bool) -> list[SourceFiles]:
    """Of the training sources, or of the validation sources."""
    sources = [data.with_inherited_options(source) for source in (data.val if validation else data.train)]
    found = []
    for source, name in zip(sources, _unique_names(sources), strict=True):
        key = ("files", name, repr(source), validation)  # a source given twice is read by two threads
        token_files, inputs = once_in_scope(key, partial(_find_files, source, validation))
        found.append(SourceFiles(name, source, token_files, inputs))
    return found


def val_fraction_of(source: SourceFiles, data: DataConfig) -> float:
    """Plain validation text says nothing of the replies, so beside it conversations are still held out."""
    if source.has_conversations and not any(
        val.has_conversations for val in find_source_files(data, validation=True)
    ):
        return data.val_fraction if data.chat_val_fraction is None else data.chat_val_fraction
    return effective_val_fraction(data)


def split_rule_of(source: SourceFiles, data: DataConfig, layout: str | None) -> SplitRule:
    whole_documents = layout == "rows" or source.has_conversations
    return SplitRule(val_fraction_of(source, data), whole_documents, data.pipeline_version)


def _find_files(source: Source, validation: bool) -> tuple[dict[Path, TokenFormat], list[Input]]:
    if is_copy_paste(source.path):
        return {}, [CopyPaste(source.path, validation=validation)]
    token_files = find_token_files(source, validation=validation)
    if token_files:
        return token_files, []
    inputs = find_inputs(source, validation=validation)
    # A Hub data set is judged by its first file. A resume has judged it, and may have to do without the Hub.
    for first in inputs[:1]:
        if isinstance(first, FileInput) and not first.is_local and not first.has_stored_kind:
            check_reading([first], source)
    return {}, inputs


def _unique_names(sources: list[Source]) -> list[str]:
    names = [source.name or PurePath(source.path).name or source.path for source in sources]
    return [name if names.count(name) == 1 else f"{name} ({number})" for number, name in enumerate(names, 1)]


@dataclass(frozen=True)
class Survey:
    """What planning needs to know before anything is tokenized."""

    text_bytes: int
    """A rough estimate of the training text."""
    needs_tokenizer: bool
    """False when all training sources are pre-tokenized."""
    all_token_files: bool
    """All training sources are token files, which cost nothing to open."""
    synthetic_documents: int | None
    """The number of training documents, where all training sources are synthetic."""
    has_conversations: bool = False
    """In any training source."""
    bytes_of_split_conversations: int = 0
    """Of the sources of conversations that have a validation split."""


def survey(data: DataConfig) -> Survey:
    """A quick look at the sources, which also finds those that are missing or unreadable."""
    train = find_source_files(data, validation=False)
    val = find_source_files(data, validation=True)
    synthetic_rows = [file.rows for source in train for file in source.inputs if isinstance(file, CopyPaste)]
    return Survey(
        text_bytes=sum(source.estimate_text_bytes() for source in train),
        needs_tokenizer=any(source.is_text for source in train or val),
        all_token_files=all(source.token_files for source in train),
        synthetic_documents=sum(synthetic_rows) if len(synthetic_rows) == len(train) else None,
        has_conversations=any(source.has_conversations for source in train),
        bytes_of_split_conversations=sum(
            one.estimate_text_bytes() for one in train if one.has_conversations and val_fraction_of(one, data)
        ),
    )
