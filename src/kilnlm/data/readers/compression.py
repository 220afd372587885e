"""A file's bytes in bounded chunks, decompressed where its first bytes call for it."""

import bz2
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import IO, Any

from kilnlm.data.readers.place import reading
from kilnlm.runtime.errors import UserError, first_line

CHUNK = 1 << 18
_MOST_AT_ONCE = 1 << 22


def _zstd() -> Any:
    import zstandard

    return zstandard.ZstdDecompressor(max_window_size=1 << 31).decompressobj(write_size=1 << 15)


@dataclass(frozen=True)
class _Codec:
    name: str
    magic: bytes
    new: Callable[[], Any]
    feed: int
    """The bytes given at once: few, which bounds the output and shows which input it came from."""


_CODECS = (
    _Codec("gzip", rb"\x1f\x8b\x08", partial(zlib.decompressobj, wbits=31), 8192),
    _Codec("zstd", rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", _zstd, 256),  # the second: a skippable frame
    _Codec("bzip2", rb"BZh[1-9](1AY&SY|\x17\x72\x45\x38\x50\x90)", bz2.BZ2Decompressor, 1024),
    _Codec("xz", rb"\xfd7zXZ\x00", lzma.LZMADecompressor, 1024),
)


def chunks(file: IO[bytes], name: str) -> Iterator[tuple[bytes, int]]:
    """Yield chunks from the file's start, each with the number of stored bytes used up to its end."""
    with reading(name):  # a long document is read outside its Input's own guard
        yield from _chunks(file, name)


def _chunks(file: IO[bytes], name: str) -> Iterator[tuple[bytes, int]]:
    file.seek(0)
    magic = file.read(10)
    file.seek(0)
    codec = next((codec for codec in _CODECS if re.match(codec.magic, magic)), None)
    if codec is None:
        while chunk := file.read(CHUNK):
            yield chunk, file.tell()
        return
    held, used = bytearray(), 0
    for data, used in _decompress(file, codec, name):
        held += data
        if len(held) >= CHUNK:
            yield bytes(held), used
            held.clear()
    if held:
        yield bytes(held), used


def _decompress(file: IO[bytes], codec: _Codec, name: str) -> Iterator[tuple[bytes, int]]:
    frame: Any = None
    used = 0
    while data := file.read(codec.feed):
        used += len(data)
        # Frames may follow one another, with zeros between them.
        while frame is not None or (data := data.lstrip(b"\0")):
            frame = frame or codec.new()
            bounded = hasattr(frame, "needs_input")  # bzip2 and xz can make gigabytes of one feed
            try:
                out = frame.decompress(data, _MOST_AT_ONCE) if bounded else frame.decompress(data)
            except Exception as error:  # each library has its own
                raise UserError(
                    f"{name} is a damaged {codec.name} file ({first_line(error)}). Fetch or write it again."
                ) from None
            if out:
                yield out, used
            if frame.eof:
                frame, data = None, frame.unused_data
            elif bounded and not frame.needs_input:
                data = b""
            else:
                break
    if frame is not None:
        raise UserError(f"{name} is a truncated {codec.name} file. Download or write it again.")
