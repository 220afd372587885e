"""The cached shard: one file, whole or absent, with a JSON header and then its arrays.

Documents that their hash marks for holding out have arrays of their own, so the split is only a view.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from kilnlm.data.store.file_arrays import Column, OpenFiles
from kilnlm.data.store.token_store import BLOCK, Span
from kilnlm.data.store.validation_split import is_held
from kilnlm.data.tokenize.chunks import Bundle, Cursor, Skips
from kilnlm.runtime.files import atomic_file

_SECTIONS = ("kept", "held")
_WORD = 2**64


@dataclass(frozen=True)
class Shard:
    kept: Span
    held: Span
    places: Column
    """For each held document, how many kept ids came before it in the source."""
    size: int
    """The sum of its bundles' sizes."""
    highest_id: int
    hash_sums: tuple[int, int]
    """The sum of its documents' hashes, plain and weighted by their number in the shard from 1."""
    skips: Skips
    cursor: Cursor | None
    open_tokens: int
    """The ids so far of a document that goes on in the next shard."""
    fraction: float
    last: bool

    def in_source_order(self) -> Iterator[NDArray[Any]]:
        kept, held = self.kept.ids, self.held.ids
        assert self.held.ends is not None
        places, ends = (column.read(0, len(column)).tolist() for column in (self.places, self.held.ends))
        kept_at = held_at = 0
        for place, end in zip([*places, len(kept)], [*ends, len(held)], strict=True):
            yield from (kept.read(at, min(place, at + BLOCK)) for at in range(kept_at, place, BLOCK))
            yield held.read(held_at, end)
            kept_at, held_at = place, end


def read_shard(path: Path, files: OpenFiles) -> Shard:
    """Raises ValueError if the file is damaged."""
    with path.open("rb") as file:
        header = orjson.loads(file.readline())
        offset, actual = file.tell(), file.seek(0, 2)
    columns = {}
    for name, (dtype, count) in header["columns"].items():
        columns[name] = Column(files, str(path), offset, np.dtype(dtype), count)
        offset += count * columns[name].dtype.itemsize
    if offset != actual:
        raise ValueError("its size is wrong")
    kept, held = (
        Span(
            columns[f"{section} ids"],
            columns[f"{section} ends"],
            columns[f"{section} hashes"],
            columns.get(f"{section} counted"),
            **header[section],
        )
        for section in _SECTIONS
    )
    return Shard(
        kept,
        held,
        columns["places"],
        skips=Skips(Counter(header["skipped"]), header["examples"]),
        cursor=header["cursor"] and Cursor(*header["cursor"]),
        hash_sums=(header["hash_sums"][0], header["hash_sums"][1]),
        **{key: header[key] for key in ("size", "highest_id", "open_tokens", "fraction", "last")},
    )


@dataclass(frozen=True)
class Tokens:
    """The ids of a bundle's items end to end, marks included."""

    ids: NDArray[Any]
    lengths: NDArray[np.int64]
    counted: NDArray[np.bool_] | None = None


class ShardWriter:
    def __init__(self, val_fraction: float, open_tokens: int) -> None:
        self.size, self.open_tokens = 0, open_tokens
        self._val_fraction = val_fraction
        self._arrays: dict[str, list[NDArray[Any]]] = defaultdict(list)
        self._tokens: Counter[str] = Counter()
        self._text_bytes: Counter[str] = Counter()
        self._longest = dict.fromkeys(_SECTIONS, 0)
        self._hashes: list[int] = []
        self._skips = Skips()
        self._highest, self._labelled, self._all_text = 0, False, True

    def add(self, bundle: Bundle, tokens: Tokens) -> None:
        self._bundle = bundle
        self.size += sum(bundle.sizes)
        self._skips.update(bundle.skips)
        self._hashes += bundle.hashes
        self._highest = max(self._highest, int(tokens.ids.max(initial=0)))
        self._labelled |= tokens.counted is not None
        self._all_text &= not bundle.items or isinstance(bundle.items[0], str)
        ids = tokens.ids.astype(self._dtype)
        counted = np.broadcast_to(True, ids.shape) if tokens.counted is None else tokens.counted

        lengths, hashes, sizes = tokens.lengths, np.array(bundle.hashes, np.uint64), np.array(bundle.sizes)
        # The hash of a long document is known too late, so it is never held out by hash.
        held = is_held(hashes, self._val_fraction) if bundle.context is None else np.zeros(1, bool)
        self._arrays["places"].append(self._tokens["kept"] + np.cumsum(lengths * ~held)[held])
        for section, chosen in zip(_SECTIONS, (~held, held), strict=True):
            among = slice(None) if chosen.all() else np.repeat(chosen, lengths) if chosen.any() else slice(0)
            self._arrays[f"{section} ids"].append(ids[among])
            self._arrays[f"{section} counted"].append(
                counted[among] if tokens.counted is not None else counted[: lengths[chosen].sum()]
            )
            if len(hashes):
                self._arrays[f"{section} ends"].append(self._tokens[section] + np.cumsum(lengths[chosen]))
                self._arrays[f"{section} hashes"].append(hashes[chosen])
                longest = int((lengths[chosen] + self.open_tokens).max(initial=0))
                self._longest[section] = max(self._longest[section], longest)
            self._tokens[section] += int(lengths[chosen].sum())
            self._text_bytes[section] += int(sizes[chosen].sum())
        self.open_tokens = 0 if bundle.cursor else self.open_tokens + len(ids)

    @property
    def _dtype(self) -> str:
        return "<u2" if self._highest < 2**16 else "<u4"

    def write(self, path: Path) -> None:
        kinds = {"ids": self._dtype, "ends": "<i8", "hashes": "<u8"} | (
            {"counted": "u1"} if self._labelled else {}
        )
        dtypes = {f"{section} {name}": kinds[name] for section in _SECTIONS for name in kinds} | {
            "places": "<i8"
        }
        hashes = np.array(self._hashes, np.uint64)
        header = {
            "columns": {name: [dtype, sum(map(len, self._arrays[name]))] for name, dtype in dtypes.items()},
            **{
                section: {
                    "text_bytes": self._text_bytes[section] if self._all_text else None,
                    "longest": self._longest[section],
                }
                for section in _SECTIONS
            },
            "size": self.size,
            "highest_id": self._highest,
            "hash_sums": [
                int(hashes.sum()),
                int((hashes * np.arange(1, len(hashes) + 1, dtype=np.uint64)).sum()),
            ],
            "skipped": dict(self._skips.counts),
            "examples": {
                reason: [place.encode(errors="replace").decode() for place in places]
                for reason, places in self._skips.examples.items()
            },
            "cursor": self._bundle.cursor and list(self._bundle.cursor),
            "open_tokens": self.open_tokens,
            "fraction": self._bundle.fraction,
            "last": self._bundle.last,
        }
        with atomic_file(path) as file:
            file.write(orjson.dumps(header) + b"\n")
            for name, dtype in dtypes.items():
                for array in self._arrays[name]:
                    file.write(np.ascontiguousarray(array, dtype).data)


def documents_digest(shards: list[Shard]) -> int:
    """A hash of all the documents and their order, whatever the shards' boundaries."""
    total = before = 0
    for shard in shards:
        total += before * shard.hash_sums[0] + shard.hash_sums[1]
        before += len(shard.kept.ends or ()) + len(shard.held.ends or ())
    return total % _WORD
