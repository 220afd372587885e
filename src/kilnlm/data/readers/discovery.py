"""From a source's path to its inputs: which files it names, without kilnlm's own output."""

import glob
import os
from collections.abc import Iterator
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from kilnlm.config.data import FIRST_PIPELINE_VERSION, PIPELINE_VERSION, Source
from kilnlm.data.readers.file_input import FileInput
from kilnlm.data.readers.hf_datasets import find_hub_inputs, find_saved_shards, is_hub_source
from kilnlm.data.readers.listing_scope import once_in_scope, run_folders_in_scope
from kilnlm.data.readers.reader_messages import explain_os_errors, say_files
from kilnlm.data.readers.reading_checks import check_reading
from kilnlm.data.readers.records import Input
from kilnlm.data.readers.selection import select_data_files, warn_of_validation_files
from kilnlm.runtime.errors import UserError, did_you_mean
from kilnlm.runtime.ownership import (
    CORPUS_REMOVED,
    CORPUS_REPORT,
    CORPUS_SUMMARY,
    is_corpus,
    is_draft,
    is_output_by_itself,
    output_names,
)
from kilnlm.runtime.system.file_system import is_hidden, is_link

_OUTPUT_SUFFIXES = (".html", ".htm", ".png", ".gguf")  # of reports and exports, which may have any name
_OWN_HIDDEN_NAMES = (".kilnlm", ".lock")  # how the names of kilnlm's locks and markers begin


class _Entry(NamedTuple):
    """Paths are strings here: a Path for each of many small files costs more than listing them."""

    name: str
    real_path: str

    @classmethod
    def of(cls, path: Path) -> "_Entry":
        return cls(str(path), os.path.realpath(path))

    def sort_key(self) -> list[str]:
        return self.name.split(os.sep)  # noqa: PTH206 - Paths would ignore case on Windows alone


def find_inputs(source: Source, *, validation: bool = False) -> list[Input]:
    """The files of a source with its inherited options, in order. The start of each local one has been checked."""
    if is_hub_source(source.path):
        return list(find_hub_inputs(source, validation))
    root = local_path(source.path)
    shards = find_saved_shards(root, source, validation)
    entries = list(map(_Entry.of, shards)) or _list_entries(source.path, source.pipeline_version)
    files = [FileInput.local(name, real_path, source) for name, real_path in entries]
    if not any(file.size for file in files):
        raise UserError(f"{source.path} is empty. Check the path, or write the data again.")
    if not shards and [file.name for file in files] != [str(root)]:
        files = select_data_files(files, source)
        if not validation:
            warn_of_validation_files(files)
    for file in files:
        file.may_differ_from_first_version = file.format().may_differ_from_first_version
        if problem := file.format().problem:
            raise UserError(problem)
    check_reading(files, source)
    return list(files)


def local_path(path: str) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 - pathlib's raises for an unknown user


def list_files(path: str, pipeline_version: int = PIPELINE_VERSION) -> list[Path]:
    """The files that a path, a folder or a glob names, sorted, without hidden ones and kilnlm's own output."""
    return [Path(entry.name) for entry in _list_entries(path, pipeline_version)]


def list_files_beside(path: str, corpus: Path) -> list[Path]:
    """As `list_files`, without a corpus that is being written among them."""
    return [Path(entry.name) for entry in _Listing(path, PIPELINE_VERSION, os.path.realpath(corpus)).run()]


def _list_entries(path: str, pipeline_version: int) -> list[_Entry]:
    return once_in_scope(("listing", path, pipeline_version), _Listing(path, pipeline_version).run)


