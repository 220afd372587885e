"""Rotary position embeddings (RoPE; Su et al., arXiv 2104.09864), with Llama 3's optional scaling."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from kilnlm.config.shapes import RopeScaling
from kilnlm.models.protocol import Documents


class RopeAngles(NamedTuple):
    """Each is [batch or 1, seq_len, 1, head_dim / 2], in float32."""

    cos: Tensor
    sin: Tensor


class Rotary:
    """Gives the angles. Not a module, so that no cast, load or sharding can touch its float32 frequencies."""

    def __init__(self, head_dim: int, theta: float, scaling: RopeScaling | None = None) -> None:
        self.head_dim = head_dim
        self.theta = theta
        self.scaling = scaling
        self._frequencies_on: dict[torch.device, Tensor] = {}

    def frequencies(self) -> Tensor:
        """Radians per position, for each pair of a head's components."""
        exponents = torch.arange(0, self.head_dim, 2, dtype=torch.float32) / self.head_dim
        frequencies = 1 / self.theta**exponents
        scaling = self.scaling
        if scaling is None:
            return frequencies
        # Llama 3: low frequencies are divided by the factor, high ones kept, and those between interpolated.
        turns = scaling.original_max_position_embeddings * frequencies / (2 * math.pi)
        kept = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
        return torch.lerp(frequencies / scaling.factor, frequencies, kept.clamp(0, 1))

    def __call__(self, input_ids: Tensor, documents: Documents | None, start: int) -> RopeAngles:
        """Positions count from `start`, or from 0 in each of `documents`."""
        device = input_ids.device
        if device not in self._frequencies_on:
            self._frequencies_on[device] = self.frequencies().to(device)
        if documents is None:
            positions = torch.arange(start, start + input_ids.shape[1], device=device)[None]
        else:
            positions = documents.positions
        angles = positions[:, :, None, None] * self._frequencies_on[device]
        return RopeAngles(angles.cos(), angles.sin())


def apply_rope(x: Tensor, angles: RopeAngles) -> Tensor:
    """Rotate `x` [batch, seq_len, heads, head_dim]. Component i pairs with i + head_dim / 2, as in transformers."""
    x1, x2 = x.chunk(2, -1)
    cos, sin = angles
    # Rounded before they are joined, or the compiler may write the joint tensor out in float32.
    return torch.cat([(x1 * cos - x2 * sin).to(x.dtype), (x2 * cos + x1 * sin).to(x.dtype)], -1)
