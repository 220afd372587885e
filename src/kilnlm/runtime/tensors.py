"""Safetensors files, written a tensor at a time and read by rows, so that neither needs a whole model in memory."""

import json
import math
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from torch import Tensor

from kilnlm.runtime.errors import UserError, first_line

_CODES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.int64: "I64",
    torch.int32: "I32",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def write_tensors(
    path: Path,
    specs: Mapping[str, Spec],
    fetch: Callable[[str], Tensor],
    metadata: Mapping[str, str] | None = None,
) -> str:
    """Write `fetch(name)` for each name in turn, and return the file's checksum."""
    header: dict[str, object] = {"__metadata__": {"format": "pt", **(metadata or {})}}
    end = 0
    for name, spec in specs.items():
        header[name] = {
            "dtype": _CODES[spec.dtype],
            "shape": spec.shape,
            "data_offsets": [end, end + spec.nbytes],
        }
        end += spec.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    text = len(text).to_bytes(8, "little") + text
    digest = xxhash.xxh3_128(text)
    with path.open("wb") as file:
        file.write(text)
        for name, spec in specs.items():
            raw = fetch(name).to("cpu", spec.dtype).reshape(-1).view(torch.uint8).numpy().data
            digest.update(raw)
            file.write(raw)
    return digest.hexdigest()


class TensorFiles:
    """Tensors spread over files, whole or in runs of rows. A file's `starts` metadata says where its runs begin."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self.specs: dict[str, Spec] = {}
        self._runs: dict[str, list[tuple[int, int, Path]]] = {}
        dtypes = {code: dtype for dtype, code in _CODES.items()}
        for path in paths:
            try:
                with safe_open(path, "pt") as file:
                    starts = json.loads((file.metadata() or {}).get("starts", "{}"))
                    for name in file.offset_keys():
                        part = file.get_slice(name)
                        shape, start = tuple(part.get_shape()), starts.get(name, 0)
                        runs = self._runs.setdefault(name, [])
                        runs.append((start, start + (shape[0] if shape else 1), path))
                        whole = (max(end for _, end, _ in runs), *shape[1:]) if shape else ()
                        self.specs[name] = Spec(whole, dtypes.get(part.get_dtype(), torch.float32))
            except (SafetensorError, OSError) as error:
                raise UserError(f"Cannot read {path}: {first_line(error)}. Restore the file.") from None

    def read(self, name: str, rows: range | None = None) -> Tensor:
        shape, dtype = self.specs[name]
        rows = range(shape[0] if shape else 1) if rows is None else rows
        pieces = []
        for start, end, path in sorted(self._runs[name]):
            low, high = max(start, rows.start), min(end, rows.stop)
            if low < high:
                with safe_open(path, "pt") as file:  # opened anew, so that mapped pages do not pile up
                    if not shape:
                        return file.get_tensor(name)
                    pieces.append(file.get_slice(name)[low - start : high - start])
        if sum(map(len, pieces)) != len(rows):
            raise UserError(
                f"Rows of {name} are missing beside {self._runs[name][0][2]}. Restore the whole folder."
            )
        return torch.cat(pieces) if pieces else torch.empty((0, *shape[1:]), dtype=dtype)


class HeldTensors:
    """Tensors in memory, read as files are."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        self.specs = {name: Spec(tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()}

    def read(self, name: str, rows: range | None = None) -> Tensor:
        return self._tensors[name] if rows is None else self._tensors[name][rows.start : rows.stop]


Tensors = TensorFiles | HeldTensors
