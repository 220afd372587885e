"""Any text file as UTF-8 with LF line ends: decompressed, then decoded, in bounded chunks."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import sys
import zlib
from array import array
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain
from typing import IO, Any

import numpy as np

from kilnlm.config.data import FIRST_PIPELINE_VERSION, ReadOptions
from kilnlm.data.readers.reader_messages import explain_os_errors
from kilnlm.data.readers.records import Location
from kilnlm.runtime.errors import UserError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

READ_BYTES = 1 << 18
HEAD_BYTES = 1 << 16  # the start of a file, by which its format is detected
_SURROGATE = re.compile("[\ud800-\udfff]")  # undecodable bytes become these, so one test finds all damage
_MAX_OUTPUT_BYTES = 1 << 22  # per call to a decompressor, as a kilobyte of input can make gigabytes
_MIN_ASCII_FRACTION = 0.8
_UTF8_CHARACTER = rb"(?:[\xc2-\xdf]|[\xe0-\xef][\x80-\xbf]|[\xf0-\xf4][\x80-\xbf]{2})[\x80-\xbf]"
_UTF8_LINE = re.compile(rb"\n(?:[^\n\x80-\xff]*+" + _UTF8_CHARACTER + rb")++[^\n\x80-\xff]*+(?=\n)")
# Common words in GBK and its like are valid UTF-8 of two-byte characters; Chinese in UTF-8 has three.
_UTF8_CJK_LINE = re.compile(rb"(?=\n[^\n]*?[\xe3-\xed])" + _UTF8_LINE.pattern)
_NON_ASCII_LINE = re.compile(rb"[\x80-\xff][^\n]*+")
_MAX_CHANCE_UTF8_LINES = 0.2  # a short line in a code page can be valid UTF-8 by chance
_WIDE_ENCODINGS = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")  # UTF-32's BOM starts like UTF-16's
_BOMS = {encoding: "\ufeff".encode(encoding) for encoding in (*_WIDE_ENCODINGS, "utf-8")}
# Like surrogateescape, which refuses the bytes below 128 that occur in damaged UTF-16.
codecs.register_error("kilnlm-decode", lambda error: ("\udcff", error.end))  # type: ignore[attr-defined]
codecs.register_error("kilnlm-encode", lambda error: (b"\xff", error.end))  # type: ignore[attr-defined]

# The largest window, for files written by `zstd --long=31`.
_ZSTD_OPTIONS: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}
_new_zstd = partial(zstd.ZstdDecompressor, options=_ZSTD_OPTIONS)
# Magic number, decompressor, and bytes per read: few, so that progress follows the output closely.
_CODECS: dict[str, tuple[bytes, Callable[[], Any], int]] = {
    "gzip": (rb"\x1f\x8b\x08", partial(zlib.decompressobj, wbits=31), 8192),
    "zstd": (rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", _new_zstd, 256),  # or a skippable frame
    "bzip2": (rb"BZh[1-9](1AY&SY|\x17\x72\x45\x38\x50\x90)", bz2.BZ2Decompressor, 1024),
    "xz": (rb"\xfd7zXZ\x00", lzma.LZMADecompressor, 1024),
}
_COMPRESSED = re.compile(
    b"|".join(b"(?P<%b>%b)" % (codec.encode(), magic) for codec, (magic, _, _) in _CODECS.items())
)


def decode(data: bytes) -> str:
    return data.decode(errors="surrogateescape")


def is_valid(text: str) -> bool:
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


def is_not_utf8(text: str) -> bool:
    """As opposed to UTF-8 with a little damage: most of its non-ASCII is invalid."""
    if is_valid(text):
        return False
    non_ascii = len(text) - len(text.encode("ascii", "ignore"))
    return _SURROGATE.subn("", text)[1] > non_ascii / 2


def fix_unicode(pieces: Iterable[str], location: Location) -> Iterator[str]:
    for piece in pieces:
        if not is_valid(piece):
            location.warn(
                "Replaced invalid Unicode with U+FFFD at {}. If that is not UTF-8, set data.encoding."
            )
            piece = _SURROGATE.sub("\ufffd", piece)
        yield piece


def open_decompressed(file: IO[bytes]) -> IO[bytes]:
    """From its start, and seekable, for formats that notice by themselves where they break off."""
    file.seek(0)
    match = _COMPRESSED.match(file.read(10))
    file.seek(0)
    openers: dict[str | None, Any] = {"gzip": gzip.open, "bzip2": bz2.open, "xz": lzma.open}
    openers["zstd"] = partial(zstd.open, options=_ZSTD_OPTIONS)
    return openers[match.lastgroup](file, "rb") if match else file


def _read_chunks(file: IO[bytes], name: str) -> Iterator[bytes]:
    file.seek(0)
    start = file.read(10)
    file.seek(0)
    if match := _COMPRESSED.match(start):
        return _decompress(file, str(match.lastgroup), name)
    return iter(partial(file.read, READ_BYTES), b"")


def _decompress(file: IO[bytes], codec: str, name: str) -> Iterator[bytes]:
    """`bz2.open` and `lzma.open` would silently drop all that follows padding or a damaged frame header."""
    _, new_decompressor, read_bytes = _CODECS[codec]
    frame: Any = None
    chunk = bytearray()
    while data := file.read(read_bytes):
        while frame or (data := data.lstrip(b"\0")):  # zeros may pad the frames
            frame = frame or new_decompressor()
            try:
                output = frame.decompress(data, _MAX_OUTPUT_BYTES)
            except (zlib.error, zstd.ZstdError, lzma.LZMAError, OSError) as error:
                raise UserError(f"{name} is a damaged {codec} file ({error}). Download it again.") from None
            chunk += output
            if len(chunk) >= READ_BYTES:
                yield bytes(chunk)
                chunk.clear()
            if frame.eof:
                frame, data = None, frame.unused_data
            elif len(output) == _MAX_OUTPUT_BYTES:
                data = getattr(frame, "unconsumed_tail", b"")  # zlib hands back what the others keep
            else:
                break
    if frame:
        raise UserError(f"{name} is a truncated {codec} file. Download or write it again.")
    yield bytes(chunk)


def _choose_encoding(start: bytes, declared: str) -> tuple[str, bytes]:
    """With its BOM. webencodings would misread UTF-32 and BOM-less UTF-16, and lacks many code pages."""
    try:
        "a".encode(declared)
    except (LookupError, ValueError):
        raise UserError(f"data.encoding {declared!r} is not a text encoding. Use one like cp1252.") from None
    for encoding, bom in _BOMS.items():
        if start.startswith(bom):
            return encoding, bom
    if b"\0" in start:  # without a BOM, a wide encoding shows by decoding to mostly ASCII
        for encoding in _WIDE_ENCODINGS:
            text = start.decode(encoding, "replace")
            if len(re.findall(r"[ -~\t\r\n]", text)) > _MIN_ASCII_FRACTION * len(text):
                return encoding, b""
    encoding = codecs.lookup(declared).name
    return {"utf-16": "utf-16-le", "utf-32": "utf-32-le", "utf-8-sig": "utf-8"}.get(encoding, encoding), b""


def _is_utf8(chunk: bytes) -> bool:
    """It may end inside a character, if it is not the whole file."""
    try:
        codecs.utf_8_decode(chunk, "strict", len(chunk) < READ_BYTES)
    except UnicodeDecodeError:
        return False
    return True


class _Decoder:
    """To UTF-8. `data.encoding` gives way to a file that is UTF-8 already, as one folder may hold both."""

    def __init__(self, options: ReadOptions, location: Location) -> None:
        self._declared = options.encoding or "utf-8"
        self._may_give_way = options.pipeline_version > FIRST_PIPELINE_VERSION
        self._location = location
        self.gave_way: bool | None = False
        """None while all has been ASCII, which is the same in both."""

    def decode(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        first = next(chunks, b"")
        encoding, bom = _choose_encoding(first[:1024], self._declared)
        chunks = chain([first.removeprefix(bom)], chunks)
        if encoding == "utf-8":
            return chunks
        if encoding not in _WIDE_ENCODINGS:
            return self._decode_code_page(chunks, encoding)
        # A line end in UTF-16 or -32 has a zero byte.
        self.gave_way = (
            self._may_give_way and not bom and b"\n" in first and b"\0" not in first and _is_utf8(first)
        )
        return chunks if self.gave_way else _transcode(chunks, encoding)

    def _decode_code_page(self, chunks: Iterator[bytes], encoding: str) -> Iterator[bytes]:
        self.gave_way = None if self._may_give_way else False
        first_in_utf8: list[bytes] = []
        utf8_line = _UTF8_CJK_LINE if "中".encode(encoding, "ignore") else _UTF8_LINE

        def chunks_in_code_page() -> Iterator[bytes]:
            for chunk in chunks:
                if self.gave_way is None and not chunk.isascii():
                    chunk += next(chunks, b"")  # so that more than a last byte or two decide
                    self.gave_way = _is_utf8(chunk)
                if self.gave_way:
                    first_in_utf8.append(chunk)
                    return
                self._warn_of_utf8_lines(chunk, utf8_line)
                yield chunk

        return chain(_transcode(chunks_in_code_page(), encoding), first_in_utf8, chunks)

    def _warn_of_utf8_lines(self, chunk: bytes, utf8_line: re.Pattern[bytes]) -> None:
        utf8_lines = len(utf8_line.findall(b"\n" + chunk + b"\n"))
        if utf8_lines and utf8_lines > _MAX_CHANCE_UTF8_LINES * len(_NON_ASCII_LINE.findall(chunk)):
            self._location.warn(
                f"data.encoding {self._declared} garbles the lines of {{}} that are UTF-8 (é becomes Ã©). "
                "Convert the other lines to UTF-8, and leave data.encoding out.",
                self._location.name,
            )


def _transcode(chunks: Iterator[bytes], encoding: str) -> Iterator[bytes]:
    return (
        text.encode(errors="kilnlm-encode") for text in codecs.iterdecode(chunks, encoding, "kilnlm-decode")
    )


def _normalize_line_ends(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Not io.TextIOWrapper: it would turn a lone CR into LF, and the JSON parser is faster on bytes."""
    classic_mac = None  # whether CR ends the lines, judged by the first chunk
    carried = b""  # a final CR, whose LF may open the next chunk
    for chunk in chunks:
        if classic_mac is None:
            classic_mac = b"\r" in chunk and chunk.count(b"\r") - chunk.count(b"\r\n") > chunk.count(b"\n")
        if carried or b"\r" in chunk:
            chunk = (carried + chunk).replace(b"\r\n", b"\n")
            carried = b"\r" if chunk.endswith(b"\r") else b""
            chunk = chunk.removesuffix(carried)
        yield chunk.replace(b"\r", b"\n") if classic_mac else chunk
    yield b"\n" if carried and classic_mac else carried


