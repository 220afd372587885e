"""`torch.compile`, applied a block at a time."""

from collections.abc import Callable
from typing import Any

import torch

from kilnlm.models.loss import HeadLoss
from kilnlm.models.protocol import LanguageModel


def compile_blocks(model: LanguageModel, **options: Any) -> None:
    """Blocks share their code, so one compilation serves them all. No module is wrapped, so no name changes."""

    def for_training(plain: Callable[..., Any]) -> Callable[..., Any]:
        compiled = torch.compile(plain, **options)
        # Evaluation and generation come in many shapes, and each would be compiled anew.
        return lambda *args, **kwargs: (compiled if model.training else plain)(*args, **kwargs)

    for owner, method in model.compiled_methods():
        setattr(owner, method, for_training(getattr(owner, method)))
    for module in model.modules():
        if isinstance(module, HeadLoss):
            module.score = for_training(module.score)
