"""The file format of a cached token shard. A shard is written atomically and never changed.

The first line is a JSON header. Its "columns" gives the dtype and the length of each array, and the arrays
follow in that order, with nothing between them:

    kept ids       uint16, or uint32 where an id needs it: the token ids of the training documents
    kept ends      int64: for each document that ends in this shard, the position after its last token
    kept hashes    uint64: for each of those documents, the XXH3 hash of its content
    kept counted   uint8: the loss mask. Only where the data has labels
    held ...       the same arrays for the documents that their hash selects for validation
    places         int64: for each validation document, the training tokens before it in the source

The two sections make the validation split a view that copies nothing, and "places" restores the source's
order. A checksum lies beside the shard.
"""

import os
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import numpy as np
import orjson
from numpy.typing import NDArray
from pydantic import BaseModel, Field

from kilnlm.data.store.checksums import has_checksum, matches_checksum, write_checksum
from kilnlm.data.store.file_arrays import FileArray, FilePool
from kilnlm.data.store.skip_counts import SkipCounts
from kilnlm.data.store.token_store import Segment, iter_blocks
from kilnlm.runtime.files import atomic_file

# What the file calls its training and validation sections.
_TRAIN = "kept"
_VAL = "held"
_MAX_HEADER_BYTES = 1 << 20
_SUSPECT_ZERO_IDS = 32  # in a row. Text has no such run, and a lost disk block has 256 or more

_Size = Annotated[int, Field(ge=0, lt=2**63)]
_Hash = Annotated[int, Field(ge=0, lt=2**64)]


class DamagedShard(Exception):
    """Its text completes "The cached shard ..."."""


class _SectionHeader(BaseModel, strict=True):
    text_bytes: _Size | None
    longest: _Size


class _Header(BaseModel, strict=True, extra="allow"):
    """The first line of a shard. `ShardInfo` says what the keys mean."""

    columns: dict[str, tuple[Literal["u1", "<u2", "<u4", "<u8", "<i8"], _Size]]
    kept: _SectionHeader
    held: _SectionHeader
    size: _Size
    highest_id: _Size
    hash_sums: tuple[_Hash, _Hash]
    skipped: dict[str, _Size]
    examples: dict[str, list[str]]
    skipped_bytes: _Size = 0
    warnings: list[tuple[str, list[str], _Size]] = []
    cursor: tuple[_Size, _Size, _Size] | None
    open_tokens: _Size
    fraction: Annotated[float, Field(ge=0, le=2)]
    last: bool


class ReadPosition(NamedTuple):
    """A place between two records of a source, from which reading can resume."""

    input_index: int
    records_read: int = 0
    """Of that input."""
    documents_kept: int = 0
    """For `data.max_rows`."""


@dataclass(frozen=True)
class ShardInfo:
    """What the header says about the shard as a whole."""

    input_bytes: int
    """The size of its documents before tokenizing: UTF-8 bytes, or 4 per id where they came as ids."""
    max_token_id: int
    hash_sum: int
    """The sum of its documents' hashes, modulo 2**64."""
    weighted_hash_sum: int
    """The same with each hash multiplied by its document's number in the shard, from 1."""
    skipped: SkipCounts
    resume_position: ReadPosition | None
    """Where the next shard starts. None if that is inside a long document."""
    unfinished_tokens: int
    """The tokens so far of a document that goes on in the next shard."""
    source_fraction: float
    """The fraction of the source that was read by the end of this shard."""
    is_last: bool
    """Of its partition."""


@dataclass(frozen=True)
class Shard:
    train: Segment
    val: Segment
    val_positions: FileArray
    """For each validation document, the training tokens before it in the source."""
    info: ShardInfo

    @property
    def num_tokens(self) -> int:
        return len(self.train.token_ids) + len(self.val.token_ids)

    def iter_in_source_order(self) -> Iterator[NDArray[Any]]:
        """The token ids of both sections, with each validation document back in its place."""
        train_ids, val_ids = self.train.token_ids, self.val.token_ids
        assert self.val.document_ends is not None
        positions = self.val_positions.read(0, self.val.num_documents).tolist()
        ends = self.val.document_ends.read(0, self.val.num_documents).tolist()
        train_start = val_start = 0
        for train_stop, val_stop in zip(positions, ends, strict=True):
            yield from iter_blocks(train_ids.slice(train_start, train_stop))
            yield val_ids.read(val_start, val_stop)
            train_start, val_start = train_stop, val_stop
        yield from iter_blocks(train_ids.slice(train_start, len(train_ids)))


@dataclass
class SectionBuffer:
    """The training or validation section of a shard before it is written. Each array is a list of parts."""

    token_ids: list[NDArray[Any]] = field(default_factory=list)
    document_ends: list[NDArray[np.int64]] = field(default_factory=list)
    document_hashes: list[NDArray[np.uint64]] = field(default_factory=list)
    loss_mask: list[NDArray[np.bool_]] = field(default_factory=list)
    num_tokens: int = 0
    text_bytes: int = 0
    max_document_length: int = 0


def token_dtype(max_token_id: int) -> str:
    return "<u2" if max_token_id < 2**16 else "<u4"


def bytes_per_token_id(vocab_size: int) -> int:
    return np.dtype(token_dtype(vocab_size - 1)).itemsize


