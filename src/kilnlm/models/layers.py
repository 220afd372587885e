"""The layers that Llama, Qwen3 and PMNet share, under the names that transformers gives them."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kilnlm.config.shapes import DecoderShape
from kilnlm.models.kv_cache import KVCache
from kilnlm.models.protocol import Documents
from kilnlm.models.rope import RopeAngles, apply_rope


class DecoderSizes(DecoderShape):
    """A `DecoderShape` in which every size is known."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    head_dim: int


def empty_embedding(vocab_size: int, hidden_size: int, padding_idx: int | None = None) -> nn.Embedding:
    """Skips `nn.Embedding`'s own initialisation, which on the meta device imports torch's compiler (over 1 s)."""
    weight = torch.empty(vocab_size, hidden_size)
    return nn.Embedding.from_pretrained(weight, freeze=False, padding_idx=padding_idx)


class RMSNorm(nn.Module):
    """Zhang and Sennrich, arXiv 1910.07467. Computed in float32, whatever the input's precision."""

    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(size))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return F.rms_norm(x.float(), self.weight.shape, self.weight.float(), self.eps).to(x.dtype)


class Attention(nn.Module):
    """Grouped-query self-attention with RoPE. `inner_attention` decides which keys each query sees."""

    def __init__(
        self, sizes: DecoderSizes, inner_attention: nn.Module, *, qk_norm: bool, bias: bool = False
    ) -> None:
        super().__init__()
        self.num_heads = sizes.num_attention_heads
        self.num_kv_heads = sizes.num_key_value_heads
        self.head_dim = sizes.head_dim
        self.q_proj = nn.Linear(sizes.hidden_size, self.num_heads * self.head_dim, bias)
        self.k_proj = nn.Linear(sizes.hidden_size, self.num_kv_heads * self.head_dim, bias)
        self.v_proj = nn.Linear(sizes.hidden_size, self.num_kv_heads * self.head_dim, bias)
        self.o_proj = nn.Linear(self.num_heads * self.head_dim, sizes.hidden_size, bias)
        self.q_norm = RMSNorm(self.head_dim, sizes.rms_norm_eps) if qk_norm else None
        self.k_norm = RMSNorm(self.head_dim, sizes.rms_norm_eps) if qk_norm else None
        self.inner_attention = inner_attention

    def forward(
        self, x: Tensor, angles: RopeAngles, documents: Documents | None, cache: KVCache | None
    ) -> Tensor:
        q = self.q_proj(x).unflatten(-1, (-1, self.head_dim))  # [batch, seq_len, heads, head_dim]
        k = self.k_proj(x).unflatten(-1, (-1, self.head_dim))
        v = self.v_proj(x).unflatten(-1, (-1, self.head_dim))
        return self.attend(q, k, v, angles, documents, cache)

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        angles: RopeAngles,
        documents: Documents | None,
        cache: KVCache | None,
    ) -> Tensor:
        if self.q_norm is not None and self.k_norm is not None:
            q = self.q_norm(q)
            k = self.k_norm(k)
        q, k = self.rotate(q, k, angles)
        if cache is not None:
            k, v = cache.append(k, v)
        attended = self.inner_attention(q, k, v, documents)
        return self.o_proj(attended.flatten(2))

    def rotate(self, q: Tensor, k: Tensor, angles: RopeAngles) -> tuple[Tensor, Tensor]:
        return apply_rope(q, angles), apply_rope(k, angles)


class MLP(nn.Module):
    """The SwiGLU feed-forward network (Shazeer, arXiv 2002.05202)."""

    def __init__(self, sizes: DecoderSizes) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(sizes.hidden_size, sizes.intermediate_size, bias=False)
        self.up_proj = nn.Linear(sizes.hidden_size, sizes.intermediate_size, bias=False)
        self.down_proj = nn.Linear(sizes.intermediate_size, sizes.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))
