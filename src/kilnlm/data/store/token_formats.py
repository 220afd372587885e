"""The formats of pre-tokenized files: llm.c, NumPy, Megatron, and raw ids (nanoGPT, OLMo, datatrove).

Each is opened in place, as a segment.
"""

import io
import math
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
from numpy.lib import format as npy
from numpy.typing import DTypeLike, NDArray

from kilnlm.data.store.file_arrays import FileArray, FilePool
from kilnlm.data.store.token_store import Segment, evenly_spaced
from kilnlm.runtime import notices
from kilnlm.runtime.errors import UserError, first_line

TokenFormat = Literal["llm.c", "npy", "megatron", "raw"]

# An llm.c header is 256 int32, of which the first three are a magic number, a version and the token count.
_LLMC_HEADER_BYTES = 1024
_LLMC_HEADER_FIELDS = struct.Struct("<3i")
# By magic number, for GPT-2 and for Llama 3: the dtype, and the id that starts each document.
_LLMC_TOKEN_FILES = {20240520: ("<u2", 50256), 20240801: ("<u4", 128000)}
_LLMC_OTHER_FILES = (20240522, 20240326, 20240327, 20240328)  # models, tokenizers and evaluation data

# A Megatron .idx starts with: magic, version, dtype code, number of sequences, entries in the document table.
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_MAGIC = b"MMIDIDX\0\0"
_MEGATRON_INTEGER_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}

_MAX_NPY_HEADER_BYTES = 1 << 14  # NumPy itself refuses more than 10,000
_PROBED_ROWS = 16
_MIN_PADDING_IDS = 16  # equal ids at the end of a row; more than the bits of a byte

_DETECTION_BYTES = 4096
_RAW_SUFFIXES = (".bin", ".npy", ".ds")  # OLMo's .npy files have no NumPy header
_TEXT_SUFFIXES = (".txt", ".md", ".json", ".jsonl", ".csv", ".tsv")
_GIT_LFS_POINTER = b"version https://"
_CONTAINER_MAGIC = re.compile(
    rb"\x1f\x8b\x08"  # gzip
    rb"|\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18"  # a Zstandard frame, or a skippable one
    rb"|BZh[1-9]1AY"  # bzip2
    rb"|\xfd7zXZ"  # xz
    rb"|PAR1"  # Parquet
    rb"|ARROW1|\xff{4}"  # an Arrow file or stream
    rb"|PK\x03\x04"  # zip
)
# Control characters that text does not use, and the replacement for invalid UTF-8.
_BINARY_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1a\x1c-\x1f\ufffd]")
_REPLACE_ADVICE = "Download or write it again."


def detect_format(path: Path, *, dtype_declared: bool, among_raw_files: bool = False) -> TokenFormat | None:
    """By content; None for anything but a token file.

    Raw ids have no magic number, so they also need a usual suffix or a declared `data.token_dtype`.
    """
    with path.open("rb") as file:
        head = file.read(_DETECTION_BYTES)
    if int.from_bytes(head[:4], "little") in (*_LLMC_TOKEN_FILES, *_LLMC_OTHER_FILES):
        return "llm.c"
    if head.startswith(npy.MAGIC_PREFIX):
        return "npy"
    if path.suffix == ".bin" and path.with_suffix(".idx").is_file():
        return "megatron"
    if head.startswith(_GIT_LFS_POINTER):
        return None

    has_raw_suffix = path.suffix in _RAW_SUFFIXES
    if has_raw_suffix and dtype_declared:
        return "raw"  # even if its first ids happen to spell a magic number
    if _CONTAINER_MAGIC.match(head):
        return None
    if has_raw_suffix and among_raw_files:
        return "raw"
    may_be_raw = has_raw_suffix or (dtype_declared and path.suffix not in _TEXT_SUFFIXES)
    head_as_text = head.decode(errors="replace")[:-1]  # the last character may have been cut in two
    return "raw" if may_be_raw and _BINARY_CHARACTER.search(head_as_text) else None


