"""From a source's path to its inputs: which files it names, and which of those are data."""

import glob
import os
import re
from pathlib import Path

from kilnlm.config.data import PIPELINE_VERSION, Source
from kilnlm.data.readers.file_input import FileInput, too_many_bad
from kilnlm.data.readers.hf_datasets import find_hub_inputs, find_saved_shards, is_hub_source
from kilnlm.data.readers.reader_messages import abbreviate, explain_os_errors, say_files
from kilnlm.data.readers.records import Input
from kilnlm.runtime.errors import UserError, did_you_mean

_NOTES = r"(?i)(readme|licen[cs]e|notice|citation|(md5|sha\d+)sums?|checksums?)(\.\w+)?|.*\.(md5|sha\d+)"
_MAX_FIXTURE_BYTES = 1 << 20


def find_inputs(source: Source, *, validation: bool = False) -> list[Input]:
    """The files of a source with its inherited options, in order. The start of each local one has been checked."""
    if is_hub_source(source.path):
        return list(find_hub_inputs(source, validation))
    root = local_path(source.path)
    shards = find_saved_shards(root, source, validation)
    paths = shards or list_files(source.path)
    files = [FileInput.local(path, source) for path in paths]
    if not any(file.size for file in files):
        raise UserError(f"{source.path} is empty. Check the path, or write the data again.")
    if not shards and paths != [root]:
        files = _select_data_files(files, source)
    for file in files:
        if problem := file.format().problem:
            raise UserError(problem)
    return list(files)


def local_path(path: str) -> Path:
    return Path(os.path.expanduser(path))  # noqa: PTH111 - pathlib's raises for an unknown user


def list_files(path: str, pipeline_version: int = PIPELINE_VERSION) -> list[Path]:
    """The files that a path, a folder or a glob names, sorted, without the hidden ones in folders."""
    if not path.strip():
        raise UserError("A data path is empty. Give --data a file, a folder or a glob.")
    root = local_path(path)
    files: set[Path] = set()
    special: list[Path] = []
    hidden: list[Path] = []
    entered = set()  # links may lead in a circle
    with explain_os_errors(path):
        matches = [root] if root.exists() else map(Path, glob.glob(str(root), recursive=True))  # noqa: PTH207
        pending = sorted(matches, reverse=True)
        if not pending:
            raise UserError(_explain_missing(path, root))
        while pending:
            entry = pending.pop()
            if entry.is_file():
                files.add(entry)
            elif not entry.is_dir():
                special.append(entry)
            elif entry.resolve() not in entered:
                entered.add(entry.resolve())
                for child in sorted(entry.iterdir(), reverse=True):
                    if child.name.startswith("."):
                        hidden.append(child)
                    else:
                        pending.append(child)
    if special == [root]:
        raise UserError(f"{path} is a pipe or a device, which cannot be read twice. Save it to a file.")
    say_files("Skipped", "hidden file{0} or folder{0}", sorted(hidden))
    say_files("Skipped", "broken link{0} or special file{0}", special)
    if not files:
        raise UserError(f"There are no files to read in {path}. Check the path.")
    return sorted(files)


def _explain_missing(path: str, root: Path) -> str:
    if "://" in path:
        return f"{path} is a URL. Download it first, or name a Hub data set as hf:org/name."
    if glob.has_magic(path):
        return f"No file matches {path}. Check the pattern; ** matches folders at any depth."
    siblings = [child.name for child in root.parent.glob("*")]
    return f"There is no file or folder {path}.{did_you_mean(root.name, siblings) or ' Check the path.'}"


def _select_data_files(found: list[FileInput], source: Source) -> list[FileInput]:
    """A folder is a data set, whose notes are left out, or a tree of texts, whose settings are texts too."""
    binary = [file for file in found if file.format().kind == "binary"]
    texts = [file for file in found if file.format().kind == "text"]
    structured = [file for file in found if file.format().kind not in ("text", "binary")]
    say_files("Skipped", "binary file{}", binary)
    if len(binary) == len(found):
        raise UserError(f"{source.path} holds only binary files. Unpack archives, or check the path.")

    notes = [file for file in texts if re.fullmatch(_NOTES, Path(file.name).name)]
    unnamed = [file for file in structured if not file.format().has_named_field]
    settings = [file for file in unnamed if file.format().single_value]
    other_texts = sum(file.size > 0 for file in texts) - len(notes)
    as_text, left_out = [], []
    if other_texts > len(structured) and source.text_field is None:  # small tables here are test fixtures
        as_text = [file for file in unnamed if file.format().single_value or file.size < _MAX_FIXTURE_BYTES]
        as_text = [file for file in as_text if file.format().kind != "arrow"]
    elif other_texts > 0:
        as_text = settings
    elif structured:
        left_out = notes + settings if len(settings) < len(structured) else notes
    say_files("Reading", "JSON or CSV file{} with no text field as plain text", as_text)
    say_files("Skipped", "file{} of notes or settings beside the data", left_out)

    dropped = {*binary, *left_out}
    chosen = [file for file in found if file not in dropped]
    not_utf8 = [file for file in chosen if file.format().other_encoding]
    if too_many_bad(len(not_utf8), len(chosen), source.max_bad_fraction):
        raise UserError(
            f"{len(not_utf8):,} of the {len(chosen):,} files in {source.path} are not UTF-8: "
            f"{abbreviate(not_utf8)}. Set data.encoding (such as cp1252), convert them, or raise "
            f"data.max_bad_fraction (now {source.max_bad_fraction:g}) to skip them."
        )
    for file in texts + as_text:
        file.treat_as_text_in_folder()
    return chosen
