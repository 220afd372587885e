"""Asynchronous checkpointing: a background thread writes while training goes on.

Copy-on-write. The usual way is to copy all state to host memory first, which stalls training and doubles the
memory. But weights and optimizer state change only in the optimizer's step, so here the writer reads the live
tensors during the next forward and backward pass. Just before that step the trainer calls `release`, which
copies only the tensors that the writer has not reached yet:

    trainer   save() | forward, backward ......... | release() | optimizer step | ...
    writer           | writes from the live tensors            | writes from the copies | manifest, rename

Where the copies would not fit in memory, `release` waits for the writer instead.

Several ranks. Each writes its own shard files into one draft folder, and then a receipt with their checksums.
Rank 0 waits for every receipt, writes the manifest and renames the folder. The ranks meet through the file system
because a collective from this thread could interleave with those of the training step.
"""

import json
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kilnlm.runs.checkpoints import MANIFEST, Checkpoint, write_manifest
from kilnlm.runtime import console
from kilnlm.runtime.devices import free_memory
from kilnlm.runtime.distributed import World
from kilnlm.runtime.errors import KilnError
from kilnlm.runtime.files import (
    UNFINISHED,
    checksum,
    flush,
    publish_folder,
    read_json,
    remove_file,
    remove_folder,
    write_json,
)
from kilnlm.runtime.tensors import TensorSpec, write_tensors

TensorShard = tuple[int, Tensor]
"""A shard of a tensor along dimension 0: the index of its first row, and its rows."""

_MAX_FRACTION_OF_FREE_MEMORY = 0.5  # for the copies; the optimizer's step needs room as well
_RECEIPT_POLL_SECONDS = 0.01


class _NotFinite(Exception):
    """Its argument is the name of a tensor that holds NaN or infinity."""


@dataclass
class CheckpointContents:
    """What one rank puts into a checkpoint."""

    tensors: dict[str, dict[str, TensorShard]]
    """This rank's shards by name, under `weights` and under `optimizer`."""
    write_small_files: Callable[[Path], None]
    """Writes the small files (state, configs, tokenizer) into the given folder. Runs on rank 0."""
    on_published: Callable[[], None]
    """Runs on rank 0 once the checkpoint has its name."""