def write_shard(
    path: Path,
    train: SectionBuffer,
    val: SectionBuffer,
    val_positions: list[NDArray[np.int64]],
    info: ShardInfo,
    *,
    has_labels: bool,
    is_text: bool,
) -> None:
    arrays: dict[str, tuple[str, list[NDArray[Any]]]] = {}
    section_headers = {}
    for name, section in ((_TRAIN, train), (_VAL, val)):
        arrays[f"{name} ids"] = (token_dtype(info.max_token_id), section.token_ids)
        arrays[f"{name} ends"] = ("<i8", section.document_ends)
        arrays[f"{name} hashes"] = ("<u8", section.document_hashes)
        if has_labels:
            arrays[f"{name} counted"] = ("u1", section.loss_mask)
        section_headers[name] = {
            "text_bytes": section.text_bytes if is_text else None,
            "longest": section.max_document_length,
        }
    arrays["places"] = ("<i8", val_positions)

    columns = {name: [dtype, sum(map(len, parts))] for name, (dtype, parts) in arrays.items()}
    header = {"columns": columns, **section_headers, **_info_to_header(info)}
    with atomic_file(path) as file:
        file.write(orjson.dumps(header) + b"\n")
        for dtype, parts in arrays.values():
            for part in parts:
                file.write(np.ascontiguousarray(part, dtype).data)
    write_checksum(path)


def read_shard(path: Path, file_pool: FilePool, *, verify: bool) -> Shard:
    """Reads the header alone, unless it is to `verify` the content. Raises `DamagedShard`."""
    try:
        shard = _parse_shard(path, file_pool)
    except (ValueError, KeyError):
        raise DamagedShard("is damaged") from None
    if verify and not has_checksum(path):
        _check_consistency(path)
    elif verify and not matches_checksum(path):
        raise DamagedShard("is damaged")
    return shard


def _check_consistency(path: Path) -> None:
    """What can be told of a shard without a checksum."""
    with closing(FilePool()) as file_pool:  # another pool would go on reading the file once it is replaced
        shard = _parse_shard(path, file_pool)
        hash_sum = 0
        for section in (shard.train, shard.val):
            assert section.document_ends is not None and section.document_hashes is not None
            token_ids = section.token_ids.read(0, len(section.token_ids))
            ends = section.document_ends.read(0, section.num_documents)
            hash_sum += int(section.document_hashes.read(0, section.num_documents).sum())
            is_index_sound = (np.diff(ends, prepend=0, append=len(token_ids)) >= 0).all()
            if not is_index_sound or token_ids.max(initial=0) > shard.info.max_token_id:
                raise DamagedShard("is damaged")
            if bytes(_SUSPECT_ZERO_IDS * token_ids.itemsize) in token_ids.tobytes():
                raise DamagedShard("has a run of zeros, and no checksum to show that it is whole")
        if hash_sum % 2**64 != shard.info.hash_sum:
            raise DamagedShard("is damaged")


def _parse_shard(path: Path, file_pool: FilePool) -> Shard:
    with path.open("rb") as file:
        header = _Header.model_validate_json(file.readline(_MAX_HEADER_BYTES)).model_dump()
        offset = file.tell()
        file_size = file.seek(0, os.SEEK_END)
    arrays = {}
    for name, (dtype, length) in header["columns"].items():
        arrays[name] = FileArray(file_pool, str(path), offset, np.dtype(dtype), length)
        offset += length * arrays[name].dtype.itemsize
    if offset != file_size or len(arrays["places"]) != len(arrays[f"{_VAL} ends"]):
        raise ValueError("its size is wrong")

    def section(name: str) -> Segment:
        if len(arrays[f"{name} hashes"]) != len(arrays[f"{name} ends"]):
            raise ValueError("its index is wrong")
        return Segment(
            token_ids=arrays[f"{name} ids"],
            document_ends=arrays[f"{name} ends"],
            document_hashes=arrays[f"{name} hashes"],
            loss_mask=arrays.get(f"{name} counted"),
            text_bytes=header[name]["text_bytes"],
            max_document_length=header[name]["longest"],
        )

    return Shard(section(_TRAIN), section(_VAL), arrays["places"], _info_from_header(header))


def _info_to_header(info: ShardInfo) -> dict[str, Any]:
    # Keys that have a default are left out at it, so that a shard has the bytes that release 0.1.0 gave it.
    fields = _Header.model_fields
    skipped = {
        key: value
        for key, value in info.skipped.to_header().items()
        if value or (key in fields and fields[key].is_required())
    }
    return {
        "size": info.input_bytes,
        "highest_id": info.max_token_id,
        "hash_sums": [info.hash_sum, info.weighted_hash_sum],
        **skipped,
        "cursor": None if info.resume_position is None else list(info.resume_position),
        "open_tokens": info.unfinished_tokens,
        "fraction": info.source_fraction,
        "last": info.is_last,
    }


def _info_from_header(header: dict[str, Any]) -> ShardInfo:
    hash_sum, weighted_hash_sum = header["hash_sums"]
    return ShardInfo(
        input_bytes=header["size"],
        max_token_id=header["highest_id"],
        hash_sum=hash_sum,
        weighted_hash_sum=weighted_hash_sum,
        skipped=SkipCounts.from_header(header),
        resume_position=None if header["cursor"] is None else ReadPosition(*header["cursor"]),
        unfinished_tokens=header["open_tokens"],
        source_fraction=header["fraction"],
        is_last=header["last"],
    )


def documents_checksum(shards: list[Shard]) -> int:
    """The sum of number * hash over all documents, numbered from 1 through the whole source, modulo 2**64.

    It changes with any document's content or place, but not with the shards' boundaries, and it needs only
    the headers.
    """
    checksum = 0
    documents_before = 0
    for shard in shards:
        checksum += documents_before * shard.info.hash_sum + shard.info.weighted_hash_sum
        documents_before += shard.train.num_documents + shard.val.num_documents
    return checksum % 2**64
