"""Asynchronous checkpointing: a background thread writes while training goes on.

On a CPU, copy-on-write. The usual way is to copy all state to host memory first, which stalls training and doubles the
memory. But weights and optimizer state change only in the optimizer's step, so here the writer reads the live
tensors during the next forward and backward pass. Just before that step the trainer calls `release`, which
copies only the tensors that the writer has not reached yet:

    trainer   save() | forward, backward ......... | release() | optimizer step | ...
    writer           | writes from the live tensors            | writes from the copies | manifest, rename

Where the copies would not fit in memory, `release` waits for the writer instead.

On an accelerator, the writer never touches the device: MPS aborts when two threads use it. On CUDA a side stream
copies the state to pinned memory, and the host waits for none of it:

    training stream   save() | forward, backward ... | release(): waits for the copy | optimizer step | ...
    side stream              | copies to pinned memory |
    writer                                             | from the first release() that finds the copy done, writes

On MPS, or with no pinned memory, `save` itself copies the state to the host. Where even that would not fit, it
writes the tensors one at a time.

Several ranks. Each writes its own shard files into one draft folder, and then a receipt with their checksums.
Rank 0 waits for every receipt, writes the manifest and renames the folder. The ranks meet through the file system
because a collective from this thread could interleave with those of the training step.
"""

import json
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kilnlm.runs.checkpoints import MANIFEST, Checkpoint, write_manifest
from kilnlm.runtime import console, notices
from kilnlm.runtime.accelerators.transfers import PinnedMirror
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


