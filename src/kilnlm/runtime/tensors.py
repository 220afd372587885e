"""Safetensors files, written a tensor at a time and read by rows, so that neither needs a whole model in memory."""

import copy
import json
import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kilnlm.runtime.arithmetic import round_up
from kilnlm.runtime.errors import UserError, first_line

_DTYPE_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint32: "U32",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}
_DTYPES_BY_CODE = {code: dtype for dtype, code in _DTYPE_CODES.items()}

# A safetensors file is the length of its header, the header as JSON padded with spaces, and the tensors' bytes.
_HEADER_LENGTH_BYTES = 8
_HEADER_ALIGNMENT = 8


class TensorSpec(NamedTuple):
    """A tensor's shape and dtype."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def write_tensors(
    path: Path,
    specs: Mapping[str, TensorSpec],
    fetch: Callable[[str], Tensor],
    metadata: Mapping[str, str] | None = None,
) -> str:
    """Write `fetch(name)` for each name in turn, and return the file's checksum.

    The library's `save_file` needs all tensors at once.
    """
    header = _encode_header(specs, metadata or {})
    digest = xxhash.xxh3_128(header)
    with path.open("wb") as file:
        file.write(header)
        for name, spec in specs.items():
            values = fetch(name).to("cpu", spec.dtype).reshape(-1)
            raw = values.view(torch.uint8).numpy().data  # through uint8, as NumPy has no bfloat16
            digest.update(raw)
            file.write(raw)
    return digest.hexdigest()


def _encode_header(specs: Mapping[str, TensorSpec], metadata: Mapping[str, str]) -> bytes:
    header: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    offset = 0
    for name, spec in specs.items():
        header[name] = {
            "dtype": _DTYPE_CODES[spec.dtype],
            "shape": spec.shape,
            "data_offsets": [offset, offset + spec.nbytes],
        }
        offset += spec.nbytes
    encoded = json.dumps(header).encode()
    padded = encoded.ljust(round_up(len(encoded), _HEADER_ALIGNMENT))
    return len(padded).to_bytes(_HEADER_LENGTH_BYTES, "little") + padded


class _Shard(NamedTuple):
    """The rows of a tensor that one file holds."""

    start: int
    stop: int
    path: Path
    stored_name: str


def _row_count(shape: tuple[int, ...]) -> int:
    """A scalar counts as one row."""
    return shape[0] if shape else 1


class TensorFiles:
    """Tensors spread over files, each whole or sharded along its first dimension, as FSDP shards it.

    A file's `starts` metadata gives the first row of each shard in it.
    """

    def __init__(self, paths: Iterable[Path]) -> None:
        self.specs: dict[str, TensorSpec] = {}
        """Of the whole tensors."""
        self._shards: dict[str, list[_Shard]] = {}
        for path in paths:
            try:
                self._index_file(path)
            except (SafetensorError, OSError, ValueError) as error:
                raise UserError(f"Cannot read {path}: {first_line(error)}. Restore the file.") from None

    def _index_file(self, path: Path) -> None:
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            starts = json.loads(metadata.get("starts", "{}"))
            for name in file.offset_keys():
                stored = file.get_slice(name)
                shape = tuple(stored.get_shape())
                start = starts.get(name, 0)
                shards = self._shards.setdefault(name, [])
                if "starts" not in metadata:  # a whole tensor; as in transformers, the last file's counts
                    shards.clear()
                shards.append(_Shard(start, start + _row_count(shape), path, name))
                if shape:
                    shape = (max(shard.stop for shard in shards), *shape[1:])
                self.specs[name] = TensorSpec(shape, _DTYPES_BY_CODE.get(stored.get_dtype(), torch.float32))

    def renamed(self, new_names: Mapping[str, str]) -> "TensorFiles":
        """The same tensors, some of them under other names."""
        view = copy.copy(self)
        view.specs = {new_names.get(name, name): spec for name, spec in self.specs.items()}
        view._shards = {new_names.get(name, name): shards for name, shards in self._shards.items()}
        return view

    def read(self, name: str, rows: range | None = None) -> Tensor:
        """These rows of a tensor, or all of it, from whichever shards hold them."""
        shape, dtype = self.specs[name]
        if rows is None:
            rows = range(_row_count(shape))
        slices = []
        for shard in sorted(self._shards[name]):
            start = max(shard.start, rows.start)
            stop = min(shard.stop, rows.stop)
            if start >= stop:
                continue
            with safe_open(shard.path, "pt") as file:  # opened anew, so that mapped pages do not pile up
                if not shape:
                    return file.get_tensor(shard.stored_name).clone()  # a view would keep the file mapped
                slices.append(file.get_slice(shard.stored_name)[start - shard.start : stop - shard.start])
        if sum(len(part) for part in slices) != len(rows):
            raise UserError(
                f"Rows of {name} are missing beside {self._shards[name][0].path}. Restore the whole folder."
            )
        if not slices:
            return torch.empty((0, *shape[1:]), dtype=dtype)
        return torch.cat(slices)


class InMemoryTensors:
    """Tensors in memory, with the interface of `TensorFiles`."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        self.specs = {name: TensorSpec(tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()}

    def read(self, name: str, rows: range | None = None) -> Tensor:
        tensor = self._tensors[name]
        return tensor if rows is None else tensor[rows.start : rows.stop]


Tensors = TensorFiles | InMemoryTensors
