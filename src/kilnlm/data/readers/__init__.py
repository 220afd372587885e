"""Readers that turn files and data sets into documents."""

from kilnlm.data.readers.fields import IDS
from kilnlm.data.readers.hub import is_hub_source
from kilnlm.data.readers.inputs import FileInput, Input
from kilnlm.data.readers.listing import list_files, local_path
from kilnlm.data.readers.notices import say_files, say_once
from kilnlm.data.readers.records import PIECE_CHARS, LongText, Skipped, TokenRow
from kilnlm.data.readers.sources import find_inputs
from kilnlm.data.readers.synthetic import CopyPaste, is_copy_paste

__all__ = [
    "IDS",
    "PIECE_CHARS",
    "CopyPaste",
    "FileInput",
    "Input",
    "LongText",
    "Skipped",
    "TokenRow",
    "find_inputs",
    "is_copy_paste",
    "is_hub_source",
    "list_files",
    "local_path",
    "say_files",
    "say_once",
]
