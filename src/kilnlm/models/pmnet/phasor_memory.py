"""PMNet's memory: a tree of nodes that hold angles, which each token rotates and reads on its way to a leaf.

A node has `num_memory` slots of `memory_size` angles. Angles and similarities are float32 at any precision.
"""

import math

import torch
from torch import Tensor, nn

from kilnlm.config.shapes import PMNetShape
from kilnlm.models.layers import DecoderSizes, RMSNorm

PADDING_SEGMENT = -1


class PMNetSizes(DecoderSizes, PMNetShape):
    """A `PMNetShape` in which every size is known."""

    def windows(self) -> list[int | None]:
        """The attention window of each layer; None for full attention."""
        if self.layer_types:
            is_sliding = [kind == "sliding_attention" for kind in self.layer_types]
        else:
            layers = range(self.num_hidden_layers)
            is_sliding = [self.use_sliding_window and layer >= self.max_window_layers for layer in layers]
        return [self.sliding_window if sliding else None for sliding in is_sliding]


def _to_angles(x: Tensor) -> Tensor:
    return math.pi * x.float().tanh()


def _sin_cos(angles: Tensor) -> Tensor:
    return torch.cat([angles.sin(), angles.cos()], -1)


def _similarity(query: Tensor, keys: Tensor) -> Tensor:
    """The scaled dot product of the unit phasors that have these angles."""
    return (query - keys).cos().sum(-1) / math.sqrt(keys.shape[-1])


def segmented_cumsum(values: Tensor, segments: Tensor) -> tuple[Tensor, Tensor]:
    """Prefix sums of [batch, seq_len, size] over the tokens of a segment, mod 2 pi; and each segment's length.

    Each sequence is sorted by segment and summed once. The total before a segment's start is then subtracted.
    """
    batch, seq_len, _ = values.shape
    sorted_segments, order = segments.sort(stable=True, dim=1)
    starts = torch.searchsorted(sorted_segments, sorted_segments)
    lengths = torch.searchsorted(sorted_segments, sorted_segments, right=True) - starts
    inverse_order = order.argsort(1)

    def gather_tokens(x: Tensor, positions: Tensor) -> Tensor:
        flat_positions = positions + seq_len * torch.arange(batch, device=x.device)[:, None]
        return x.flatten(0, 1).index_select(0, flat_positions.flatten()).view(x.shape)

    # In float32, the difference of two long sums would carry the rounding of other segments. MPS has no float64.
    dtype = torch.float32 if values.device.type == "mps" else torch.float64
    sorted_values = gather_tokens(values, order).to(dtype)
    running = sorted_values.cumsum(1)
    within_segment = running - gather_tokens(running - sorted_values, starts)
    sums = within_segment.remainder(2 * math.pi).float()
    return gather_tokens(sums, inverse_order), lengths.gather(1, inverse_order)


class MemoryWrite(nn.Module):
    """Each token rotates all the slots of its node, by softmax weights, and goes on to the best slot's child."""

    def __init__(self, sizes: PMNetSizes) -> None:
        super().__init__()
        self.accumulates = sizes.memory_cumsum
        self.norm = RMSNorm(sizes.hidden_size, sizes.rms_norm_eps)
        self.proj_q = nn.Linear(sizes.hidden_size, sizes.memory_size)
        self.proj_v = nn.Linear(sizes.hidden_size, sizes.memory_size)
        self.proj_k = nn.Linear(2 * sizes.memory_size, sizes.memory_size)
        self.proj_out = nn.Linear(sizes.memory_size, sizes.memory_size)

    def forward(self, hidden: Tensor, slots: Tensor, segments: Tensor) -> tuple[Tensor, Tensor]:
        """The state of each token's node, [batch, seq_len, num_memory, memory_size], and its chosen slot.

        Tokens share a segment when they share a node and a document.
        """
        x = self.norm(hidden)
        query = _to_angles(self.proj_q(x))[:, :, None]
        keys = _to_angles(self.proj_k(_sin_cos(slots)))
        scores = _similarity(query, keys)
        chosen_slots = scores.argmax(-1)
        rotations = scores.softmax(-1)[..., None] * _to_angles(self.proj_out(self.proj_v(x)))[:, :, None]
        rotations = rotations * (segments != PADDING_SEGMENT)[:, :, None, None]
        if not self.accumulates:
            return rotations, chosen_slots
        states, visitors = segmented_cumsum(rotations.flatten(2), segments)
        if self.training:
            # The authors scale each rotation's gradient by 1 / sqrt(its node's visitors), and leave the values.
            # A segment's tokens share that count, so scaling the gradient of the sums does the same.
            states = states.detach() + (states - states.detach()) * visitors[..., None] ** -0.5
        return states.view(rotations.shape), chosen_slots


class MemoryRead(nn.Module):
    """Multi-head attention of each token over the slots of its node."""

    def __init__(self, sizes: PMNetSizes) -> None:
        super().__init__()
        self.num_heads = sizes.num_memory_read_heads
        self.norm = RMSNorm(sizes.hidden_size, sizes.rms_norm_eps)
        self.proj_q = nn.Linear(sizes.hidden_size, self.num_heads * sizes.memory_size)
        self.proj_kv = nn.Linear(2 * sizes.memory_size, 2 * self.num_heads * sizes.memory_size)
        self.proj_out = nn.Linear(self.num_heads * sizes.memory_size, sizes.hidden_size)

    def forward(self, hidden: Tensor, slots: Tensor) -> Tensor:
        query = _to_angles(self.proj_q(self.norm(hidden))).unflatten(-1, (1, self.num_heads, -1))
        keys, values = self.proj_kv(_sin_cos(slots)).unflatten(-1, (2, self.num_heads, -1)).unbind(3)
        weights = _similarity(query, _to_angles(keys)).softmax(2)  # [batch, seq_len, num_memory, heads]
        weights = weights.to(values.dtype)  # or their product would be float32
        return self.proj_out((weights[..., None] * values).sum(2).flatten(2))


class NodeCache:
    """For cached decoding: the state of each node of one level after its last visitor."""

    def __init__(self, num_nodes: int) -> None:
        self._num_nodes = num_nodes
        self._table: Tensor | None = None  # [batch, num_nodes, num_memory, memory_size]

    def accumulate(self, states: Tensor, nodes: Tensor) -> Tensor:
        """Add what earlier calls left in each token's node to `states`, and store the result for later calls."""
        batch = len(nodes)
        if self._table is None:
            self._table = states.new_zeros(batch, self._num_nodes, *states.shape[2:])
        sequences = torch.arange(batch, device=nodes.device)[:, None]
        states = (self._table[sequences, nodes] + states).remainder(2 * math.pi)
        # All the visitors of a node store its last visitor's state, so it does not matter whose write wins.
        sorted_nodes, order = nodes.sort(stable=True, dim=1)
        last_visitor = order.gather(1, torch.searchsorted(sorted_nodes, nodes, right=True) - 1)
        self._table[sequences, nodes] = states[sequences, last_visitor]
        return states
