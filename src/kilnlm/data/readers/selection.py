"""Which files of a folder or a glob are data."""

import os
import re

from kilnlm.config.data import Source
from kilnlm.data.readers.file_input import FileInput, too_many_bad
from kilnlm.data.readers.reader_messages import CLEAN_EXTRACTS, abbreviate, say_files
from kilnlm.runtime import console, notices
from kilnlm.runtime.errors import UserError

_NOTES = re.compile(
    r"(?i)(readme|licen[cs]e|notice|citation|(md5|sha\d+)sums?|checksums?)(\.\w+)?|.*\.(md5|sha\d+)"
)
_MAX_FIXTURE_BYTES = 1 << 20
_HOLDS_TEXT = re.compile(
    r"(?i)\.(pdf|docx?|odt|epub|mobi|xlsx?|zip|7z|rar|tar|tgz|warc|sqlite3?)(\.\w{2,4})?$"
)
_MIN_BYTES_TO_WARN = 1 << 16  # a README can outweigh a small data set
_SPLIT_NAME = re.compile(
    r"(?i)(?<![a-z])(?:(?P<train>train|training)|val|valid|validation|dev|test)(?![a-z])"
    r"(?=.*\.(txt|raw|tokens|jsonl?|ndjson|[ct]sv|parquet|arrow)(\.\w{2,4})?$)"
)


def _base_name(file: FileInput) -> str:
    return file.name.rpartition(os.sep)[2]


def select_data_files(found: list[FileInput], source: Source) -> list[FileInput]:
    """A folder is a data set, whose notes are left out, or a tree of texts, whose settings are texts too."""
    binary = [file for file in found if file.format().kind == "binary"]
    texts = [file for file in found if file.format().kind == "text"]
    structured = [file for file in found if file.format().kind not in ("text", "binary")]
    say_files("Skipped", "binary file{}", binary)
    if len(binary) == len(found):
        raise UserError(f"{source.path} holds only binary files. {CLEAN_EXTRACTS}.")

    notes = [file for file in texts if _NOTES.fullmatch(_base_name(file))]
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
    _refuse_other_encodings(chosen, source)
    unread = left_out + [file for file in binary if _HOLDS_TEXT.search(file.name)]
    remedy = f"{CLEAN_EXTRACTS}. Convert other files, or name them as a source of their own."
    _warn_if_most_bytes(unread, chosen, f"Most of {source.path} is left out", remedy)
    remedy = "Name them as a source of their own, with data.text_field or data.format."
    _warn_if_most_bytes(as_text, chosen, f"Most of {source.path} is JSON or CSV, read as plain text", remedy)
    for file in texts + as_text:
        file.treat_as_text_in_folder()
    return chosen


def _refuse_other_encodings(files: list[FileInput], source: Source) -> None:
    not_utf8 = [file for file in files if file.format().other_encoding]
    if not too_many_bad(len(not_utf8), len(files), source.max_bad_fraction):
        return
    remedy = "Set data.encoding to their encoding, such as cp1252: files that are UTF-8 stay UTF-8"
    raise UserError(
        f"{len(not_utf8):,} of the {len(files):,} files in {source.path} are not {source.encoding or 'UTF-8'}: "
        f"{abbreviate(not_utf8)}. {remedy}. Or convert them, or raise data.max_bad_fraction "
        f"(now {source.max_bad_fraction:g}) to skip them."
    )


def _warn_if_most_bytes(files: list[FileInput], chosen: list[FileInput], problem: str, remedy: str) -> None:
    size = sum(file.size for file in files)
    if size > _MIN_BYTES_TO_WARN and size > sum(file.size for file in set(chosen) - set(files)):
        largest = sorted(files, key=lambda file: file.size, reverse=True)
        notices.warn(f"{problem}: {console.format_bytes(size)} in {abbreviate(largest)}. {remedy}")


def warn_of_validation_files(files: list[FileInput]) -> None:
    """As where a folder holds train.jsonl and test.jsonl."""
    if not any("train" in file.name.lower() for file in files):
        return
    splits = {file: match for file in files if (match := _SPLIT_NAME.search(_base_name(file)))}
    held_out = [file for file, match in splits.items() if not match["train"]]
    is_data_set = 2 * len(splits) > len(files)  # and not a source tree with its tests
    if is_data_set and 0 < len(held_out) < len(splits):
        notices.warn(
            f"Training on files named like validation or test data: {abbreviate(held_out)}. "
            "Name the training files alone with --data, and the others with --val."
        )
