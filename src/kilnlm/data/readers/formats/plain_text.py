"""Plain text and source files: one document, unless separator lines or article titles split it."""

import codecs
import re
from collections import deque
from collections.abc import Iterator
from itertools import chain, takewhile

from kilnlm.config.data import ReadOptions
from kilnlm.data.readers.formats.text_io import (
    HEAD_BYTES,
    READ_BYTES,
    TextStream,
    fix_unicode,
    is_not_utf8,
    is_valid,
)
from kilnlm.data.readers.records import PIECE_CHARS, Location, LongText, Record, Skipped

DEFAULT_SEPARATOR = "<|endoftext|>"
ARTICLE_TITLE = r" ?= [^=\n][^\n]{0,500} = ?"  # WikiText's top-level heading


def gather(pieces: Iterator[str], max_chars: int = PIECE_CHARS) -> str:
    """Join pieces until they end or exceed `max_chars`. The others stay in the iterator."""
    taken, length = [], 0
    for piece in pieces:
        taken.append(piece)
        length += len(piece)
        if length > max_chars:
            break
    return "".join(taken)


def _compile_boundary(options: ReadOptions) -> re.Pattern[bytes]:
    """Matches the newline before a boundary, and the separator line or the title where there is one."""
    separator = DEFAULT_SEPARATOR if options.separator is None else options.separator.replace("\\n", "\n")
    line = re.escape(separator.strip()) or r"(?:\n[ \t]*+)*"  # a blank separator is any run of blank lines
    after = "" if separator == "\n" else rf"(?P<separator>[ \t]*+{line}[ \t]*+)(?=\n|\Z)"
    if options.join_articles:
        after += rf"|(?=(?P<title>{ARTICLE_TITLE})(?:\n|\Z))"
    return re.compile(rf"\n(?:{after})".encode(errors="surrogateescape"))


def _split(stream: TextStream, boundary: re.Pattern[bytes], location: Location) -> Iterator[bytes | None]:
    """The text in parts, with None after each document."""
    # A block's last newline is moved to the next block, where it may open a boundary. So each document
    # starts after a newline, and the first is given one.
    newline = b"\n"
    lines_passed = 0
    in_document = False
    while block := stream.read(READ_BYTES):
        block = newline + block + stream.readline(READ_BYTES)
        newline = b"\n" if block.endswith(b"\n") else b""
        block = block.removesuffix(newline)
        start = 0
        for match in chain(boundary.finditer(block), [None]):
            stop = match.start() if match else len(block)
            next_start = match.end() if match and match.lastgroup == "separator" else stop
            stream.lookahead = len(block) - next_start
            if stop > start and in_document:
                yield block[start:stop]
            elif stop > start:
                location.number = lines_passed + 1
                yield block[start + 1 : stop]
                in_document = True
            if match and in_document:
                yield b"\n" if match.lastgroup == "title" else b""  # an article keeps its last newline
                yield None
                in_document = False
            lines_passed += block.count(b"\n", start, next_start)
            start = next_start
    if in_document and not boundary.fullmatch(newline):
        yield newline


def read_plain_text(stream: TextStream, options: ReadOptions, location: Location) -> Iterator[Record]:
    parts = _split(stream, _compile_boundary(options), location)
    documents = 0
    for first in parts:
        documents += 1
        document = chain([first or b""], iter(parts.__next__, None))
        pieces = codecs.iterdecode(document, "utf-8", "surrogateescape")
        start = gather(pieces)
        if len(start) <= PIECE_CHARS and is_valid(start):
            is_above_first_title = options.join_articles and location.number == 1 and start.isspace()
            if not is_above_first_title:
                yield start
        elif is_not_utf8(start):
            line = location.number + len(list(takewhile(is_valid, start.split("\n"))))
            yield Skipped("invalid Unicode", f"{location.name}, line {line}", bad=True, size=len(start))
        else:
            yield LongText(fix_unicode(chain([start], pieces), location))
        deque(document, maxlen=0)  # pass over what was left unread
    if options.separator is not None and documents == 1 and len(stream.head) == HEAD_BYTES:
        location.warn("data.separator does not split {}. It must be a line of its own.", location.name)
    if location.number == 0:
        yield Skipped("empty", location.name, bad=False)
