"""Every text field of a file of records. A benchmark has its text in several: a question, choices, an answer."""

from collections.abc import Callable, Iterator
from typing import IO

from kilnlm.config.data import Source
from kilnlm.curation.extraction.items import Item, in_parts
from kilnlm.data.readers.file_input import FileInput
from kilnlm.data.readers.formats.detection import list_text_fields
from kilnlm.data.readers.records import LongText


def read_every_field(
    name: str, size: int, rewound: Callable[[], IO[bytes]], options: Source
) -> Iterator[Item]:
    """Nothing for a file that has no records."""
    with rewound() as stream:
        fields = list_text_fields(stream, name, size, options)
    for field in fields:
        file = FileInput(name, size, "", rewound, options.model_copy(update={"text_field": field}))
        for record in file.records():
            if isinstance(record, str | LongText):
                pieces = record.pieces if isinstance(record, LongText) else [record]
                yield from (
                    Item(source, "text", text)
                    for source, text in in_parts(f"{file.location}, {field}", pieces)
                )
