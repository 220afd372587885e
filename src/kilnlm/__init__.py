"""Pretrain causal language models from scratch: text in, a model out."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kilnlm.api.evaluate import evaluate
    from kilnlm.api.evaluate_tasks import evaluate_tasks
    from kilnlm.api.export import export
    from kilnlm.api.generate import generate, load, stream
    from kilnlm.api.plan import plan
    from kilnlm.api.prepare import prepare
    from kilnlm.api.recipes import recipes
    from kilnlm.api.report import report
    from kilnlm.api.train import Result, resume, train
    from kilnlm.config.schema import Config
    from kilnlm.models.protocol import LanguageModel, Output
    from kilnlm.runtime.errors import KilnError, Stopped, UserError

__version__ = "0.1.0"
__all__ = [
    "Config",
    "KilnError",
    "LanguageModel",
    "Output",
    "Result",
    "Stopped",
    "UserError",
    "evaluate",
    "evaluate_tasks",
    "export",
    "generate",
    "load",
    "plan",
    "prepare",
    "recipes",
    "report",
    "resume",
    "stream",
    "train",
]

_HOMES = {
    "api.evaluate": ("evaluate",),
    "api.export": ("export",),
    "api.plan": ("plan",),
    "api.recipes": ("recipes",),
    "api.prepare": ("prepare",),
    "api.report": ("report",),
    "api.evaluate_tasks": ("evaluate_tasks",),
    "api.train": ("Result", "resume", "train"),
    "api.generate": ("generate", "load", "stream"),
    "config.schema": ("Config",),
    "models.protocol": ("LanguageModel", "Output"),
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
