"""Pretrain causal language models from scratch: text in, a model out."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kilnlm.api.preparing import prepare
    from kilnlm.api.training import Result, resume, train
    from kilnlm.api.using import evaluate, export, generate, load, stream
    from kilnlm.config.tree import Config
    from kilnlm.runtime.errors import KilnError, Stopped, UserError

__version__ = "0.1.0"
__all__ = [
    "Config",
    "KilnError",
    "Result",
    "Stopped",
    "UserError",
    "evaluate",
    "export",
    "generate",
    "load",
    "prepare",
    "resume",
    "stream",
    "train",
]

_HOMES = {
    "api.preparing": ("prepare",),
    "api.training": ("Result", "resume", "train"),
    "api.using": ("evaluate", "export", "generate", "load", "stream"),
    "config.tree": ("Config",),
    "runtime.errors": ("KilnError", "Stopped", "UserError"),
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `import kilnlm` does not wait for torch."""
    name = "evaluate" if name == "eval" else name  # the command's name, kept out of `import *`
    for home, names in _HOMES.items():
        if name in names:
            return getattr(importlib.import_module(f"kilnlm.{home}"), name)
    raise AttributeError(f"module 'kilnlm' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
