"""Attention within packed documents on a GPU, by FlashAttention's variable-length kernel and with no mask."""

from torch import Tensor

from kilnlm.models.attention import CausalAttention, repeat_kv, supports_flash_attention
from kilnlm.models.protocol import Documents

_CAUSAL_WINDOW = (-1, 0)  # no limit to the left, and nothing to the right


class VarlenAttention(CausalAttention):
    def forward(self, q: Tensor, k: Tensor, v: Tensor, documents: Documents | None) -> Tensor:
        if documents is None or not supports_flash_attention(q) or (self.training and self.dropout):
            return super().forward(q, k, v, documents)
        from torch.nn.attention.varlen import varlen_attn

        # `seq_len` bounds the length of every document, and unlike their true maximum it costs no host sync.
        _, seq_len, heads, _ = q.shape
        attended = varlen_attn(
            q.flatten(0, 1),
            repeat_kv(k, heads).flatten(0, 1),  # torch 2.11 has no grouped-query attention here
            repeat_kv(v, heads).flatten(0, 1),
            documents.offsets,
            documents.offsets,
            seq_len,
            seq_len,
            window_size=_CAUSAL_WINDOW,
        )
        assert isinstance(attended, Tensor)
        return attended.view(q.shape)
