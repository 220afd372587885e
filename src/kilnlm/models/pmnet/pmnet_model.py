"""A Qwen3-style decoder with sliding-window attention beside a tree of memory nodes, under its authors' names."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kilnlm.config.model import ModelConfig
from kilnlm.config.shapes import PMNetShape
from kilnlm.models.attention import CausalAttention, SlidingWindowAttention
from kilnlm.models.built_in import DecoderWithHead, reject_unsupported_arguments
from kilnlm.models.kv_cache import KVCache
from kilnlm.models.layers import MLP, Attention, RMSNorm, empty_embedding
from kilnlm.models.pmnet.phasor_memory import PADDING_SEGMENT, MemoryRead, MemoryWrite, NodeCache, PMNetSizes
from kilnlm.models.protocol import (
    ATTENTION_FLOPS,
    FLOPS_PER_PARAMETER,
    AttentionPattern,
    Documents,
    Output,
    Role,
    SampledIds,
)
from kilnlm.models.rope import RopeAngles, Rotary
from kilnlm.runtime.arithmetic import ceil_div

_ANCHOR_STD = 0.02  # the authors', whatever `initializer_range` is

# What a key means when the authors' config.json leaves it out.
_PUBLISHED_DEFAULTS = {
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 22016,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "head_dim": 128,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
    "num_memory": 32,
    "num_memory_read_heads": 8,
    "memory_write_period": 4,
    "tie_word_embeddings": False,
    "max_position_embeddings": 32768,
}


class LayerCache(NamedTuple):
    kv: KVCache
    nodes: NodeCache


class TreeLevel(NamedTuple):
    """Where each token stands at one level of the tree."""

    nodes: Tensor
    """[batch, seq_len]: the number of its node."""
    anchors: Tensor
    """[batch, seq_len, num_memory, memory_size]: that node's learnt angles."""
    segments: Tensor
    """[batch, seq_len]: equal for the tokens that share a node and a document."""


