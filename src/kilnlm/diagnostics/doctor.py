"""`doctor`: check and time this machine."""

import platform
from contextlib import suppress
from importlib import metadata
from typing import Any

from kilnlm import __version__
from kilnlm.diagnostics.outcome import CHECKS
from kilnlm.diagnostics.redaction import redact
from kilnlm.diagnostics.supervisor import run_checks
from kilnlm.runtime import console

_PACKAGES = ("torch", "triton", "numpy", "tokenizers", "safetensors", "transformers")


def doctor() -> dict[str, Any]:
    """Return what `kilnlm doctor --json` prints. A check that fails raises nothing: see `checks`."""
    with console.progress("Checking") as show:
        outcomes = run_checks(on_start=lambda name: show(None, name))
    result: dict[str, Any] = {
        "device": None,
        "device_name": None,
        "checks": {name: one.passed for name, one in outcomes.items() if one.passed is not None},
        "tokens_per_second": None,
        "mfu": None,
    }
    for outcome in outcomes.values():
        result |= outcome.figures
    failed = [name for name, passed in result["checks"].items() if not passed]
    return result | {
        "versions": _versions(),
        "details": {name: redact(outcome.detail) for name, outcome in outcomes.items()},
        "fixes": {name: redact(outcomes[name].fix or CHECKS[name]) for name in failed},
    }


def _versions() -> dict[str, str]:
    """Read from the packages' metadata, as importing one might crash."""
    versions = {"kilnlm": __version__, "python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    # Linux's release is left out, as it can name a company or a machine.
    release = platform.mac_ver()[0] or platform.win32_ver()[0] or " ".join(platform.libc_ver())
    return versions | {"system": f"{platform.system()} {platform.machine()} ({release})"}
