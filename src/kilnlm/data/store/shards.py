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
order.
"""

import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import orjson
from numpy.typing import NDArray

from kilnlm.data.store.file_arrays import FileArray, FilePool
from kilnlm.data.store.skip_counts import SkipCounts
from kilnlm.data.store.token_store import Segment, iter_blocks
from kilnlm.runtime.files import atomic_file

# What the file calls its training and validation sections.
_TRAIN = "kept"
_VAL = "held"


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


def read_shard(path: Path, file_pool: FilePool) -> Shard:
    """Reads the header alone. Raises ValueError, KeyError or TypeError if the file is damaged."""
    with path.open("rb") as file:
        header = orjson.loads(file.readline())
        offset = file.tell()
        file_size = file.seek(0, os.SEEK_END)
    arrays = {}
    for name, (dtype, length) in header["columns"].items():
        arrays[name] = FileArray(file_pool, str(path), offset, np.dtype(dtype), length)
        offset += length * arrays[name].dtype.itemsize
    if offset != file_size:
        raise ValueError("its size is wrong")

    def section(name: str) -> Segment:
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
    # A file name that is not UTF-8 holds surrogates, which JSON cannot.
    examples = {
        reason: [location.encode(errors="replace").decode() for location in locations]
        for reason, locations in info.skipped.examples.items()
    }
    return {
        "size": info.input_bytes,
        "highest_id": info.max_token_id,
        "hash_sums": [info.hash_sum, info.weighted_hash_sum],
        "skipped": dict(info.skipped.counts),
        "examples": examples,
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
        skipped=SkipCounts(Counter(header["skipped"]), header["examples"]),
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
