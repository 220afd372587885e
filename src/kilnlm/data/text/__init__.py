"""Readers that turn files and data sets into documents."""

from kilnlm.data.text.hub import is_hub_source
from kilnlm.data.text.inputs import Input
from kilnlm.data.text.listing import list_files
from kilnlm.data.text.records import PIECE_CHARS, LongText, Record, Skipped, TokenRow
from kilnlm.data.text.sources import find_inputs

__all__ = [
    "PIECE_CHARS",
    "Input",
    "LongText",
    "Record",
    "Skipped",
    "TokenRow",
    "find_inputs",
    "is_hub_source",
    "list_files",
]
