"""`torch.compile`, applied a block at a time (regional compilation)."""

from collections.abc import Callable
from typing import Any

import torch

from kilnlm.kernels.fused_loss import FusedHeadLoss
from kilnlm.models.protocol import LanguageModel


def compile_blocks(model: LanguageModel, **options: Any) -> None:
    """Blocks share their code, so one compilation serves them all. No module is wrapped, so no name changes."""

    def compile_for_training(eager: Callable[..., Any]) -> Callable[..., Any]:
        compiled = torch.compile(eager, **options)

        def dispatch(*args: Any, **kwargs: Any) -> Any:
            # Evaluation and generation come in many shapes, and each would be compiled anew.
            function = compiled if model.training else eager
            return function(*args, **kwargs)

        return dispatch

    for owner, method in model.compiled_methods():
        setattr(owner, method, compile_for_training(getattr(owner, method)))
    for module in model.modules():
        if isinstance(module, FusedHeadLoss):
            module.chunk_loss = compile_for_training(module.chunk_loss)
