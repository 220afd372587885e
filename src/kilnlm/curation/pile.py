"""The files to clean, in partitions that ranks share, and their items in chunks that workers share."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from kilnlm.config.cleaning import CleanConfig
from kilnlm.config.data import DataConfig, Source
from kilnlm.curation.extraction.items import Item
from kilnlm.curation.extraction.pile_reader import PileReader
from kilnlm.data.readers.discovery import list_files_beside, local_path
from kilnlm.data.readers.file_input import FileInput
from kilnlm.data.readers.hf_datasets import find_hub_inputs, find_saved_shards, is_hub_source
from kilnlm.runtime.errors import UserError

PARTITION_BYTES = 32_000_000  # of stored files
CHUNK_BYTES = 2_000_000
_MIN_ITEM_BYTES = 200  # what an item costs beside its content


class PileFile(NamedTuple):
    name: str
    """As the corpus records it: from the folder that holds all the files."""
    input: FileInput


@dataclass(frozen=True)
class Partition:
    options: Source
    files: list[PileFile]
    every_field: bool
    """Of its records, and not their text field alone."""

    def reader(self, config: CleanConfig) -> PileReader:
        return PileReader(self.options, config, every_field=self.every_field)

    @property
    def size(self) -> int:
        return sum(file.input.size for file in self.files)

    def items(self, reader: PileReader) -> Iterator[Item]:
        items = (item for file in self.files for item in reader.read(*file))
        return islice(items, self.options.max_rows)


def list_partitions(
    sources: list[Source],
    data: DataConfig,
    config: CleanConfig,
    corpus: Path,
    *,
    validation: bool,
    every_field: bool = False,
) -> list[Partition]:
    """The corpus may lie within the pile. Stops where a file that is most of a source cannot be read as meant."""
    options = [data.with_inherited_options(source) for source in sources]
    listed = [_list_inputs(source, corpus, validation) for source in options]
    local = [file.name for files in listed for file in files if file.is_local]
    base = _common_parent(local)
    partitions: list[Partition] = []
    for source, inputs in zip(options, listed, strict=True):
        files = [PileFile(file.name.removeprefix(base), file) for file in inputs]
        largest = max(files, key=lambda file: file.input.size)
        if 2 * largest.input.size > sum(file.size for file in inputs):
            PileReader(source, config, every_field=every_field).check(*largest)
        partitions += (
            Partition(source, group, every_field) for group in _group(files, is_divisible=not source.max_rows)
        )
    return partitions


def _list_inputs(source: Source, corpus: Path, validation: bool) -> list[FileInput]:
    if is_hub_source(source.path):
        return find_hub_inputs(source, validation)
    root = local_path(source.path)
    if root.resolve().is_relative_to(corpus.resolve()):
        raise UserError(
            f"{source.path} lies within {corpus}, which is to be written. Give --to another folder."
        )
    paths = find_saved_shards(root, source, validation) or list_files_beside(source.path, corpus)
    return [FileInput.local(str(path), os.path.realpath(path), source) for path in paths]


def _common_parent(paths: list[str]) -> str:
    """With its separator."""
    try:
        shared = os.path.commonpath(paths)
    except ValueError:  # no local files, or two drives
        return ""
    return shared[: shared.rfind(os.sep) + 1]


def _group(files: list[PileFile], is_divisible: bool) -> Iterator[list[PileFile]]:
    group, size = [], 0
    for file in files:
        group.append(file)
        size += file.input.size
        if is_divisible and size >= PARTITION_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def in_chunks(items: Iterator[Item]) -> Iterator[list[Item]]:
    chunk, size = [], 0
    for item in items:
        chunk.append(item)
        size += len(item.content) + _MIN_ITEM_BYTES
        if size >= CHUNK_BYTES:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
