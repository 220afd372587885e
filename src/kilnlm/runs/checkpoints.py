"""Finding, checking, reading and pruning checkpoints."""

import re
import time
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kilnlm.runtime import console
from kilnlm.runtime.errors import UserError
from kilnlm.runtime.files import check_version, checksum, read_json, remove_folder
from kilnlm.runtime.tensors import TensorFiles

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
_NAME = re.compile(r"step-(\d+)")


@dataclass(frozen=True)
class Checkpoint:
    path: Path

    @classmethod
    def at(cls, folder: Path, step: int) -> "Checkpoint":
        return cls(folder / f"step-{step:08}")

    @property
    def step(self) -> int:
        return int(self.path.name.removeprefix("step-"))

    def state(self) -> dict[str, Any]:
        return read_json(self.path / "state.json")

    def tensors(self, kind: str) -> TensorFiles:
        """`weights` or `optimizer`."""
        return TensorFiles(sorted(self.path.glob(f"{kind}-*.safetensors")))

    def damage(self, share: slice = slice(None), *, skip: str = "\0") -> str | None:
        """What is wrong with this share of the files, if anything. Names that begin with `skip` are left out."""
        try:
            manifest = read_json(self.path / MANIFEST)
            files = sorted(manifest["files"].items())
        except (UserError, KeyError, AttributeError):
            return f"{MANIFEST} is missing or unreadable"
        if manifest.get("checksum") != manifest_checksum(manifest):
            return f"{MANIFEST} does not match its checksum"
        check_version(manifest.get("format_version"), FORMAT_VERSION, self.path)
        for name, expected in files[share]:
            if name.startswith(skip):
                continue
            if not (self.path / name).is_file():
                return f"{name} is missing"
            if checksum(self.path / name) != expected:
                return f"{name} does not match its checksum"
        return None

    def set_aside(self, damage: str) -> None:
        """Out of the way of the step's next save, but still there to be rescued."""
        aside = self.path.rename(self.path.with_name(f"damaged-{self.path.name}-{time.time_ns()}"))
        console.warn(f"{self.path} is damaged ({damage}), so it is passed over. It is now {aside.name}.")


def manifest_checksum(manifest: dict[str, Any]) -> str:
    """Covers the version too, so that a flipped bit there is not taken for a newer release."""
    return checksum(repr((manifest.get("format_version"), sorted(manifest["files"].items()))).encode())


def list_checkpoints(folder: Path) -> list[Checkpoint]:
    """Oldest first."""
    found = [Checkpoint(path) for path in folder.glob("step-*") if _NAME.fullmatch(path.name)]
    return sorted(found, key=lambda checkpoint: checkpoint.step)


def prune(folder: Path, keep: int | None, protected: Collection[int | None], extra: Collection[int]) -> None:
    """Leave the newest `keep`, of which `extra` steps are none. Call only once the newest is written whole."""
    found = list_checkpoints(folder)
    regular = [checkpoint.step for checkpoint in found if checkpoint.step not in extra]
    staying = {*protected, *(regular[-keep:] if keep else regular)}
    for checkpoint in found[:-1]:
        if checkpoint.step not in staying:
            remove_folder(checkpoint.path)
