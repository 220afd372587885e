"""Writing a checkpoint while training goes on.

Weights and optimiser state change only in the optimiser's step, so the writer reads the live tensors during the
next forward and backward pass. Only what it has not reached by then is copied. Ranks meet through the file system:
each leaves a receipt, and rank 0 writes the manifest and renames the folder once it has them all.
"""

import json
import shutil
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kilnlm.runs.checkpoints import FORMAT_VERSION, MANIFEST, Checkpoint, manifest_checksum
from kilnlm.runtime import console
from kilnlm.runtime.devices import free_memory
from kilnlm.runtime.distributed import World
from kilnlm.runtime.errors import KilnError
from kilnlm.runtime.files import UNFINISHED, checksum, flush, publish_folder, read_json, write_json
from kilnlm.runtime.tensors import Spec, write_tensors

Rows = tuple[int, Tensor]
"""A run of a tensor's rows, and the index of the first."""


class _NotFinite(Exception):
    pass


@dataclass
class Contents:
    tensors: dict[str, dict[str, Rows]]
    """This rank's share of `weights` and of `optimizer`."""
    describe: Callable[[Path], None]
    """Writes the small files, on rank 0."""
    published: Callable[[], None]
    """Runs on rank 0 once the checkpoint has its name."""


class Saver:
    def __init__(self, folder: Path, world: World, timeout: float) -> None:
        self.folder, self.world, self.timeout = folder, world, timeout
        self._thread = ThreadPoolExecutor(1, "kilnlm-save")
        self._writing: Future[None] | None = None
        self._unwritten: dict[tuple[str, str], Tensor] = {}
        self._live = False
        self._lock = threading.Lock()
        self._abandoned = threading.Event()

    def save(self, step: int, contents: Contents) -> None:
        self.wait()
        self._unwritten = {
            (kind, name): tensor
            for kind, named in contents.tensors.items()
            for name, (_, tensor) in named.items()
        }
        self._live = True
        self._writing = self._thread.submit(self._write, Checkpoint.at(self.folder, step).path, contents)

    def release(self) -> None:
        """Call before the tensors change. Also raises the error of a save that failed."""
        if self._live:
            with self._lock:
                owed = sum(tensor.nbytes for tensor in self._unwritten.values())
                if 2 * owed < free_memory(torch.device("cpu"), self.world.local_size):
                    self._unwritten = {key: _copy(tensor) for key, tensor in self._unwritten.items()}
                    if self.world.device.type != "cpu":
                        torch.get_device_module(self.world.device).synchronize()
                    self._live = False
        if self._live or (self._writing and self._writing.done()):
            self.wait()

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()
        self._live = False

    def close(self) -> None:
        """Drop a save that is still under way; `wait` first to keep it."""
        self._abandoned.set()
        self._thread.shutdown()

    def _take(self, kind: str, name: str) -> Tensor:
        if self._abandoned.is_set():
            raise KilnError("The save was interrupted.")
        with self._lock:
            tensor = self._unwritten.pop((kind, name))
            if self._live:  # the optimiser may step while this one is being written
                tensor = torch.from_numpy(tensor.numpy().copy()) if tensor.is_cpu else tensor.cpu()
        if tensor.dtype == torch.float32 and not _all_finite(tensor):
            raise _NotFinite(name)
        return tensor

    def _write_share(self, draft: Path, contents: Contents) -> dict[str, Any]:
        files = {}
        try:
            for kind, named in contents.tensors.items():
                path = draft / f"{kind}-{self.world.rank:05}.safetensors"
                specs = {name: Spec(tuple(tensor.shape), tensor.dtype) for name, (_, tensor) in named.items()}
                starts = json.dumps({name: start for name, (start, _) in named.items() if start})
                files[path.name] = write_tensors(path, specs, partial(self._take, kind), {"starts": starts})
                flush(path)
        except _NotFinite as error:
            return {"not_finite": str(error)}
        return {"files": files}

    def _receipt(self, draft: Path, rank: int) -> dict[str, Any]:
        path, deadline = draft / f"receipt-{rank}", time.monotonic() + self.timeout
        while not path.exists():
            if self._abandoned.wait(0.01) or time.monotonic() > deadline:
                raise KilnError(
                    f"Rank {rank} did not write its part of {draft}. Do all nodes share this folder?"
                )
        receipt = read_json(path)
        path.unlink()
        return receipt

    def _write(self, path: Path, contents: Contents) -> None:
        draft = path.with_name(f".{path.name}{UNFINISHED}")
        try:
            draft.mkdir(parents=True, exist_ok=True)
            write_json(draft / f"receipt-{self.world.rank}", self._write_share(draft, contents))
            if self.world.is_rank_zero:
                self._publish(draft, path, contents)
        except OSError as error:
            shutil.rmtree(draft, ignore_errors=True)
            raise KilnError(
                f"Could not write {path}: {error.strerror or error}. Earlier checkpoints are whole. "
                "Free some space or mend the disk; the same command then resumes the run."
            ) from None

    def _publish(self, draft: Path, path: Path, contents: Contents) -> None:
        receipts = [self._receipt(draft, rank) for rank in range(self.world.size)]
        if broken := [receipt["not_finite"] for receipt in receipts if "not_finite" in receipt]:
            console.warn(f"{path.name} was not saved, as {broken[0]} is not finite.")
            shutil.rmtree(draft)
            return
        contents.describe(draft)
        files = {name: digest for receipt in receipts for name, digest in receipt["files"].items()}
        for small in (file for file in draft.iterdir() if file.name not in files):
            flush(small)
            files[small.name] = checksum(small)
        manifest = {"format_version": FORMAT_VERSION, "files": files}
        write_json(draft / MANIFEST, manifest | {"checksum": manifest_checksum(manifest)})
        publish_folder(draft, path)
        contents.published()


def _copy(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", non_blocking=True, copy=True)


def _all_finite(tensor: Tensor) -> bool:
    """Through numpy, as torch would start a second pool of threads beside the training step's."""
    return bool(np.isfinite(tensor.numpy()).all())
