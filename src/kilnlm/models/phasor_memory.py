"""PMNet's memory: a tree of nodes that hold angles, which each token turns and reads on its way to a leaf."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from kilnlm.models.layers import Linear, RMSNorm


def _angles(x: Tensor) -> Tensor:
    return math.pi * x.float().tanh()


def geometry(phases: Tensor) -> Tensor:
    return torch.cat([phases.sin(), phases.cos()], -1)


def _similarity(query: Tensor, keys: Tensor) -> Tensor:
    return (query - keys).cos().sum(-1) / math.sqrt(keys.shape[-1])


def segmented_sums(values: Tensor, segments: Tensor) -> tuple[Tensor, Tensor]:
    """Running sums of [rows, length, size] within each row's segments, mod 2 pi; and each segment's length."""
    rows, length, _ = values.shape
    ordered, order = segments.sort(stable=True, dim=1)
    starts = torch.searchsorted(ordered, ordered)
    sizes = torch.searchsorted(ordered, ordered, right=True) - starts
    back = order.argsort(1)

    def pick(x: Tensor, places: Tensor) -> Tensor:
        flat = places + length * torch.arange(rows, device=x.device)[:, None]
        return x.flatten(0, 1).index_select(0, flat.flatten()).view(x.shape)

    # In float32, the difference of two long sums would carry the rounding of other segments.
    precise = pick(values, order).to(torch.float32 if values.device.type == "mps" else torch.float64)
    running = precise.cumsum(1)
    within = running - pick(running - precise, starts)
    return pick(within.remainder(2 * math.pi).float(), back), sizes.gather(1, back)


class Write(nn.Module):
    def __init__(self, shape: Any) -> None:
        super().__init__()
        width, size = shape.hidden_size, shape.memory_size
        self.accumulates = shape.memory_cumsum
        self.norm = RMSNorm(width, shape.rms_norm_eps)
        self.proj_q, self.proj_v = Linear(width, size), Linear(width, size)
        self.proj_k, self.proj_out = Linear(2 * size, size), Linear(size, size)

    def forward(self, hidden: Tensor, slots: Tensor, segments: Tensor) -> tuple[Tensor, Tensor]:
        """What has built up in each token's node, [rows, length, slots, angles], and the slot that it chooses.

        Tokens share a segment when they share a node and a document. Padding has the segment -1.
        """
        x = self.norm(hidden)
        scores = _similarity(_angles(self.proj_q(x))[:, :, None], _angles(self.proj_k(geometry(slots))))
        turns = scores.softmax(-1)[..., None] * _angles(self.proj_out(self.proj_v(x)))[:, :, None]
        turns = turns * (segments >= 0)[:, :, None, None]
        if not self.accumulates:
            return turns, scores.argmax(-1)
        sums, visitors = segmented_sums(turns.flatten(2), segments)
        if self.training:
            # A segment's visitors share one count, so scaling the sums' gradient scales that of each turn.
            sums = sums.detach() + (sums - sums.detach()) * visitors[..., None] ** -0.5
        return sums.view(turns.shape), scores.argmax(-1)


class Read(nn.Module):
    def __init__(self, shape: Any) -> None:
        super().__init__()
        width, size, self.heads = shape.hidden_size, shape.memory_size, shape.num_memory_read_heads
        self.norm = RMSNorm(width, shape.rms_norm_eps)
        self.proj_q = Linear(width, self.heads * size)
        self.proj_kv = Linear(2 * size, 2 * self.heads * size)
        self.proj_out = Linear(self.heads * size, width)

    def forward(self, hidden: Tensor, slots: Tensor) -> Tensor:
        query = _angles(self.proj_q(self.norm(hidden))).unflatten(-1, (1, self.heads, -1))
        keys, values = self.proj_kv(geometry(slots)).unflatten(-1, (2, self.heads, -1)).unbind(3)
        shares = _similarity(query, _angles(keys)).softmax(2)
        return self.proj_out((shares[..., None] * values).sum(2).flatten(2))


class NodeStates:
    """For cached decoding: where each node of one level stood after its last visitor."""

    def __init__(self, nodes: int) -> None:
        self._nodes = nodes
        self._table: Tensor | None = None

    def carried_on(self, sums: Tensor, nodes: Tensor) -> Tensor:
        rows, length = nodes.shape
        if self._table is None:
            self._table = sums.new_zeros(rows, self._nodes, *sums.shape[2:])
        row = torch.arange(rows, device=nodes.device)[:, None]
        sums = (self._table[row, nodes] + sums).remainder(2 * math.pi)
        places = torch.arange(length, device=nodes.device).expand(rows, -1)
        last = nodes.new_zeros(rows, self._nodes).scatter_reduce_(1, nodes, places, "amax")
        self._table[row, nodes] = sums[row, last.gather(1, nodes)]
        return sums