class PMNetLayer(nn.Module):
    def __init__(self, sizes: PMNetSizes, window: int | None, writes: bool) -> None:
        super().__init__()
        inner_attention: nn.Module
        if window is None:
            inner_attention = CausalAttention(sizes.attention_dropout)
        else:
            inner_attention = SlidingWindowAttention(window, sizes.attention_dropout)
        self.input_layernorm = RMSNorm(sizes.hidden_size, sizes.rms_norm_eps)
        self.self_attn = Attention(sizes, inner_attention, qk_norm=True, bias=sizes.attention_bias)
        self.memory_write_module = MemoryWrite(sizes) if writes else None
        self.memory_read_module = MemoryRead(sizes)
        self.post_attention_layernorm = RMSNorm(sizes.hidden_size, sizes.rms_norm_eps)
        self.mlp = MLP(sizes)

    def forward(
        self,
        hidden: Tensor,
        phases: Tensor,
        level: TreeLevel,
        angles: RopeAngles,
        documents: Documents | None,
        cache: LayerCache | None,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """The residual stream, the node states summed along each token's path, and a writing layer's choices."""
        kv_cache = None if cache is None else cache.kv
        hidden = hidden + self.self_attn(self.input_layernorm(hidden), angles, documents, kv_cache)
        chosen_slots = None
        if self.memory_write_module is not None:
            states, chosen_slots = self.memory_write_module(hidden, phases + level.anchors, level.segments)
            if cache is not None and self.memory_write_module.accumulates:
                states = cache.nodes.accumulate(states, level.nodes)
            phases = phases + states
        hidden = hidden + self.memory_read_module(hidden, phases + level.anchors)
        hidden = hidden + self.mlp(self.post_attention_layernorm(hidden))
        return hidden, phases, chosen_slots


class PMNetDecoder(nn.Module):
    """Each level of the tree serves `memory_write_period` layers, of which the first writes and all read."""

    def __init__(self, sizes: PMNetSizes) -> None:
        super().__init__()
        self.write_period = sizes.memory_write_period
        self.num_slots = sizes.num_memory
        self.embed_tokens = empty_embedding(sizes.vocab_size, sizes.hidden_size, sizes.pad_token_id)
        self.memory_embeddings = nn.ParameterList(  # the anchors
            nn.Parameter(torch.empty(self.num_slots**depth, self.num_slots, sizes.memory_size))
            for depth in range(ceil_div(sizes.num_hidden_layers, self.write_period))
        )
        self.layers = nn.ModuleList(
            PMNetLayer(sizes, window, writes=index % self.write_period == 0)
            for index, window in enumerate(sizes.windows())
        )
        self.norm = RMSNorm(sizes.hidden_size, sizes.rms_norm_eps)
        self.rotary = Rotary(sizes.head_dim, sizes.rope_theta, sizes.rope_scaling)

    def forward(
        self,
        input_ids: Tensor,
        lengths: Tensor | None,
        documents: Documents | None,
        cache: list[LayerCache] | None,
    ) -> tuple[Tensor, list[Tensor]]:
        """The final hidden states, and each token's node at each level."""
        angles = self.rotary(input_ids, documents, start=cache[0].kv.tokens_seen if cache else 0)
        hidden = self.embed_tokens(input_ids)
        phases = hidden.new_zeros(1, dtype=torch.float32)
        nodes = torch.zeros_like(input_ids)  # every token starts at the root
        routes = []
        for index, layer in enumerate(self.layers):
            if index % self.write_period == 0:
                level = self._enter_level(index // self.write_period, nodes, lengths, documents)
                routes.append(nodes)
            layer_cache = cache[index] if cache else None
            hidden, phases, chosen_slots = layer(hidden, phases, level, angles, documents, layer_cache)
            if chosen_slots is not None:
                nodes = nodes * self.num_slots + chosen_slots
        return self.norm(hidden), routes

    def _enter_level(
        self, depth: int, nodes: Tensor, lengths: Tensor | None, documents: Documents | None
    ) -> TreeLevel:
        table = self.memory_embeddings[depth]
        anchors = F.embedding(nodes, table.flatten(1)).unflatten(-1, table.shape[1:]).float()
        segments = nodes
        if documents is not None:
            segments = nodes + len(table) * documents.first.long()
        if lengths is not None:
            is_token = torch.arange(nodes.shape[1], device=nodes.device) < lengths[:, None]
            segments = segments.where(is_token, PADDING_SEGMENT)
        return TreeLevel(nodes, anchors, segments)


class PMNet(DecoderWithHead):
    mixed_precision_bytes = 3.1  # the angles stay float32

    def __init__(self, sizes: PMNetSizes) -> None:
        super().__init__("PMNet", sizes, PMNetDecoder(sizes))
        self.shape = sizes
        windows = [window for window in sizes.windows() if window is not None]
        if len(windows) == sizes.num_hidden_layers:
            self.reach = sum(window - 1 for window in windows)

    def forward(
        self,
        input_ids: Tensor,
        *,
        targets: Tensor | None = None,
        lengths: Tensor | None = None,
        documents: Documents | None = None,
        cache: list[LayerCache] | None = None,
        sampled: SampledIds | None = None,
        **unsupported: None,
    ) -> Output:
        """Without targets, `metrics["routes"]` [levels, batch, seq_len] gives each token's node at each level."""
        reject_unsupported_arguments(unsupported)
        hidden, routes = self.model(input_ids, lengths, documents, cache)
        output = self.logits_or_loss(hidden, targets, sampled)
        if targets is None:
            return output._replace(metrics={"routes": torch.stack(routes)})
        return output

    def new_cache(self) -> list[LayerCache]:
        shape = self.shape
        return [
            LayerCache(KVCache(window), NodeCache(shape.num_memory ** (index // shape.memory_write_period)))
            for index, window in enumerate(shape.windows())
        ]

    def initialise(self, name: str, module: nn.Module) -> None:
        for parameter_name, parameter in module.named_parameters(recurse=False):
            if isinstance(module, RMSNorm):
                parameter.fill_(1)
            elif parameter_name == "bias":
                parameter.zero_()
            elif name == "model.memory_embeddings":
                parameter.normal_(0, _ANCHOR_STD)
            else:
                parameter.normal_(0, self.shape.initializer_range)
        if isinstance(module, nn.Embedding) and module.padding_idx is not None:
            module.weight[module.padding_idx] = 0

    def roles(self) -> dict[str, Role]:
        """The anchors get no weight decay, as in the authors' recipe."""
        return {
            name: "other" if "memory_embeddings" in name else role for name, role in super().roles().items()
        }

    def flops_per_token(self, length: int) -> float:
        shape = self.shape
        multiplications = 0
        for name, parameter in self.named_parameters():
            if name.endswith(("memory_read_module.proj_kv.weight", "memory_write_module.proj_k.weight")):
                multiplications += shape.num_memory * parameter.numel()  # once for each slot
            elif "memory_embeddings" not in name:
                multiplications += parameter.numel()
        keys_scored = shape.num_hidden_layers * self.attention_pattern(length).keys
        query_size = shape.num_attention_heads * shape.head_dim
        return FLOPS_PER_PARAMETER * multiplications + ATTENTION_FLOPS * query_size * keys_scored

    def activations_per_token(self, length: int, lean: bool) -> tuple[float, float]:
        shape = self.shape
        # Counts of the tensors of each size that autograd saves. Only some layers write.
        node_size = shape.num_memory * shape.memory_size
        memory = node_size * (3 + 4 * shape.num_memory_read_heads + 9 / shape.memory_write_period)
        query_size = shape.num_attention_heads * shape.head_dim
        dense = 7 * shape.hidden_size + 9 * query_size + 4 * shape.intermediate_size
        return memory + dense, 3.0 * shape.hidden_size

    def attention_pattern(self, length: int) -> AttentionPattern:
        shape = self.shape
        # Local attention scores a block of queries against two windows of keys.
        keys = sum(length if window is None else min(length, 2 * window) for window in shape.windows())
        return AttentionPattern(
            shape.num_attention_heads, keys / shape.num_hidden_layers, shape.attention_dropout > 0
        )

    def saved_config(self) -> dict[str, Any]:
        layer_types = ["sliding_attention" if window else "full_attention" for window in self.shape.windows()]
        header = {"architectures": ["PMNetForCausalLM"], "model_type": "PMNet"}
        return header | self.shape.model_dump() | {"layer_types": layer_types}


def build(config: ModelConfig) -> PMNet:
    return PMNet(PMNetSizes(**config.own))


def from_saved(saved: dict[str, Any]) -> ModelConfig:
    given = {key: saved[key] for key in PMNetShape.model_fields if key in saved}
    keys: dict[str, Any] = _PUBLISHED_DEFAULTS | given
    if not keys["num_key_value_heads"]:
        keys["num_key_value_heads"] = keys["num_attention_heads"]
    return ModelConfig(arch="pmnet", **keys)
