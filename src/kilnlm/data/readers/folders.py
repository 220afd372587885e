"""What to make of each file in a folder, which may be a data set with its notes or a tree of source code."""

import re
from pathlib import Path

from kilnlm.config.data import Source
from kilnlm.data.readers.documents import too_many_bad
from kilnlm.data.readers.inputs import FileInput
from kilnlm.data.readers.notices import say_files, some
from kilnlm.runtime.errors import UserError

_NOTES = re.compile(
    r"(readme|licen[cs]e|notice|citation|(md5|sha\d+)sums?|checksums?)(\.\w+)?|.*\.(md5|sha\d+)",
    re.IGNORECASE,
)


def choose_files(found: list[FileInput], source: Source) -> list[FileInput]:
    binary = [file for file in found if file.layout().kind == "binary"]
    say_files("Skipped", "binary file{}", _names(binary))
    texts = [file for file in found if file.layout().kind == "text"]
    structured = [file for file in found if file.layout().kind not in ("text", "binary")]
    if not texts and not structured:
        raise UserError(f"{source.path} holds only binary files. Unpack archives, or check the path.")

    notes = [file for file in texts if _NOTES.fullmatch(Path(file.name).name)]
    unsure = [file for file in structured if not (field := file.layout().field) or field.guessed]
    settings = [file for file in unsure if file.layout().single]
    other_texts = sum(file.size > 0 for file in texts) - len(notes)
    as_text, left_out = [], []
    if other_texts > 0:
        fixtures = other_texts > len(structured) and source.text_field is None
        as_text = [file for file in unsure if file.layout().single or (fixtures and file.size < 1 << 20)]
        as_text = [file for file in as_text if file.layout().kind != "columns"]
    elif structured:
        left_out = notes + (settings if len(settings) < len(structured) else [])
    say_files("Reading", "JSON or CSV file{} with no text field as plain text", _names(as_text))
    say_files("Skipped", "file{} of notes or settings beside the data", _names(left_out))

    dropped = {*binary, *left_out}
    chosen = [file for file in found if file not in dropped]
    foreign = [file for file in chosen if file.layout().foreign]
    if too_many_bad(len(foreign), len(chosen), source.max_bad_fraction):
        raise UserError(
            f"{len(foreign):,} of the {len(chosen):,} files in {source.path} are not UTF-8: "
            f"{some(_names(foreign))}. Set data.encoding (such as cp1252), convert them, or raise "
            f"data.max_bad_fraction (now {source.max_bad_fraction:g}) to skip them."
        )
    for file in texts + as_text:
        file.read_as_one_text_of_many()
    return chosen


def _names(files: list[FileInput]) -> list[str]:
    return [file.name for file in files]