class _Save:
    """A checkpoint without its tensors, so that the writer never holds one of a device, nor frees it."""

    def __init__(self, path: Path, contents: CheckpointContents) -> None:
        self.path = path
        self.draft = path.with_name(f".{path.name}{UNFINISHED}")  # the same name on every rank
        self.write_small_files = contents.write_small_files
        self.on_published = contents.on_published
        self.specs: dict[str, dict[str, TensorSpec]] = {}
        self.first_rows: dict[str, dict[str, int]] = {}
        for kind, shards in contents.tensors.items():
            self.specs[kind] = {
                name: TensorSpec(tuple(rows.shape), rows.dtype) for name, (_, rows) in shards.items()
            }
            self.first_rows[kind] = {name: first_row for name, (first_row, _) in shards.items() if first_row}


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
        self._may_pin = world.device.type == "cuda"
        self._mirror: PinnedMirror | None = None
        self._mirrored_specs: list[TensorSpec] = []
        self._arriving: _Save | None = None
        """A save whose tensors are on their way to the mirror. The writer has not been given it yet."""
        # The lock guards the two fields below it, which both threads use.
        self._lock = threading.Lock()
        self._unwritten: dict[tuple[str, str], Tensor] = {}
        self._unwritten_are_live = False

    def save(self, step: int, contents: CheckpointContents) -> None:
        """Start a save, after any earlier one has ended."""
        self.wait()
        save = _Save(Checkpoint.at(self.folder, step).path, contents)
        specs = [spec for of_kind in save.specs.values() for spec in of_kind.values()]
        if specs != self._mirrored_specs:  # a user's optimizer may add to its state
            self._mirror, self._mirrored_specs = None, specs
        self._unwritten = {
            (kind, name): tensor
            for kind, shards in contents.tensors.items()
            for name, (_, tensor) in shards.items()
        }
        if self.world.device.type == "cpu":
            self._unwritten_are_live = True
        elif mirror := self._pinned_mirror():
            mirror.start_copy(list(self._unwritten.values()))
            self._unwritten = dict(zip(self._unwritten, mirror.tensors, strict=True))
            self._arriving = save
            return
        elif not self._copy_unwritten_if_they_fit():
            self._write_shards(save)  # on this thread, a tensor at a time
            self._pending_save = self._writer.submit(self._publish, save)
            return
        self._pending_save = self._writer.submit(self._write_checkpoint, save)

    def release(self) -> None:
        """Call before the tensors change. Also raises the error of a save that has failed."""
        if self._mirror and self._arriving:
            self._mirror.hold_back_later_work()
            if self._mirror.has_arrived():
                self._write_from_mirror()
        if self._unwritten_are_live:
            self._copy_unwritten_if_they_fit()
        has_ended = self._pending_save is not None and self._pending_save.done()
        if self._unwritten_are_live or has_ended:
            self.wait()

    def wait(self) -> None:
        """Block until the save under way has ended, and raise its error."""
        if self._mirror and self._arriving:
            self._mirror.wait()
            self._write_from_mirror()
        pending_save = self._pending_save
        self._pending_save = None
        if pending_save is not None:
            pending_save.result()
        self._unwritten_are_live = False

    def close(self) -> None:
        """Drop a save that is still under way; `wait` first to keep it."""
        self._abandoned.set()
        self._writer.shutdown()

    def _pinned_mirror(self) -> PinnedMirror | None:
        """It is made at the first save and then kept, as pinning is slow."""
        if self._may_pin and self._mirror is None:
            try:
                self._mirror = PinnedMirror(list(self._unwritten.values()), self.world.device, self._room())
            except MemoryError as error:
                self._may_pin = False
                notices.note(f"Checkpoints will pause training, as they get no pinned memory: {error}.")
        return self._mirror

    def _write_from_mirror(self) -> None:
        assert self._arriving is not None
        self._pending_save = self._writer.submit(self._write_checkpoint, self._arriving)
        self._arriving = None

    def _room(self) -> float:
        """The bytes of host memory that this rank's copies may take."""
        return _MAX_FRACTION_OF_FREE_MEMORY * free_memory(torch.device("cpu"), self.world.local_size)

    def _copy_unwritten_if_they_fit(self) -> bool:
        with self._lock:
            if sum(tensor.nbytes for tensor in self._unwritten.values()) >= self._room():
                return False
            self._unwritten = {key: tensor.to("cpu", copy=True) for key, tensor in self._unwritten.items()}
            self._unwritten_are_live = False
            return True

    # The methods below run on the writer's thread, but for the call of `_write_shards` in `save`.

    def _write_checkpoint(self, save: _Save) -> None:
        self._write_shards(save)
        self._publish(save)

    def _write_shards(self, save: _Save) -> None:
        with _reporting_disk_errors(save):
            save.draft.mkdir(parents=True, exist_ok=True)
            write_json(save.draft / f"receipt-{self.world.rank}", self._write_tensor_files(save))

    def _write_tensor_files(self, save: _Save) -> dict[str, Any]:
        """Returns this rank's receipt: the checksums of its files, or the name of a tensor that is not finite."""
        checksums = {}
        for kind, specs in save.specs.items():
            path = save.draft / f"{kind}-{self.world.rank:05}.safetensors"
            metadata = {"starts": json.dumps(save.first_rows[kind])}
            try:
                checksums[path.name] = write_tensors(path, specs, partial(self._take_tensor, kind), metadata)
            except _NotFinite as error:
                return {"not_finite": str(error)}
            flush(path)
        return {"files": checksums}

    def _take_tensor(self, kind: str, name: str) -> Tensor:
        """The tensor's values at the time of `save`, in memory that training does not write to.

        This computes with numpy, as torch would start a second pool of threads beside the training step's.
        """
        if self._abandoned.is_set():
            raise KilnError("The save was interrupted.")
        with self._lock:
            tensor = self._unwritten.pop((kind, name))
            if self._unwritten_are_live:  # the optimizer may step while this tensor is being written
                raw = tensor.reshape(-1).view(torch.uint8).numpy().copy()  # NumPy has no bfloat16
                tensor = torch.from_numpy(raw).view(tensor.dtype).view(tensor.shape) if raw.size else tensor
        tensor = tensor.cpu()
        if tensor.dtype == torch.float32 and not np.isfinite(tensor.numpy()).all():
            raise _NotFinite(name)
        return tensor

    def _publish(self, save: _Save) -> None:
        if not self.world.is_rank_zero:
            return
        draft = save.draft
        with _reporting_disk_errors(save):
            receipts = [self._wait_for_receipt(draft, rank) for rank in range(self.world.size)]
            checksums: dict[str, str] = {}
            for receipt in receipts:
                if "not_finite" in receipt:
                    console.warn(f"{save.path.name} was not saved, as {receipt['not_finite']} is not finite.")
                    remove_folder(draft)
                    return
                checksums |= receipt["files"]
            save.write_small_files(draft)
            for file in draft.rglob("*"):
                name = file.relative_to(draft).as_posix()
                if name not in checksums and file.is_file():
                    flush(file)
                    checksums[name] = checksum(file)
            write_manifest(draft / MANIFEST, checksums)
            remove_folder(save.path)
            publish_folder(draft, save.path)
            save.on_published()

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


@contextmanager
def _reporting_disk_errors(save: _Save) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        with suppress(OSError):  # another rank may be removing it too
            remove_folder(save.draft)
        raise KilnError(
            f"Could not write {save.path}: {error.strerror or error}. Earlier checkpoints are whole. "
            "Free some space or fix the disk; the same command then resumes the run."
        ) from None
