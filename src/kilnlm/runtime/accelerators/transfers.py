"""Copies between the host and a device that do not make the host wait for the device's queue."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kilnlm.runtime.arithmetic import round_up

_MAX_KEPT_SOURCES = 512  # about a hundred micro batches
_MAX_KEPT_BYTES = 2**28
_ALIGNMENT = 64  # bytes; a tensor in a shared block must at least begin at a multiple of its element size

_kept_sources: list[Tensor] = []


def to_device(values: NDArray[Any] | Tensor, device: torch.device) -> Tensor:
    """Queue the copy, and return at once. Off the CPU, the caller may then change or drop `values`."""
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(np.ascontiguousarray(values))
    if device.type == "cpu":
        return tensor
    staged = tensor.new_empty(tensor.shape, pin_memory=device.type == "cuda").copy_(tensor)
    if device.type == "mps":
        _keep_until_read(staged)
    return staged.to(device, non_blocking=True)


def _keep_until_read(source: Tensor) -> None:
    """Metal reads the source in place when its turn comes, and torch lets it be freed before (pytorch issue 189690)."""
    kept_bytes = sum(kept.nbytes for kept in _kept_sources)
    if len(_kept_sources) >= _MAX_KEPT_SOURCES or kept_bytes >= _MAX_KEPT_BYTES:
        torch.mps.synchronize()
        _kept_sources.clear()
    _kept_sources.append(source)


class PinnedMirror:
    """A place in pinned host memory for each of some CUDA tensors, and a stream of its own that fills them."""

    def __init__(self, tensors: Sequence[Tensor], device: torch.device, max_bytes: float) -> None:
        """Raises a MemoryError where it would take more than `max_bytes`, or the driver refuses to pin so much."""
        block_sizes, places = _pack([round_up(tensor.nbytes, _ALIGNMENT) for tensor in tensors])
        if sum(block_sizes) > max_bytes:
            raise MemoryError("the host has too little free memory")
        try:
            blocks = [torch.empty(size, dtype=torch.uint8, pin_memory=True) for size in block_sizes]
        except RuntimeError as error:
            raise MemoryError("the driver refused to pin so much") from error
        self.tensors = [
            blocks[block][start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
            for tensor, (block, start) in zip(tensors, places, strict=True)
        ]
        """Not to be read between `start_copy` and its arrival."""
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._arrival = torch.cuda.Event()

    def start_copy(self, tensors: Sequence[Tensor]) -> None:
        """Of the values that they have once the work queued so far is done. Later work runs beside the copy."""
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(self._stream):
            for place, tensor in zip(self.tensors, tensors, strict=True):
                place.copy_(tensor, non_blocking=True)
                if tensor.is_cuda:
                    tensor.record_stream(self._stream)  # or its memory might be reused under the copy
        self._arrival.record(self._stream)

    def hold_back_later_work(self) -> None:
        """The training stream waits for the copy, so what is queued next may change the tensors. The host goes on."""
        torch.cuda.current_stream(self._device).wait_event(self._arrival)

    def has_arrived(self) -> bool:
        return self._arrival.query()

    def wait(self) -> None:
        self._arrival.synchronize()


@dataclass
class _Block:
    size: int
    used: int = 0


def _pack(sizes: Sequence[int]) -> tuple[list[int], list[tuple[int, int]]]:
    """The sizes of some blocks, and for each of `sizes` its block and its offset there: first fit, largest first.

    torch rounds each pinned allocation up to a power of two, so one for each tensor, or one for all, could take
    twice the memory. These blocks are powers of two already.
    """
    blocks: list[_Block] = []
    places = {}
    remaining = sum(sizes)
    for index, size in sorted(enumerate(sizes), key=lambda item: -item[1]):
        chosen = next(
            (number for number, block in enumerate(blocks) if block.size - block.used >= size), None
        )
        if chosen is None:
            chosen = len(blocks)
            # The largest that the rest can fill, unless this one needs more.
            exponent = max(remaining.bit_length() - 1, (size - 1).bit_length())
            blocks.append(_Block(2**exponent))
        places[index] = (chosen, blocks[chosen].used)
        blocks[chosen].used += size
        remaining -= size
    return [block.size for block in blocks], [places[index] for index in range(len(sizes))]
