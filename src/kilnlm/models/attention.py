"""Causal scaled dot-product attention: full, within documents, or local.

Queries, keys, values and results are all [batch, seq_len, heads, head_dim]. Keys and values may have fewer heads
(grouped-query attention) and more positions (a KV cache). The queries stand at the last positions of the keys.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kilnlm.models.cross_entropy import is_half
from kilnlm.models.protocol import Documents
from kilnlm.runtime.accelerators.sdpa import attend
from kilnlm.runtime.arithmetic import round_up

_HEAD_DIM_ALIGNMENT = 8  # of CUDA's fused kernels: 16 bytes in half precision
_MAX_FLASH_HEAD_DIM = 256
_BUILD_LACKS_FLASH = torch.backends.cuda.is_built() and not torch.backends.cuda.is_flash_attention_available()
"""So it is with torch's builds for Windows."""


def supports_flash_attention(q: Tensor) -> bool:
    """What torch's FlashAttention kernel asks for: half precision, an aligned head_dim, and Ampere or newer."""
    head_dim = q.shape[-1]
    return (
        q.is_cuda
        and not _BUILD_LACKS_FLASH
        and is_half(q)
        and head_dim % _HEAD_DIM_ALIGNMENT == 0
        and head_dim <= _MAX_FLASH_HEAD_DIM
        and torch.cuda.get_device_properties(q.device).major >= 8
    )


def repeat_kv(x: Tensor, heads: int) -> Tensor:
    """Give each of the query heads its own copy of its key or value head."""
    return x.repeat_interleave(heads // x.shape[2], 2)


def _fused_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float) -> Tensor:
    """SDPA on [batch, heads, seq_len, head_dim]. Without a mask it is causal."""
    options = {"is_causal": mask is None and q.shape[2] > 1, "enable_gqa": k.shape[1] != q.shape[1]}
    head_dim = q.shape[-1]
    padding = -head_dim % _HEAD_DIM_ALIGNMENT
    if not (q.is_cuda and padding):
        return attend(q, k, v, mask, dropout, **options)
    # Zeros change no score, and keep SDPA from its math kernel, which stores the whole attention matrix.
    q, k, v = (F.pad(x, (0, padding)) for x in (q, k, v))
    return attend(q, k, v, mask, dropout, scale=head_dim**-0.5, **options)[..., :head_dim]


class CausalAttention(nn.Module):
    """Each query sees itself and every earlier position of its document."""

    def __init__(self, dropout: float = 0.0) -> None:
        super().__init__()
        self.dropout = dropout

    def forward(self, q: Tensor, k: Tensor, v: Tensor, documents: Documents | None) -> Tensor:
        _, q_len, heads, _ = q.shape
        kv_len = k.shape[1]
        mask = None
        # `is_causal` aligns the queries with the first keys, which is wrong after a KV cache.
        if documents is not None or 1 < q_len < kv_len:
            positions = torch.arange(kv_len, device=q.device)
            mask = positions <= positions[kv_len - q_len :, None]
            if documents is not None:
                mask = mask & (positions >= documents.first[:, None, :, None])
        if q.is_cuda and (mask is not None or not supports_flash_attention(q)):
            # Outside FlashAttention, grouped heads would take the slow kernel.
            k = repeat_kv(k, heads)
            v = repeat_kv(v, heads)
        dropout = self.dropout if self.training else 0.0
        attended = _fused_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask, dropout)
        return attended.transpose(1, 2)


class SlidingWindowAttention(nn.Module):
    """Each query sees the last `window` positions of its document, itself included."""

    def __init__(self, window: int, dropout: float = 0.0) -> None:
        super().__init__()
        self.window = window
        self.dropout = dropout

    def forward(self, q: Tensor, k: Tensor, v: Tensor, documents: Documents | None) -> Tensor:
        look_back = self.window - 1
        first_key = torch.arange(q.shape[1], device=q.device)[None] - look_back
        if documents is not None:
            first_key = first_key.maximum(documents.first)
        dropout = self.dropout if self.training else 0.0
        return local_attention(q, k, v, first_key, self.window, look_back, dropout)


def local_attention(
    q: Tensor, k: Tensor, v: Tensor, first_key: Tensor, block_size: int, look_back: int, dropout: float
) -> Tensor:
    """Blockwise causal attention, whose cost is linear in the sequence length.

    Each block of `block_size` queries meets only its own keys and the `look_back` before them.
    `first_key` [batch or 1, q_len] is the position of the first key that each query sees. Positions count from the
    first query, so those in a KV cache are negative.
    """
    batch, q_len, heads, head_dim = q.shape
    block_size = min(block_size, q_len)
    cached = min(k.shape[1] - q_len, look_back)
    if q_len == block_size:  # a single block needs no padding before its keys
        look_back = cached
    padded_len = round_up(q_len, block_size)
    padding = padded_len - q_len

    def split_into_blocks(x: Tensor) -> Tensor:
        """Keys or values as [batch x blocks, heads, look_back + block_size, head_dim]."""
        x = repeat_kv(x[:, x.shape[1] - q_len - cached :], heads)
        x = F.pad(x, (0, 0, 0, 0, look_back - cached, padding))
        return x.unfold(1, look_back + block_size, block_size).flatten(0, 1).mT.contiguous()

    query_positions = torch.arange(padded_len, device=q.device).view(-1, block_size, 1)
    key_positions = query_positions[:, :1] + torch.arange(-look_back, block_size, device=q.device)
    first_key = F.pad(first_key.clamp(min=-cached), (0, padding)).view(len(first_key), -1, block_size, 1)
    mask = (key_positions >= first_key) & (key_positions <= query_positions)
    mask = mask.expand(batch, -1, -1, -1).flatten(0, 1)

    q = F.pad(q, (0, 0, 0, 0, 0, padding)).view(-1, block_size, heads, head_dim).transpose(1, 2)
    attended = _fused_attention(q, split_into_blocks(k), split_into_blocks(v), mask[:, None], dropout)
    return attended.transpose(1, 2).reshape(batch, padded_len, heads, -1)[:, :q_len]
