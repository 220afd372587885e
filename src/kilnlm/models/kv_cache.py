"""The KV cache of one attention layer."""

from torch import Tensor


class KVCache:
    """Keys and values lie in one buffer, which is replaced by one of twice the needed size when it is full.

    With a sliding `window`, older positions are dropped at that moment, so memory stays bounded.
    """

    def __init__(self, window: int | None = None) -> None:
        self.tokens_seen = 0
        self._tokens_held = 0
        self._window = window
        self._buffer: Tensor | None = None  # [2, batch, capacity, kv_heads, head_dim]

    def append(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Add [batch, new_tokens, kv_heads, head_dim] of each. Return all so far, or at least a window of them."""
        keys, values = self.reserve(k, *k.shape)
        new_tokens = k.shape[1]
        keys[:, -new_tokens:] = k
        values[:, -new_tokens:] = v
        return keys, values

    def truncate(self, length: int) -> bool:
        """Keep only the first `length` positions. Returns False where a sliding window has dropped some."""
        if self._tokens_held < self.tokens_seen:
            return False
        self.tokens_seen = self._tokens_held = length
        return True

    def reserve(
        self, like: Tensor, batch: int, new_tokens: int, kv_heads: int, head_dim: int
    ) -> tuple[Tensor, Tensor]:
        """Return the keys and the values, ending in `new_tokens` positions for the caller to fill."""
        kept = self._tokens_held
        if self._buffer is None or kept + new_tokens > self._buffer.shape[2]:
            if self._window is not None:
                kept = min(kept, self._window)
            buffer = like.new_empty(2, batch, 2 * (kept + new_tokens), kv_heads, head_dim)
            if self._buffer is not None:
                buffer[:, :, :kept] = self._buffer[:, :, self._tokens_held - kept : self._tokens_held]
            self._buffer = buffer
        self.tokens_seen += new_tokens
        self._tokens_held = kept + new_tokens
        held = self._buffer.narrow(2, 0, self._tokens_held)
        return held[0], held[1]
