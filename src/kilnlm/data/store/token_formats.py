"""The layouts of ready-made token files, each opened as a span in place."""

import re
import struct
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from kilnlm.data.readers import say_once
from kilnlm.data.store.file_arrays import Column, OpenFiles
from kilnlm.data.store.token_store import Span
from kilnlm.runtime.errors import UserError, first_line

Format = Literal["llm.c", "npy", "megatron", "raw"]

_LLMC_HEADER = 1024
_LLMC = {20240520: ("<u2", 50256), 20240801: ("<u4", 128000)}  # magic: the ids' type, and their separator
_LLMC_OTHERS = (20240522, 20240326, 20240327, 20240328)
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_RAW_SUFFIXES = (".bin", ".npy", ".ds")
_TEXT_SUFFIXES = (".txt", ".md", ".json", ".jsonl", ".csv", ".tsv")
_CONTAINERS = re.compile(
    rb"\x1f\x8b\x08|\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18|BZh[1-9]1AY|\xfd7zXZ"
    rb"|PAR1|ARROW1|\xff{4}|PK\x03\x04"
)
_NOT_TEXT = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f\ufffd]")
_AGAIN = "Download or write it again."


def identify(path: Path, width_declared: bool, among_raw: bool = False) -> Format | None:
    """By content. Raw ids have no signature, so they also need a usual name or a declared width."""
    with path.open("rb") as file:
        head = file.read(4096)
    if int.from_bytes(head[:4], "little") in (*_LLMC, *_LLMC_OTHERS):
        return "llm.c"
    if head.startswith(npy.MAGIC_PREFIX):
        return "npy"
    if path.suffix == ".bin" and path.with_suffix(".idx").is_file():
        return "megatron"
    named = path.suffix in _RAW_SUFFIXES
    if head.startswith(b"version https://") or (_CONTAINERS.match(head) and not (named and width_declared)):
        return None
    if named and (width_declared or among_raw):
        return "raw"
    plausible = named or (width_declared and path.suffix not in _TEXT_SUFFIXES)
    return "raw" if plausible and _NOT_TEXT.search(head.decode(errors="replace")[:-1]) else None


