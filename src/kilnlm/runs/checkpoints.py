"""Finding, verifying, reading and pruning checkpoints.

A checkpoint is a folder `step-N` with each rank's `weights-RANK.safetensors` and `optimizer-RANK.safetensors`,
a few small files, and a manifest with the checksum of every one of them.
"""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kilnlm.runtime import console
from kilnlm.runtime.errors import UserError
from kilnlm.runtime.files import check_version, checksum, read_json, remove_folder, set_aside, write_json
from kilnlm.runtime.ownership import is_checkpoint

if TYPE_CHECKING:
    from kilnlm.runtime.tensors import TensorFiles

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
STATE = "state.json"
TENSOR_KINDS = ("weights", "optimizer")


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
        """The trainer's state: all that a resume needs beside the tensors."""
        return read_json(self.path / STATE)

    def is_final(self) -> bool:
        """Whether it ends its run, and so needs no optimizer state."""
        return not self.find_damage(skip=TENSOR_KINDS) and self.state()["progress"] >= 1

    def tensors(self, kind: str) -> "TensorFiles":
        """`weights` or `optimizer`, joined from the shards of all ranks."""
        from kilnlm.runtime.tensors import TensorFiles  # imports torch

        return TensorFiles(sorted(self.path.glob(f"{kind}-{'[0-9]' * 5}.safetensors")))

    def find_damage(self, portion: slice = slice(None), *, skip: str | tuple[str, ...] = ()) -> str | None:
        """Verify the checksums, and say what is wrong, if anything.

        Ranks divide the work by each taking a `portion` of the sorted files. Files whose names begin with
        `skip` are not read.
        """
        try:
            manifest = read_json(self.path / MANIFEST)
            files = sorted(manifest["files"].items())
        except (UserError, KeyError, AttributeError):
            return f"{MANIFEST} is missing or unreadable"
        if manifest.get("checksum") != _manifest_checksum(manifest):
            return f"{MANIFEST} does not match its checksum"
        check_version(manifest.get("format_version"), FORMAT_VERSION, self.path)
        for name, expected in files[portion]:
            if name.startswith(skip):
                continue
            if not (self.path / name).is_file():
                return f"{name} is missing"
            if checksum(self.path / name) != expected:
                return f"{name} does not match its checksum"
        return None

    def set_aside(self, damage: str) -> None:
        """Rename a damaged checkpoint, so that its step can be saved again and its files can still be rescued."""
        renamed = set_aside(self.path, "damaged")
        console.warn(f"{self.path} is damaged ({damage}), so it is skipped. It is now {renamed.name}.")


def write_manifest(path: Path, checksums: dict[str, str]) -> None:
    manifest = {"format_version": FORMAT_VERSION, "files": checksums}
    write_json(path, manifest | {"checksum": _manifest_checksum(manifest)})


def _manifest_checksum(manifest: dict[str, Any]) -> str:
    """Covers the version too, so that a flipped bit there is not taken for a newer release."""
    covered = (manifest.get("format_version"), sorted(manifest["files"].items()))
    return checksum(repr(covered).encode())


def list_checkpoints(folder: Path) -> list[Checkpoint]:
    """Oldest first."""
    checkpoints = [Checkpoint(path) for path in folder.glob("step-*") if is_checkpoint(path)]
    return sorted(checkpoints, key=lambda checkpoint: checkpoint.step)


def prune_checkpoints(
    folder: Path, keep: int | None, protected: Collection[int | None], extra: Collection[int]
) -> None:
    """Delete all but the newest checkpoint, the `protected` steps and the last `keep` regular ones.

    `keep` None keeps every regular one. The `extra` steps were saved off the schedule (for a new best loss, or
    before the learning rate's decay), and do not count towards `keep`. Call only once the newest is complete.
    """
    checkpoints = list_checkpoints(folder)
    regular_steps = [checkpoint.step for checkpoint in checkpoints if checkpoint.step not in extra]
    if keep:
        regular_steps = regular_steps[-keep:]
    kept_steps = {*protected, *regular_steps}
    for checkpoint in checkpoints[:-1]:
        if checkpoint.step not in kept_steps:
            try:
                remove_folder(checkpoint.path, wait=False)
            except PermissionError as error:  # as on Windows, while another command reads it
                console.say(f"{checkpoint.path} is kept until a later save can delete it: {error.strerror}.")