class AsyncCheckpointSaver:
    """Writes one checkpoint at a time. All public methods are for the training thread."""

    def __init__(self, folder: Path, world: World, timeout: float) -> None:
        self.folder = folder
        self.world = world
        self.timeout = timeout
        """The seconds that rank 0 waits for another rank's receipt."""
        self._writer = ThreadPoolExecutor(1, "kilnlm-save")
        self._pending_save: Future[None] | None = None
        self._abandoned = threading.Event()
        # The lock guards the two fields below it, which both threads use.
        self._lock = threading.Lock()
        self._unwritten: dict[tuple[str, str], Tensor] = {}
        self._unwritten_are_live = False

    def save(self, step: int, contents: CheckpointContents) -> None:
        """Start a save, after any earlier one has ended. Nothing is copied yet."""
        self.wait()
        self._unwritten = {
            (kind, name): tensor
            for kind, shards in contents.tensors.items()
            for name, (_, tensor) in shards.items()
        }
        self._unwritten_are_live = self.world.device.type == "cpu"
        if not self._unwritten_are_live:  # only this thread may use the device
            self._unwritten = {key: tensor.cpu() for key, tensor in self._unwritten.items()}
        path = Checkpoint.at(self.folder, step).path
        self._pending_save = self._writer.submit(self._write_checkpoint, path, contents)

    def release(self) -> None:
        """Call before the tensors change. Also raises the error of a save that has failed."""
        if self._unwritten_are_live:
            self._copy_unwritten_if_they_fit()
        has_ended = self._pending_save is not None and self._pending_save.done()
        if self._unwritten_are_live or has_ended:
            self.wait()

    def wait(self) -> None:
        """Block until the save under way has ended, and raise its error."""
        pending_save = self._pending_save
        self._pending_save = None
        if pending_save is not None:
            pending_save.result()
        self._unwritten_are_live = False

    def close(self) -> None:
        """Drop a save that is still under way; `wait` first to keep it."""
        self._abandoned.set()
        self._writer.shutdown()

    def _copy_unwritten_if_they_fit(self) -> None:
        with self._lock:
            needed = sum(tensor.nbytes for tensor in self._unwritten.values())
            free = free_memory(torch.device("cpu"), self.world.local_size)
            if needed >= _MAX_FRACTION_OF_FREE_MEMORY * free:
                return
            self._unwritten = {
                key: tensor.to("cpu", non_blocking=True, copy=True) for key, tensor in self._unwritten.items()
            }
            if self.world.device.type != "cpu":  # the writer must not read a copy that is still arriving
                torch.get_device_module(self.world.device).synchronize()
            self._unwritten_are_live = False

    # The methods below run on the writer's thread.

    def _write_checkpoint(self, path: Path, contents: CheckpointContents) -> None:
        draft = path.with_name(f".{path.name}{UNFINISHED}")  # the same name on every rank
        try:
            draft.mkdir(parents=True, exist_ok=True)
            receipt = self._write_shards(draft, contents)
            write_json(draft / f"receipt-{self.world.rank}", receipt)
            if self.world.is_rank_zero:
                self._publish(draft, path, contents)
        except OSError as error:
            with suppress(OSError):  # another rank may be removing it too
                remove_folder(draft)
            raise KilnError(
                f"Could not write {path}: {error.strerror or error}. Earlier checkpoints are whole. "
                "Free some space or fix the disk; the same command then resumes the run."
            ) from None

    def _write_shards(self, draft: Path, contents: CheckpointContents) -> dict[str, Any]:
        """Returns this rank's receipt: the checksums of its files, or the name of a tensor that is not finite."""
        checksums = {}
        for kind, shards in contents.tensors.items():
            path = draft / f"{kind}-{self.world.rank:05}.safetensors"
            specs = {
                name: TensorSpec(tuple(tensor.shape), tensor.dtype) for name, (_, tensor) in shards.items()
            }
            first_rows = {name: first_row for name, (first_row, _) in shards.items() if first_row}
            metadata = {"starts": json.dumps(first_rows)}
            try:
                checksums[path.name] = write_tensors(path, specs, partial(self._take_tensor, kind), metadata)
            except _NotFinite as error:
                return {"not_finite": str(error)}
            flush(path)
        return {"files": checksums}

    def _take_tensor(self, kind: str, name: str) -> Tensor:
        """The tensor's values at the time of `save`, in memory that training does not write to."""
        if self._abandoned.is_set():
            raise KilnError("The save was interrupted.")
        with self._lock:
            tensor = self._unwritten.pop((kind, name))
            if self._unwritten_are_live:  # the optimizer may step while this tensor is being written
                tensor = _copy_to_host(tensor)
        if tensor.dtype == torch.float32 and not _is_finite(tensor):
            raise _NotFinite(name)
        return tensor

    def _publish(self, draft: Path, path: Path, contents: CheckpointContents) -> None:
        receipts = [self._wait_for_receipt(draft, rank) for rank in range(self.world.size)]
        checksums: dict[str, str] = {}
        for receipt in receipts:
            if "not_finite" in receipt:
                console.warn(f"{path.name} was not saved, as {receipt['not_finite']} is not finite.")
                remove_folder(draft)
                return
            checksums |= receipt["files"]
        contents.write_small_files(draft)
        for file in draft.rglob("*"):
            name = file.relative_to(draft).as_posix()
            if name not in checksums and file.is_file():
                flush(file)
                checksums[name] = checksum(file)
        write_manifest(draft / MANIFEST, checksums)
        remove_folder(path)
        publish_folder(draft, path)
        contents.on_published()

    def _wait_for_receipt(self, draft: Path, rank: int) -> dict[str, Any]:
        path = draft / f"receipt-{rank}"
        deadline = time.monotonic() + self.timeout
        while not path.exists():
            if self._abandoned.wait(_RECEIPT_POLL_SECONDS) or time.monotonic() > deadline:
                raise KilnError(
                    f"Rank {rank} did not write its part of {draft}. Do all nodes share this folder?"
                )
        receipt = read_json(path)
        remove_file(path)
        return receipt


# These two use numpy, as torch would start a second pool of threads beside the training step's.


def _copy_to_host(tensor: Tensor) -> Tensor:
    return torch.from_numpy(tensor.numpy().copy()) if tensor.is_cpu else tensor.cpu()


def _is_finite(tensor: Tensor) -> bool:
    return bool(np.isfinite(tensor.numpy()).all())
