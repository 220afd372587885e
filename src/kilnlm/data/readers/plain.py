"""Plain text and source files: one document, unless separator lines or article titles split it."""

import codecs
import re
from collections import deque
from collections.abc import Iterator
from itertools import chain

from kilnlm.config.data import ReadOptions
from kilnlm.data.readers.compression import CHUNK
from kilnlm.data.readers.documents import ARTICLE_TITLE, gather
from kilnlm.data.readers.place import Place
from kilnlm.data.readers.records import LongText, Record, Skipped
from kilnlm.data.readers.stream import TextStream
from kilnlm.data.readers.unicode import INVALID, SURROGATE, is_foreign, is_valid, mended


def _boundaries(options: ReadOptions) -> re.Pattern[bytes]:
    """Matches the newline before a boundary, and the separator line or the title where there is one."""
    separator = "<|endoftext|>" if options.separator is None else options.separator.replace("\\n", "\n")
    line = re.escape(separator.strip()) or r"(?:\n[ \t]*+)*"
    after = "" if separator == "\n" else rf"(?P<separator>[ \t]*+{line}[ \t]*+)(?=\n|\Z)"
    if options.join_articles:
        after += rf"|(?=(?P<title>{ARTICLE_TITLE})(?:\n|\Z))"
    return re.compile(rf"\n(?:{after})".encode(errors="surrogateescape"))


def _parts(stream: TextStream, boundaries: re.Pattern[bytes], place: Place) -> Iterator[bytes | None]:
    """The text in parts, with None after each document."""
    # A block's last newline is moved to the next block, where it may open a boundary. So each document
    # starts after a newline, and the first is given one.
    newline, line, within = b"\n", 0, False
    while block := stream.read(CHUNK):
        block = newline + block + stream.readline(CHUNK)
        newline = b"\n" if block.endswith(b"\n") else b""
        block, start = block.removesuffix(newline), 0
        for match in chain(boundaries.finditer(block), [None]):
            stop = match.start() if match else len(block)
            after = match.end() if match and match.lastgroup == "separator" else stop
            stream.held = len(block) - after
            if stop > start:
                place.number = place.number if within else line + 1
                yield block[start + (not within) : stop]
                within = True
            if match and within:
                yield b"\n" if match.lastgroup == "title" else b""
                yield None
                within = False
            line, start = line + block.count(b"\n", start, after), after
    if within and not boundaries.fullmatch(newline):
        yield newline


def read_plain(stream: TextStream, options: ReadOptions, place: Place) -> Iterator[Record]:
    parts = _parts(stream, _boundaries(options), place)
    for first in parts:
        document = chain([first or b""], iter(parts.__next__, None))
        start, rest = gather(codecs.iterdecode(document, "utf-8", "surrogateescape"))
        if rest is None and is_valid(start):
            if not (options.join_articles and place.number == 1 and start.isspace()):
                yield start
        elif is_foreign(start):
            line = place.number + SURROGATE.split(start, 1)[0].count("\n")
            yield Skipped(INVALID, f"{place.name}, line {line}", bad=True)
        else:
            yield LongText(mended(chain([start], rest or ()), str(place)))
        deque(document, maxlen=0)
    if place.number == 0:
        yield Skipped("empty", place.name, bad=False)