class _Listing:
    def __init__(self, path: str, pipeline_version: int, unread_folder: str | None = None) -> None:
        self._path = path
        self._unread_folder = unread_folder
        self._is_whole_corpus = cache(_is_whole_corpus)
        self._is_first_version = pipeline_version == FIRST_PIPELINE_VERSION
        self._files: set[_Entry] = set()
        self._special: list[str] = []
        self._hidden: list[str] = []
        self._own_output: set[str] = set()
        self._output_names = cache(lambda folder: output_names(Path(folder)))
        self._entered: set[str] = set()  # links may lead in a circle

    def run(self) -> list[_Entry]:
        if not self._path.strip():
            raise UserError("A data path is empty. Give --data a file, a folder or a glob.")
        root = local_path(self._path)
        with explain_os_errors(self._path):
            for match in [root] if root.exists() else self._match_glob(root):
                if match.is_file():
                    self._files.add(_Entry.of(match))
                elif match.is_dir():
                    self._walk(_Entry.of(match))
                else:
                    self._special.append(str(match))
        if self._special == [str(root)]:
            raise UserError(
                f"{self._path} is a pipe or a device, which cannot be read twice. Save it to a file."
            )
        say_files("Skipped", "hidden file{0} or folder{0}", sorted(self._hidden))
        say_files("Skipped", "broken link{0} or special file{0}", sorted(self._special))
        say_files("Skipped", "run{0}, model{0} or other output{0} of kilnlm", sorted(self._own_output))
        if not self._files:
            raise UserError(f"There are no files to read in {self._path}. Check the path.")
        return sorted(self._files, key=_Entry.sort_key)

    def _match_glob(self, pattern: Path) -> Iterator[Path]:
        matches = [Path(match) for match in glob.glob(str(pattern), recursive=True)]  # noqa: PTH207
        matches.sort(key=lambda match: match.parts)
        if not matches:
            raise UserError(_explain_missing(self._path, pattern))
        named_parts = len(list(takewhile(lambda part: not glob.has_magic(part), pattern.parts)))

        @cache
        def lies_in_output(folder: Path) -> bool:
            """Folders that the pattern names in full are what the user asked for."""
            if len(folder.parts) <= named_parts:
                return False
            return lies_in_output(folder.parent) or self._leaves_out(str(folder), is_folder=True)

        for match in matches:
            if match.is_dir():
                is_left_out = lies_in_output(match)
            else:
                is_left_out = lies_in_output(match.parent) or self._leaves_out(str(match), is_folder=False)
            if not is_left_out:
                yield match

    def _walk(self, top: _Entry) -> None:
        pending = [top]
        while pending:
            folder = pending.pop()
            if folder.real_path in self._entered or folder.real_path == self._unread_folder:
                continue
            self._is_whole_corpus(folder.name)
            self._entered.add(folder.real_path)
            prefix = "" if folder.name == "." else os.path.join(folder.name, "")  # noqa: PTH118
            real_prefix = os.path.join(folder.real_path, "")  # noqa: PTH118
            subfolders = []
            with os.scandir(folder.name) as children:
                for child in children:
                    name = prefix + child.name
                    if is_hidden(child):
                        if not child.name.startswith(_OWN_HIDDEN_NAMES) and not is_draft(Path(name)):
                            self._hidden.append(name)
                        continue
                    linked = is_link(child)
                    found = Path(name) if linked else child  # a Path takes a circle of links for a broken one
                    entry = _Entry(name, os.path.realpath(name) if linked else real_prefix + child.name)
                    is_folder = found.is_dir()
                    if self._leaves_out(name, is_folder=is_folder):
                        continue
                    if is_folder:
                        subfolders.append(entry)
                    elif found.is_file():
                        self._files.add(entry)
                    else:
                        self._special.append(name)
            pending += sorted(subfolders, key=_Entry.sort_key, reverse=True)

    def _leaves_out(self, name: str, *, is_folder: bool) -> bool:
        folder, last_part = os.path.split(name)
        if self._unread_folder and is_folder and os.path.realpath(name) == self._unread_folder:
            return True
        if self._is_whole_corpus(folder) and last_part in (CORPUS_SUMMARY, CORPUS_REPORT, CORPUS_REMOVED):
            return True
        names = self._output_names(folder)
        is_named_as_output = names is not None and names.fullmatch(last_part) is not None
        if not is_named_as_output:
            may_be_output = is_folder or name.lower().endswith(_OUTPUT_SUFFIXES)
            if not (may_be_output and is_output_by_itself(Path(name))):
                return False
        # A run of the first version began with all that lay there, but for its own folder.
        if self._is_first_version and Path(folder).resolve() not in run_folders_in_scope():
            return False
        self._own_output.add((folder or ".") if is_named_as_output else name)
        return True


def _is_whole_corpus(folder: str) -> bool:
    """Raises for half of one, which would be trained on in silence."""
    if not is_corpus(Path(folder)):
        return False
    if not Path(folder, CORPUS_SUMMARY).exists():
        raise UserError(f"kilnlm clean has not finished writing {folder}. The same command resumes it.")
    return True


def _explain_missing(path: str, root: Path) -> str:
    if "://" in path:
        return f"{path} is a URL. Download it first, or name a Hub data set as hf:org/name."
    if glob.has_magic(path):
        return f"No file matches {path}. Check the pattern; ** matches folders at any depth."
    siblings = [child.name for child in root.parent.glob("*")]
    hint = did_you_mean(
        root.name, siblings, min_similarity=0.65
    )  # among many files, some are half alike by chance
    return f"There is no file or folder {path}.{hint or ' Check the path.'}"
