"""Invalid Unicode. Readers decode what is not UTF-8 to lone surrogates, so one test finds both."""

import re
from collections.abc import Iterable, Iterator

from kilnlm.data.readers.notices import say_once

INVALID = "invalid Unicode"
SURROGATE = re.compile("[\ud800-\udfff]")


def decode(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def is_valid(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


def is_foreign(text: str) -> bool:
    """In another encoding, as opposed to UTF-8 with a little damage: most of its non-ASCII is invalid."""
    if is_valid(text):
        return False
    return 2 * SURROGATE.subn("", text)[1] > len(text) - len(text.encode("ascii", "ignore"))


def mended(pieces: Iterable[str], where: str) -> Iterator[str]:
    for piece in pieces:
        if not is_valid(piece):
            say_once(
                f"Warning: replaced {INVALID} with U+FFFD in the document at {where}. "
                "If the file is not UTF-8, set data.encoding."
            )
            piece = SURROGATE.sub("\ufffd", piece)
        yield piece
