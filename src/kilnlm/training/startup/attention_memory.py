"""The memory of attention that grows with the square of the sequence length, which depends on SDPA's kernel."""

from typing import NamedTuple

import torch

from kilnlm.config.resolved import ResolvedConfig
from kilnlm.models.protocol import LanguageModel
from kilnlm.runtime.devices import DTYPES

# The scores, their softmax and one more: dropout's result, or a gradient.
_WORKING_MATRICES = 3


class AttentionMemory(NamedTuple):
    """In bytes for each token, in one block."""

    saved: float
    """Until the backward pass."""
    working: float
    """While the block runs."""
    matrix: float
    """One attention matrix, where the kernel forms it."""


def attention_memory(model: LanguageModel, config: ResolvedConfig, native_precision: str) -> AttentionMemory:
    """`native_precision` tells an Ampere or newer GPU, with bf16 and FlashAttention, from an older one."""
    train = config.train
    pattern = model.attention_pattern(train.seq_len)
    is_ampere = train.device == "cuda" and native_precision == "bf16"
    has_fused_kernel = {
        "cpu": not pattern.has_dropout,
        "cuda": is_ampere or train.precision != "bf16",
        "mps": False,  # its fused kernels have no backward pass
    }
    if not (train.kernels and has_fused_kernel[train.device]):
        matrix = torch.float32.itemsize * pattern.heads * pattern.keys  # SDPA's math kernel works in float32
        working = _WORKING_MATRICES * matrix
        return AttentionMemory(working if pattern.has_dropout else matrix, working, matrix)

    has_varlen_kernel = is_ampere and train.precision != "fp32" and not pattern.has_dropout
    if config.data.mask_documents and not has_varlen_kernel:
        mask = (
            DTYPES[train.precision].itemsize * pattern.keys
        )  # SDPA turns it into a bias, in each block anew
        return AttentionMemory(mask, mask, 0)
    return AttentionMemory(0, 0, 0)