def open_array(
    path: Path,
    dtype: DTypeLike,
    file_pool: FilePool,
    *,
    header_bytes: int = 0,
    expected_length: int | None = None,
) -> FileArray:
    """The values from the end of the header to the end of the file."""
    dtype = np.dtype(dtype)
    size = path.stat().st_size - header_bytes
    if expected_length is not None and size != expected_length * dtype.itemsize:
        raise UserError(
            f"{path} should hold {expected_length:,} ids in {expected_length * dtype.itemsize:,} bytes, "
            f"but has {size:,}. {_REPLACE_ADVICE}"
        )
    if size % dtype.itemsize:
        raise UserError(
            f"{path} has {size:,} bytes, which is not a whole number of {dtype.name} ids. "
            "Check --data.token_dtype, and that the file is complete."
        )
    return FileArray(file_pool, str(path.absolute()), header_bytes, dtype, size // dtype.itemsize)


def open_llmc(path: Path, file_pool: FilePool) -> Segment:
    magic, _, num_tokens = _LLMC_HEADER_FIELDS.unpack(file_pool.read(str(path), 0, _LLMC_HEADER_FIELDS.size))
    if magic not in _LLMC_TOKEN_FILES:
        raise UserError(
            f"{path} is an llm.c model, tokenizer or evaluation file, and holds no token stream. "
            "Name only the token shards, as with --data 'folder/*_train_*.bin'."
        )
    dtype, separator_id = _LLMC_TOKEN_FILES[magic]
    token_ids = open_array(
        path, dtype, file_pool, header_bytes=_LLMC_HEADER_BYTES, expected_length=num_tokens
    )
    return Segment(token_ids, separator_id=separator_id, separator_is_bos=True)


def open_npy(path: Path, file_pool: FilePool) -> Segment:
    with path.open("rb") as file:
        head = io.BytesIO(file.read(_MAX_NPY_HEADER_BYTES))  # a damaged header may claim gigabytes
        try:
            major_version, _ = npy.read_magic(head)
            read_header = npy.read_array_header_1_0 if major_version == 1 else npy.read_array_header_2_0
            shape, fortran_order, dtype = read_header(head)
            if min(shape, default=0) < 0:
                raise ValueError(f"its shape is {shape}")
        except Exception as error:  # the header is Python source, and NumPy passes on what parsing it raises
            raise UserError(
                f"{path} has a damaged .npy header: {first_line(error)}. {_REPLACE_ADVICE}"
            ) from None
        header_bytes = head.tell()
    order_matters = sum(size > 1 for size in shape) > 1
    if dtype.kind not in "iu" or (fortran_order and order_matters):
        order = " in Fortran order" if fortran_order else ""
        raise UserError(
            f"{path} holds {dtype}{order}. Save the ids as integers in C order, "
            "as with numpy.ascontiguousarray(ids, 'uint32')."
        )
    token_ids = open_array(
        path, dtype, file_pool, header_bytes=header_bytes, expected_length=math.prod(shape)
    )
    if order_matters:
        _warn_if_padded(token_ids, row_length=shape[-1])
    return Segment(token_ids)


def _warn_if_padded(token_ids: FileArray, row_length: int) -> None:
    """The rows of an array are joined, which is right for packed sequences only."""
    if row_length < 2 * _MIN_PADDING_IDS or len(token_ids) == 0:
        return
    last_row = len(token_ids) // row_length - 1
    stops = [(row + 1) * row_length for row in evenly_spaced(last_row, _PROBED_ROWS)]
    row_ends = [token_ids.read(stop - _MIN_PADDING_IDS, stop) for stop in stops]
    if 2 * sum(ids.min() == ids.max() for ids in row_ends) > len(row_ends):
        notices.warn(
            f"Most rows of {token_ids.path} end in padding, which is trained on like any other id. "
            "Save the rows without it, as `input_ids` in JSONL or Parquet."
        )


@dataclass(frozen=True)
class _DocumentEnds(FileArray):
    """The document index of another program. It may be too large to check at once, so each read is checked."""

    token_ids: FileArray

    def read(self, start: int, stop: int) -> NDArray[np.int64]:
        before = min(start, 1)  # the entry before must be in order too
        ends = self._read_positions(start - before, stop)
        if len(ends) and (ends[0] < 0 or ends[-1] > len(self.token_ids) or (ends[1:] < ends[:-1]).any()):
            raise UserError(f"{self.path} has a damaged document table. {_REPLACE_ADVICE}")
        return ends[before:]

    def _read_positions(self, start: int, stop: int) -> NDArray[np.int64]:
        return super().read(start, stop)


@dataclass(frozen=True)
class _MegatronDocumentEnds(_DocumentEnds):
    """Megatron's document table counts in sequences. This reads it as token positions."""

    sequence_pointers: FileArray
    """The byte at which each sequence starts in the .bin."""

    def _read_positions(self, start: int, stop: int) -> NDArray[np.int64]:
        sequences = super()._read_positions(start, stop)
        if len(sequences) == 0:
            return sequences
        first, last = int(sequences[0]), int(sequences[-1])
        looks_sorted = first == sequences.min() and last == sequences.max()
        if not looks_sorted or first < 0 or last > len(self.sequence_pointers):
            raise UserError(f"{self.path} has a damaged document table. {_REPLACE_ADVICE}")
        sequence_starts = self.sequence_pointers.read(first, last + 1) // self.token_ids.dtype.itemsize
        # The last document ends at a sequence that does not exist: the end of the file.
        return np.append(sequence_starts, len(self.token_ids))[sequences - first]


def open_megatron(path: Path, file_pool: FilePool) -> Segment:
    index_path = path.with_suffix(".idx").absolute()
    header = file_pool.read(str(index_path), 0, _MEGATRON_HEADER.size)
    magic, version, dtype_code, num_sequences, num_document_entries = _MEGATRON_HEADER.unpack(header)
    if magic != _MEGATRON_MAGIC or version != 1 or dtype_code not in _MEGATRON_INTEGER_DTYPES:
        raise UserError(
            f"{index_path} is not a Megatron index of integer ids (MMIDIDX, version 1). Preprocess the data "
            f"again with the mmap implementation, or move the index away to read {path.name} as raw ids."
        )

    # Three tables follow: the sequences' lengths, their byte pointers, and the documents.
    int32, int64 = np.dtype("<i4"), np.dtype("<i8")
    lengths_offset = _MEGATRON_HEADER.size
    pointers_offset = lengths_offset + num_sequences * int32.itemsize
    documents_offset = pointers_offset + num_sequences * int64.itemsize
    if index_path.stat().st_size < documents_offset + num_document_entries * int64.itemsize:
        raise UserError(f"{index_path} is cut short. {_REPLACE_ADVICE}")
    lengths = FileArray(file_pool, str(index_path), lengths_offset, int32, num_sequences)
    pointers = FileArray(file_pool, str(index_path), pointers_offset, int64, num_sequences)

    dtype = np.dtype(_MEGATRON_INTEGER_DTYPES[dtype_code])
    num_tokens = 0
    if num_sequences:
        num_tokens = pointers[num_sequences - 1] // dtype.itemsize + lengths[num_sequences - 1]
    token_ids = open_array(path, dtype, file_pool, expected_length=num_tokens)

    # The table's first entry is the 0 at which the first document starts.
    num_documents = max(0, num_document_entries - 1)
    document_ends = _MegatronDocumentEnds(
        file_pool,
        str(index_path),
        documents_offset + int64.itemsize,
        int64,
        num_documents,
        token_ids,
        pointers,
    )
    covers_all_tokens = num_documents > 0 and document_ends[num_documents - 1] == num_tokens
    return Segment(token_ids, document_ends if covers_all_tokens else None)


def open_raw(path: Path, itemsize: int, file_pool: FilePool) -> Segment:
    """Unsigned ids with no header, with datatrove's document index and loss mask where they lie beside."""
    token_ids = open_array(path, f"<u{itemsize}", file_pool)
    document_ends = loss_mask = None
    if index_path := _find_sidecar(path, ".index"):
        index = open_array(index_path, "<i8", file_pool)
        document_ends = _DocumentEnds(file_pool, index.path, 0, index.dtype, len(index), token_ids)
    if mask_path := _find_sidecar(path, ".loss"):
        loss_mask = open_array(mask_path, "u1", file_pool, expected_length=len(token_ids))
    return Segment(token_ids, document_ends, loss_mask=loss_mask)


def read_recorded_itemsize(path: Path, file_pool: FilePool) -> int | None:
    """The bytes per id of a raw file, where datatrove's sidecar files tell."""
    itemsize = None
    if metadata_path := _find_sidecar(path, ".metadata"):
        # The first line is "tokenizer name|bytes per id", or the name alone for 2 bytes.
        line = metadata_path.read_text("utf-8", "replace").partition("\n")[0]
        tokenizer_name, *fields = line.strip().split("|")
        notices.note(f"The token files in {path.parent} were made with the tokenizer {tokenizer_name}.")
        itemsize = 4 if fields and fields[-1] == "4" else 2
    if index_path := _find_sidecar(path, ".index"):
        document_ends = open_array(index_path, "<u8", file_pool)
        num_tokens = document_ends[len(document_ends) - 1]
        file_size = path.stat().st_size
        if file_size not in (2 * num_tokens, 4 * num_tokens):
            raise UserError(
                f"{index_path} counts {num_tokens:,} ids, which does not fit the size of {path.name}. "
                f"{_REPLACE_ADVICE}"
            )
        if num_tokens:
            itemsize = file_size // num_tokens
    return itemsize


def _find_sidecar(path: Path, suffix: str) -> Path | None:
    sidecar = path.with_name(path.name + suffix)
    return sidecar if sidecar.is_file() and sidecar.stat().st_size else None