def ids_in(path: Path, dtype: Any, files: OpenFiles, offset: int = 0, count: int | None = None) -> Column:
    """The ids from `offset` to the file's end, of which a header may have promised `count`."""
    size, kind = path.stat().st_size - offset, np.dtype(dtype)
    if count is not None and size != count * kind.itemsize:
        raise UserError(
            f"{path} should hold {count:,} ids in {count * kind.itemsize:,} bytes, but has {size:,}. {_AGAIN}"
        )
    if size % kind.itemsize:
        raise UserError(
            f"{path} has {size:,} bytes, which is not a whole number of {kind.name} ids. "
            "Check --data.token_dtype, and that the file is complete."
        )
    return Column(files, str(path.absolute()), offset, kind, size // kind.itemsize)


def open_llmc(path: Path, files: OpenFiles) -> Span:
    magic, _, count = struct.unpack("<3i", files.read(str(path), 0, 12))
    if magic not in _LLMC:
        raise UserError(
            f"{path} is an llm.c model, tokenizer or evaluation file, and holds no token stream. "
            "Name only the token shards, as with --data 'folder/*_train_*.bin'."
        )
    dtype, separator = _LLMC[magic]
    return Span(ids_in(path, dtype, files, _LLMC_HEADER, count), separator=separator, separator_leads=True)


def open_npy(path: Path, files: OpenFiles) -> Span:
    with path.open("rb") as file:
        try:
            first = npy.read_magic(file)[0] == 1
            shape, fortran, dtype = (npy.read_array_header_1_0 if first else npy.read_array_header_2_0)(file)
        except (ValueError, SyntaxError) as error:
            raise UserError(f"{path} has a damaged .npy header: {first_line(error)}. {_AGAIN}") from None
        offset = file.tell()
    if dtype.kind not in "iu" or (fortran and sum(size > 1 for size in shape) > 1):
        raise UserError(
            f"{path} holds {dtype}{' in Fortran order' * fortran}. Save the ids as integers in C order, "
            "as with numpy.ascontiguousarray(ids, 'uint32')."
        )
    return Span(ids_in(path, dtype, files, offset, int(np.prod(shape))))


@dataclass(frozen=True)
class _MegatronEnds(Column):
    """The index ends each document at a sequence's number. This gives the token instead."""

    sequence_bytes: Column
    ids: Column

    def read(self, start: int, stop: int) -> NDArray[np.int64]:
        sequences = super().read(start, stop)
        if not len(sequences):
            return sequences
        first, last = int(sequences[0]), int(sequences[-1])
        if not 0 <= first == sequences.min() <= sequences.max() == last <= len(self.sequence_bytes):
            raise UserError(f"{self.path} has a damaged document table. {_AGAIN}")
        starts = self.sequence_bytes.read(first, last + 1) // self.ids.dtype.itemsize
        return np.append(starts, len(self.ids))[sequences - first]


def open_megatron(path: Path, files: OpenFiles) -> Span:
    index = path.with_suffix(".idx").absolute()
    magic, version, code, sequences, entries = _MEGATRON_HEADER.unpack(
        files.read(str(index), 0, _MEGATRON_HEADER.size)
    )
    if magic != b"MMIDIDX\0\0" or version != 1 or code not in _MEGATRON_TYPES:
        raise UserError(
            f"{index} is not a Megatron index of integer ids (MMIDIDX, version 1). Preprocess the data again "
            f"with the mmap implementation, or move the index away to read {path.name} as raw ids."
        )
    at, dtype = _MEGATRON_HEADER.size, np.dtype(_MEGATRON_TYPES[code])
    if index.stat().st_size < at + 12 * sequences + 8 * entries:
        raise UserError(f"{index} is cut short. {_AGAIN}")
    lengths = Column(files, str(index), at, np.dtype("<i4"), sequences)
    starts = Column(files, str(index), at + 4 * sequences, np.dtype("<i8"), sequences)
    count = starts[sequences - 1] // dtype.itemsize + lengths[sequences - 1] if sequences else 0
    ids = ids_in(path, dtype, files, count=count)
    ends = _MegatronEnds(
        files, str(index), at + 12 * sequences + 8, np.dtype("<i8"), max(0, entries - 1), starts, ids
    )
    return Span(ids, ends if ends and ends[len(ends) - 1] == count else None)


def _side(path: Path, suffix: str) -> Path | None:
    side = path.with_name(path.name + suffix)
    return side if side.is_file() and side.stat().st_size else None


def recorded_width(path: Path, files: OpenFiles) -> int | None:
    """The bytes an id takes in a raw file, where datatrove's side files tell."""
    width = None
    if metadata := _side(path, ".metadata"):
        name, *widths = metadata.read_text(errors="replace").partition("\n")[0].strip().split("|")
        say_once(f"The token files in {path.parent} were made with the tokenizer {name}.")
        width = 4 if widths[-1:] == ["4"] else 2
    if index := _side(path, ".index"):
        ends, size = ids_in(index, "<u8", files), path.stat().st_size
        count = ends[len(ends) - 1]
        if size not in (2 * count, 4 * count):
            raise UserError(
                f"{index} counts {count:,} ids, which does not fit the size of {path.name}. {_AGAIN}"
            )
        width = size // count if count else width
    return width


def open_raw(path: Path, width: int, files: OpenFiles) -> Span:
    span = Span(ids_in(path, f"<u{width}", files))
    if index := _side(path, ".index"):
        span = replace(span, ends=ids_in(index, "<u8", files))
    if mask := _side(path, ".loss"):
        span = replace(span, counted=ids_in(mask, "u1", files, count=len(span.ids)))
    return span


WITH_HEADER = {"llm.c": open_llmc, "npy": open_npy, "megatron": open_megatron}
