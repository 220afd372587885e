"""Causal attention with rotary positions: over whole rows, within documents, or from a cache."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from kilnlm.config.architectures import RopeScaling
from kilnlm.models.native import functions
from kilnlm.models.native.library import serves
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


class KeyValues:
    """One layer's past keys and values, in a buffer that doubles when it is full."""

    def __init__(self) -> None:
        self.seen = 0
        self._buffer: Tensor | None = None

    def extend(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Add [rows, new, heads, size] of each, and return all so far."""
        start, end = self.seen, self.seen + k.shape[1]
        if self._buffer is None or end > self._buffer.shape[2]:
            grown = k.new_empty(2, len(k), 2 * end, *k.shape[2:])
            if self._buffer is not None:
                grown[:, :, :start] = self._buffer[:, :, :start]
            self._buffer = grown
        keys, values = self._buffer[0, :, :end], self._buffer[1, :, :end]
        keys[:, start:], values[:, start:], self.seen = k, v, end
        return keys, values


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


def attend(q: Tensor, k: Tensor, v: Tensor, documents: Documents | None = None) -> Tensor:
    """All are [rows, length, heads, size]. The queries stand at the last positions of the keys."""
    queries, keys = q.shape[1], k.shape[1]
    if documents is not None and _has_flash(q):
        return _within_documents_on_gpu(q, k, v, documents.offsets)
    mask = None
    if documents is not None or 1 < queries < keys:
        positions = torch.arange(keys, device=q.device)
        mask = positions <= positions[keys - queries :, None]
        if documents is not None:
            mask = mask & (positions >= documents.first[:, None, :, None])
    if q.is_cuda and not _has_flash(q):  # only the flash and the slow kernel take grouped heads
        k, v = (x.repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    causal, grouped = mask is None and queries > 1, q.shape[1] != k.shape[1]
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=grouped).transpose(1, 2)


def rotary_attention(
    qkv: Tensor, heads: int, angles: Angles, documents: Documents | None, past: KeyValues | None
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
