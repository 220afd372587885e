"""From a source's path to its documents: `find_inputs` lists the files, and `Input.records` reads one."""

from kilnlm.data.readers.discovery import find_inputs, list_files, local_path
from kilnlm.data.readers.file_input import FileInput
from kilnlm.data.readers.hf_datasets import is_hub_source
from kilnlm.data.readers.reader_messages import say_files, say_once
from kilnlm.data.readers.records import IDS, PIECE_CHARS, Input, LongText, Skipped, TokenRow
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
