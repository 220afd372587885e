"""The checks by name, and what each one finds. Nothing here imports torch, which may be what is broken."""

from dataclasses import dataclass, field
from typing import Any

_REINSTALL = "Install torch again for this machine, from https://pytorch.org/get-started/locally/"
_REPORT = "Please report this, with this whole output."

CHECKS = {
    "libraries": "Install kilnlm and its dependencies again, into a new virtual environment.",
    "device": f"Update the GPU's driver. {_REINSTALL}",
    "precisions": f"Train with --train.precision fp32. Update the GPU's driver. {_REINSTALL}",
    "caches": "Make the folder writable, or name another in KILNLM_CACHE (data) or XDG_CACHE_HOME (kernels).",
    "kernels": f"Train with --train.kernels false. {_REINSTALL}",
    "compiler": f"Train with --train.compile false. {_REINSTALL}",
    "fast_path": f"Train with --train.kernels false --train.compile false --train.cuda_graphs false. {_REPORT}",
    "resume": f"See that the temporary folder (TMPDIR) has free space. If it has: {_REPORT}",
    "collectives": "Try NCCL_P2P_DISABLE=1, and in a container --shm-size=1g; NCCL_DEBUG=INFO tells more. "
    "--devices 1 trains on one GPU.",
    "speed": f"Stop the other programs that use the device. If there are none: {_REPORT}",
}
"""In the order in which they are shown, each with the advice for a failure that brings none of its own."""


@dataclass(frozen=True)
class Outcome:
    passed: bool | None
    """None where the check does not apply to this machine."""
    detail: str
    fix: str | None = None
    figures: dict[str, Any] = field(default_factory=dict)
    """Entries of the result, beside `checks`."""