class _RawText(io.RawIOBase):
    """The normalised chunks as a file. It notes where each ends, in the text and in the stored file."""

    def __init__(self, file: IO[bytes], name: str, decoder: _Decoder) -> None:
        self._file, self._name = file, name
        self._chunks = filter(None, _normalize_line_ends(decoder.decode(_read_chunks(file, name))))
        self._chunk = io.BytesIO()
        self._offset = 0
        self.text_ends, self.stored_ends = array("d", [0]), array("d", [0])

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._offset

    def readinto(self, buffer: Any) -> int:
        with explain_os_errors(self._name):  # a LongText is read outside its Input's own guard
            if self._offset == self.text_ends[-1] and (chunk := next(self._chunks, None)):
                self._chunk = io.BytesIO(chunk)
                self.text_ends.append(self._offset + len(chunk))
                self.stored_ends.append(self._file.tell())
        count = self._chunk.readinto(buffer)
        self._offset += count
        return count


class TextStream:
    def __init__(self, file: IO[bytes], size: int, options: ReadOptions, location: Location) -> None:
        self._size = size
        self.decoder = _Decoder(options, location)
        self._text = io.BufferedReader(_RawText(file, location.name, self.decoder), READ_BYTES)
        self.read, self.readline = self._text.read, self._text.readline
        self.head = self._text.peek(HEAD_BYTES)[:HEAD_BYTES]
        self.lookahead = 0  # bytes that a reader has taken but not yet yielded

    def tell(self) -> int:
        return self._text.tell() - self.lookahead

    def fraction(self) -> float:
        """The fraction of the stored file behind `tell`. A streamed run measures its epochs by it."""
        raw = self._text.raw
        return float(np.interp(self.tell(), raw.text_ends, raw.stored_ends)) / max(self._size, 1)
