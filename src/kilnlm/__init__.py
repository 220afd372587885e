"""Pretrain causal language models from scratch: text in, a model out."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kilnlm.api.clean import clean
    from kilnlm.api.evaluate import evaluate
    from kilnlm.api.evaluate_tasks import evaluate_tasks
    from kilnlm.api.export import export
    from kilnlm.api.generate import chat, generate, stream
    from kilnlm.api.load import load
    from kilnlm.api.plan import plan
    from kilnlm.api.prepare import prepare
    from kilnlm.api.recipes import recipes
    from kilnlm.api.report import report
    from kilnlm.api.research.fit_scaling import scaling
    from kilnlm.api.research.status import status
    from kilnlm.api.research.sweep import sweep
    from kilnlm.api.resume import resume
    from kilnlm.api.train import Result, train
    from kilnlm.config.schema import Config
    from kilnlm.diagnostics.doctor import doctor
    from kilnlm.inference.chat_session import Chat
    from kilnlm.kernels import apply_kernels
    from kilnlm.models.protocol import LanguageModel, Output
    from kilnlm.runtime.errors import KilnError, Stopped, UserError
    from kilnlm.training.extensions.callback import Callback, RunContext

__version__ = "0.1.0"
__all__ = [
    "Callback",
    "Chat",
    "Config",
    "KilnError",
    "LanguageModel",
    "Output",
    "Result",
    "RunContext",
    "Stopped",
    "UserError",
    "apply_kernels",
    "chat",
    "clean",
    "doctor",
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
    "scaling",
    "status",
    "stream",
    "sweep",
    "train",
]

# Each name is imported on first use, so that `import kilnlm` does not wait for torch.
_MODULE_OF = {
    "Callback": "kilnlm.training.extensions.callback",
    "Chat": "kilnlm.inference.chat_session",
    "Config": "kilnlm.config.schema",
    "KilnError": "kilnlm.runtime.errors",
    "LanguageModel": "kilnlm.models.protocol",
    "Output": "kilnlm.models.protocol",
    "Result": "kilnlm.api.train",
    "RunContext": "kilnlm.training.extensions.callback",
    "Stopped": "kilnlm.runtime.errors",
    "UserError": "kilnlm.runtime.errors",
    "apply_kernels": "kilnlm.kernels",
    "chat": "kilnlm.api.generate",
    "clean": "kilnlm.api.clean",
    "doctor": "kilnlm.diagnostics.doctor",
    "evaluate": "kilnlm.api.evaluate",
    "evaluate_tasks": "kilnlm.api.evaluate_tasks",
    "export": "kilnlm.api.export",
    "generate": "kilnlm.api.generate",
    "load": "kilnlm.api.load",
    "plan": "kilnlm.api.plan",
    "prepare": "kilnlm.api.prepare",
    "recipes": "kilnlm.api.recipes",
    "report": "kilnlm.api.report",
    "resume": "kilnlm.api.resume",
    "scaling": "kilnlm.api.research.fit_scaling",
    "status": "kilnlm.api.research.status",
    "stream": "kilnlm.api.generate",
    "sweep": "kilnlm.api.research.sweep",
    "train": "kilnlm.api.train",
}


def __getattr__(name: str) -> Any:
    if name == "eval":  # the command's name; not in `__all__`, where `import *` would hide the builtin
        name = "evaluate"
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'kilnlm' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULE_OF[name]), name)


def __dir__() -> list[str]:
    return __all__
