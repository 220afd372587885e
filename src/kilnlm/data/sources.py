"""Where each source's data lies, and what is known of it before it is read."""

from dataclasses import dataclass
from pathlib import Path, PurePath

from kilnlm.config.data import DataConfig, ReadOptions, Source
from kilnlm.data.readers import IDS, CopyPaste, FileInput, Input, find_inputs, is_copy_paste
from kilnlm.data.store.token_files import find_token_files
from kilnlm.data.store.token_formats import Format

# Typical of English text. They serve estimates only, and never what a run sees.
BYTES_A_TOKEN = 4
_EXPANSION = {".gz": 3.0, ".zst": 3.2, ".zstd": 3.2, ".bz2": 3.8, ".xz": 4.0, ".parquet": 1.8}


@dataclass(frozen=True)
class Located:
    """A source with either token files or inputs."""

    name: str
    options: Source
    token_files: dict[Path, Format]
    inputs: list[Input]

    @property
    def is_text(self) -> bool:
        first = next(iter(self.inputs), None)
        field = first.layout().field if isinstance(first, FileInput) else None
        return not isinstance(first, CopyPaste | None) and (field is None or field.name != IDS)

    @property
    def text_bytes(self) -> int | None:
        """A rough estimate; for token files, of the text that they stand for."""
        if self.token_files:
            width = 4 if self.options.token_dtype == "uint32" else 2
            return sum(path.stat().st_size for path in self.token_files) * BYTES_A_TOKEN // width
        if any(one.size is None for one in self.inputs):
            return None
        return int(sum((one.size or 0) * _EXPANSION.get(PurePath(one.name).suffix, 1) for one in self.inputs))

    def reading(self) -> dict[str, object]:
        """The reading options that are not at their defaults, so that a new option changes no stored key."""
        return self.options.model_dump(include=set(ReadOptions.model_fields), exclude_defaults=True)


def locate(data: DataConfig, *, validation: bool) -> list[Located]:
    sources = [data.filled(source) for source in (data.val if validation else data.train)]
    names = [source.name or PurePath(source.path).name or source.path for source in sources]
    located = []
    for number, (source, name) in enumerate(zip(sources, names, strict=True), 1):
        token_files: dict[Path, Format] = {}
        if is_copy_paste(source.path):
            inputs: list[Input] = [CopyPaste(source.path, validation=validation)]
        else:
            token_files = find_token_files(source, validation=validation)
            inputs = [] if token_files else find_inputs(source, validation=validation)
        located.append(
            Located(name if names.count(name) == 1 else f"{name} ({number})", source, token_files, inputs)
        )
    return located


@dataclass(frozen=True)
class Survey:
    text_bytes: int | None
    """A rough estimate of the training text."""
    needs_tokenizer: bool
    """False when all training sources are token files or rows of ids."""
    in_place: bool
    """All training sources are token files, which cost nothing to open."""
    rows: int | None
    """Known beforehand where all training sources are generated."""


def survey(data: DataConfig) -> Survey:
    """A quick look at the sources, which also finds those that are missing or unreadable."""
    train, val = locate(data, validation=False), locate(data, validation=True)
    sizes = [source.text_bytes for source in train]
    generated = [one.rows for source in train for one in source.inputs if isinstance(one, CopyPaste)]
    return Survey(
        in_place=all(source.token_files for source in train),
        rows=sum(generated) if len(generated) == len(train) else None,
        text_bytes=None if None in sizes else sum(filter(None, sizes)),
        needs_tokenizer=any(source.is_text for source in train or val),
    )
