"""What training, planning and inference call to get the fast paths."""

from kilnlm.kernels.compilation import compile_blocks
from kilnlm.kernels.cpu.library import library
from kilnlm.kernels.cpu.products import product
from kilnlm.models.loss import HeadLoss, loss_chunk_size
from kilnlm.models.protocol import LanguageModel

__all__ = [
    "apply_kernels",
    "compile_blocks",
    "has_cpu_kernels",
    "has_fused_loss",
    "loss_chunk_size",
    "matmul",
]

matmul = product


def apply_kernels(model: LanguageModel) -> None:
    """The layers choose their own kernels."""


def has_cpu_kernels() -> bool:
    return library() is not None


def has_fused_loss(model: LanguageModel) -> bool:
    return any(isinstance(module, HeadLoss) for module in model.modules())
