"""What the pile is cut into: items, each of which is one document before its extraction."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from kilnlm.curation.reasons import Reason, Removal

MAX_DOCUMENT_CHARS = 2_000_000
"""A longer text is cut into parts, which bounds a worker's memory and what one finding can remove."""

Format = Literal["text", "markdown", "code", "html", "pdf", "epub", "docx", "other"]


class Item(NamedTuple):
    source: str
    format: Format
    content: str | bytes = ""
    charset: str | None = None
    """Of a web page's bytes, from its HTTP or MIME header."""
    removal: Removal | None = None


class CannotExtract(Exception):
    def __init__(self, reason: Reason, detail: str) -> None:
        self.removal = Removal(reason, detail)


def removed(source: str, reason: Reason, detail: str = "") -> Item:
    return Item(source, "other", removal=Removal(reason, detail))


def in_parts(source: str, pieces: Iterable[str]) -> Iterator[tuple[str, str]]:
    """The source and the text of each part. Parts end with a paragraph, or else a line or a word."""
    text, number = "", 1
    for piece in pieces:
        text += piece
        while len(text) > MAX_DOCUMENT_CHARS:
            # Neither part is left tiny.
            window = MAX_DOCUMENT_CHARS // 4, MAX_DOCUMENT_CHARS * 3 // 4
            ends = (text.rfind(gap, *window) + len(gap) for gap in ("\n\n", "\n", " "))
            end = next((end for end in ends if end > window[0]), window[1])
            yield f"{source}, part {number}", text[:end]
            text, number = text[end:], number + 1
    yield (f"{source}, part {number}" if number > 1 else source), text
