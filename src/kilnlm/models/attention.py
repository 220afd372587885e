"""Causal attention with rotary positions: over whole rows, within documents, or from a cache."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kilnlm.config.shapes import RopeScaling
from kilnlm.kernels.cpu import functions
from kilnlm.kernels.cpu.library import serves
from kilnlm.models.protocol import Documents


class Angles(NamedTuple):
    """Each is [rows or 1, length, 1, head size / 2], in float32."""

    cos: Tensor
    sin: Tensor


class Rotary:
    """RoPE angles. Not a module, so that no cast, load or sharding can touch its float32 frequencies."""

    def __init__(self, dim: int, theta: float, scaling: RopeScaling | None = None) -> None:
        self.dim, self.theta, self.scaling = dim, theta, scaling
        self._frequencies: dict[torch.device, Tensor] = {}

    def frequencies(self) -> Tensor:
        frequencies = 1 / self.theta ** (torch.arange(0, self.dim, 2, dtype=torch.float32) / self.dim)
        if (scaling := self.scaling) is None:
            return frequencies
        # Llama 3: slow rotations are slowed further, fast ones kept, and those between blended.
        turns = scaling.original_max_position_embeddings * frequencies / (2 * math.pi)
        kept = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
        return torch.lerp(frequencies / scaling.factor, frequencies, kept.clamp(0, 1))

    def __call__(self, input_ids: Tensor, documents: Documents | None, seen: int) -> Angles:
        device = input_ids.device
        if device not in self._frequencies:
            self._frequencies[device] = self.frequencies().to(device)
        if documents is None:
            positions = torch.arange(seen, seen + input_ids.shape[1], device=device)[None]
        else:
            positions = documents.positions
        angles = positions[:, :, None, None] * self._frequencies[device]
        return Angles(angles.cos(), angles.sin())


def rotate(x: Tensor, angles: Angles) -> Tensor:
    """Turn `x` [rows, length, heads, size], pairing component i with i + size / 2 as transformers does."""
    a, b = x.chunk(2, -1)
    return torch.cat([a * angles.cos - b * angles.sin, b * angles.cos + a * angles.sin], -1).to(x.dtype)


class KVCache:
    """One layer's past keys and values, in a buffer that is renewed at twice the size when it is full."""

    def __init__(self, window: int | None = None) -> None:
        self.seen = self._held = 0
        self._window = window
        self._buffer: Tensor | None = None

    def extend(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Add [rows, new, heads, size] of each, and return all so far, or at least a window of them."""
        keys, values = self.make_room(k, *k.shape)
        keys[:, -k.shape[1] :], values[:, -k.shape[1] :] = k, v
        return keys, values

    def make_room(self, like: Tensor, rows: int, new: int, *head_shape: int) -> tuple[Tensor, Tensor]:
        """The keys and the values, ending in `new` positions for the caller to fill."""
        start = self._held
        if self._buffer is None or start + new > self._buffer.shape[2]:
            start = min(start, self._window or start)
            renewed = like.new_empty(2, rows, 2 * (start + new), *head_shape)
            if self._buffer is not None:
                renewed[:, :, :start] = self._buffer[:, :, self._held - start : self._held]
            self._buffer = renewed
        self.seen, self._held = self.seen + new, start + new
        return self._buffer[0, :, : self._held], self._buffer[1, :, : self._held]


def _within_documents_on_gpu(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    # torch 2.11 has no grouped heads here. The row length bounds every document's, and costs no host sync.
    k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    flat = [x.flatten(0, 1) for x in (q, k, v)]
    out = varlen_attn(
        flat[0], flat[1], flat[2], offsets, offsets, q.shape[1], q.shape[1], window_size=(-1, 0)
    )
    assert isinstance(out, Tensor)
    return out.view(q.shape)


def _has_flash(q: Tensor) -> bool:
    half = q.dtype in (torch.bfloat16, torch.float16) and q.shape[-1] % 8 == 0 and q.shape[-1] <= 256
    return q.is_cuda and half and torch.cuda.get_device_properties(q.device).major >= 8


def attend(
    q: Tensor, k: Tensor, v: Tensor, documents: Documents | None = None, dropout: float = 0.0
) -> Tensor:
    """All are [rows, length, heads, size]. The queries stand at the last positions of the keys."""
    queries, keys = q.shape[1], k.shape[1]
    if documents is not None and _has_flash(q) and not dropout:
        return _within_documents_on_gpu(q, k, v, documents.offsets)
    mask = None
    if documents is not None or 1 < queries < keys:
        positions = torch.arange(keys, device=q.device)
        mask = positions <= positions[keys - queries :, None]
        if documents is not None:
            mask = mask & (positions >= documents.first[:, None, :, None])
    if q.is_cuda and (mask is not None or not _has_flash(q)):  # else grouped heads take the slow kernel
        k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    causal, grouped = mask is None and queries > 1, q.shape[1] != k.shape[1]
    mixed = F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal=causal, enable_gqa=grouped)
    return mixed.transpose(1, 2)


def attend_nearby(
    q: Tensor, k: Tensor, v: Tensor, first: Tensor, block: int, back: int, dropout: float
) -> Tensor:
    """Causal attention at a cost that is linear in the length. Shapes are those of `attend`.

    Each run of `block` queries meets only its own keys and the `back` before them. `first` [rows or 1, queries]
    is the first key that a query sees, counted from the first query; cached keys have negative places.
    """
    rows, length, heads, _ = q.shape
    block, past = min(block, length), min(k.shape[1] - length, back)
    if length == block:
        back = past
    filler, span = -length % block, back + block

    def around(x: Tensor) -> Tensor:
        x = x[:, x.shape[1] - length - past :].repeat_interleave(heads // x.shape[2], 2)
        return F.pad(x, (0, 0, 0, 0, back - past, filler)).unfold(1, span, block).flatten(0, 1).mT

    places = torch.arange(length + filler, device=q.device).view(-1, block, 1)
    key_places = places[:, :1] + torch.arange(-back, block, device=q.device)
    first = F.pad(first.clamp(min=-past), (0, filler)).view(len(first), -1, block, 1)
    mask = ((key_places >= first) & (key_places <= places)).expand(rows, -1, -1, -1).flatten(0, 1)
    q = F.pad(q, (0, 0, 0, 0, 0, filler)).view(-1, block, *q.shape[2:]).transpose(1, 2)
    mixed = F.scaled_dot_product_attention(
        q, around(k).contiguous(), around(v).contiguous(), mask[:, None], dropout
    )
    return mixed.transpose(1, 2).reshape(rows, length + filler, heads, -1)[:, :length]


def rotary_attention(
    qkv: Tensor, heads: int, angles: Angles, documents: Documents | None, past: KVCache | None
) -> Tensor:
    """From `qkv` [rows, length, query heads + 2 x key heads, size] to [rows, length, query heads, size]."""
    if past is None and serves(qkv):
        first = None if documents is None else documents.first
        return functions.RotaryAttention.apply(qkv, *angles, first, heads)
    kv_heads = (qkv.shape[2] - heads) // 2
    qk, v = qkv.split([heads + kv_heads, kv_heads], 2)
    q, k = rotate(qk, angles).split([heads, kv_heads], 2)
    if past is not None:
        k, v = past.extend(k, v)
    return attend(q, k, v, documents)
