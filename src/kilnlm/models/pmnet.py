"""PMNet (Goo, Yun and Jung): sliding-window attention beside a tree of memory nodes, under its authors' names."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kilnlm.config.model import ModelConfig
from kilnlm.config.shapes import PMNetShape
from kilnlm.models.attention import Angles, KVCache, Rotary, attend, attend_nearby, rotate
from kilnlm.models.layers import Embedding, Linear, RMSNorm
from kilnlm.models.loss import HeadLoss
from kilnlm.models.phasor_memory import NodeStates, Read, Write
from kilnlm.models.protocol import Documents, LanguageModel, Output, Role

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


class Past(NamedTuple):
    """One layer's cache."""

    keys: KVCache
    nodes: NodeStates


class Level(NamedTuple):
    """Where each token stands in the tree."""

    nodes: Tensor
    anchors: Tensor
    segments: Tensor


class Attention(nn.Module):
    def __init__(self, shape: Any, window: int | None) -> None:
        super().__init__()
        width, bias, self.size = shape.hidden_size, shape.attention_bias, shape.head_dim
        self.window, self.dropout = window, shape.attention_dropout
        self.q_proj = Linear(width, shape.num_attention_heads * self.size, bias)
        self.k_proj = Linear(width, shape.num_key_value_heads * self.size, bias)
        self.v_proj = Linear(width, shape.num_key_value_heads * self.size, bias)
        self.o_proj = Linear(shape.num_attention_heads * self.size, width, bias)
        self.q_norm = RMSNorm(self.size, shape.rms_norm_eps)
        self.k_norm = RMSNorm(self.size, shape.rms_norm_eps)

    def forward(self, x: Tensor, angles: Angles, documents: Documents | None, past: Past | None) -> Tensor:
        q, k, v = (proj(x).unflatten(-1, (-1, self.size)) for proj in (self.q_proj, self.k_proj, self.v_proj))
        q, k = rotate(self.q_norm(q), angles), rotate(self.k_norm(k), angles)
        if past is not None:
            k, v = past.keys.extend(k, v)
        dropout = self.dropout if self.training else 0.0
        if self.window is None:
            return self.o_proj(attend(q, k, v, documents, dropout).flatten(2))
        first = torch.arange(x.shape[1], device=x.device)[None] - (self.window - 1)
        if documents is not None:
            first = first.maximum(documents.first)
        return self.o_proj(attend_nearby(q, k, v, first, self.window, self.window - 1, dropout).flatten(2))


class Block(nn.Module):
    def __init__(self, shape: Any, window: int | None, writes: bool) -> None:
        super().__init__()
        width, inner = shape.hidden_size, shape.intermediate_size
        self.input_layernorm = RMSNorm(width, shape.rms_norm_eps)
        self.self_attn = Attention(shape, window)
        self.memory_write_module = Write(shape) if writes else None
        self.memory_read_module = Read(shape)
        self.post_attention_layernorm = RMSNorm(width, shape.rms_norm_eps)
        sizes = {"gate_proj": (width, inner), "up_proj": (width, inner), "down_proj": (inner, width)}
        self.mlp: Any = nn.ModuleDict({name: Linear(*size, bias=False) for name, size in sizes.items()})

    def forward(
        self,
        hidden: Tensor,
        phases: Tensor,
        level: Level,
        angles: Angles,
        documents: Documents | None,
        past: Past | None,
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """The stream, the phases summed along each token's path, and the slots that a writing layer chose."""
        hidden, chosen = hidden + self.self_attn(self.input_layernorm(hidden), angles, documents, past), None
        if (write := self.memory_write_module) is not None:
            sums, chosen = write(hidden, phases + level.anchors, level.segments)
            if past is not None and write.accumulates:
                sums = past.nodes.carried_on(sums, level.nodes)
            phases = phases + sums
        hidden = hidden + self.memory_read_module(hidden, phases + level.anchors)
        x, mlp = self.post_attention_layernorm(hidden), self.mlp
        return hidden + mlp.down_proj(F.silu(mlp.gate_proj(x)) * mlp.up_proj(x)), phases, chosen


class PMNet(LanguageModel):
    def __init__(self, shape: Any) -> None:
        """`shape` is a `PMNetShape` with every size filled in."""
        super().__init__()
        self.shape, self.vocab_size = shape, shape.vocab_size
        width, period, slots = shape.hidden_size, shape.memory_write_period, shape.num_memory
        windows = shape.windows()
        self.reach = None if None in windows else sum(window - 1 for window in windows)
        anchors = [
            nn.Parameter(torch.empty(slots**level, slots, shape.memory_size))
            for level in range(-(-len(windows) // period))
        ]
        blocks = [Block(shape, window, index % period == 0) for index, window in enumerate(windows)]
        embedding = Embedding(self.vocab_size, width, shape.pad_token_id)
        self.model: Any = nn.ModuleDict(
            {
                "embed_tokens": embedding,
                "memory_embeddings": nn.ParameterList(anchors),
                "layers": nn.ModuleList(blocks),
                "norm": RMSNorm(width, shape.rms_norm_eps),
            }
        )
        self.lm_head = Linear(width, self.vocab_size, bias=False)
        if shape.tie_word_embeddings:
            self.lm_head.weight = embedding.weight
        self.rotary = Rotary(shape.head_dim, shape.rope_theta, shape.rope_scaling)
        self.head_loss = HeadLoss()

    def forward(
        self,
        input_ids: Tensor,
        *,
        targets: Tensor | None = None,
        lengths: Tensor | None = None,
        documents: Documents | None = None,
        cache: list[Past] | None = None,
    ) -> Output:
        """Without targets, `metrics["routes"]` [levels, rows, length] gives each token's node at each level."""
        angles = self.rotary(input_ids, documents, cache[0].keys.seen if cache else 0)
        hidden, period = self.model.embed_tokens(input_ids).float(), self.shape.memory_write_period
        phases, nodes, routes = hidden.new_zeros(1), torch.zeros_like(input_ids), []
        for index, block in enumerate(self.model.layers):
            if index % period == 0:
                level = self._level(index // period, nodes, lengths, documents)
                routes.append(nodes)
            past = cache[index] if cache else None
            hidden, phases, chosen = block(hidden, phases, level, angles, documents, past)
            if chosen is not None:
                nodes = nodes * self.shape.num_memory + chosen
        hidden = self.model.norm(hidden)
        if targets is None:
            return Output(logits=self.lm_head(hidden), metrics={"routes": torch.stack(routes)})
        return Output(loss=self.head_loss(hidden, self.lm_head.weight, targets))

    def _level(self, depth: int, nodes: Tensor, lengths: Tensor | None, documents: Documents | None) -> Level:
        table = self.model.memory_embeddings[depth]
        anchors = F.embedding(nodes, table.flatten(1)).unflatten(-1, table.shape[1:]).float()
        segments = nodes if documents is None else nodes + len(table) * documents.first.long()
        if lengths is not None:
            segments = segments.where(
                torch.arange(nodes.shape[1], device=nodes.device) < lengths[:, None], -1
            )
        return Level(nodes, anchors, segments)

    def initialise(self, name: str, module: nn.Module) -> None:
        for own, parameter in module.named_parameters(recurse=False):
            if isinstance(module, RMSNorm):
                parameter.fill_(1)
            elif own == "bias":
                parameter.zero_()
            else:
                anchor = isinstance(module, nn.ParameterList)
                parameter.normal_(0, 0.02 if anchor else self.shape.initializer_range)
        if isinstance(module, Embedding) and module.padding_idx is not None:
            module.weight[module.padding_idx] = 0

    def roles(self) -> dict[str, Role]:
        return {
            name: "other" if "memory_embeddings" in name else role for name, role in super().roles().items()
        }

    def new_cache(self) -> list[Past]:
        return [
            Past(
                KVCache(window),
                NodeStates(self.shape.num_memory ** (index // self.shape.memory_write_period)),
            )
            for index, window in enumerate(self.shape.windows())
        ]

    def flops_per_token(self, length: int) -> float:
        shape = self.shape
        per_slot = ("memory_read_module.proj_kv.weight", "memory_write_module.proj_k.weight")
        uses = {
            name: 0 if "memory_embeddings" in name else shape.num_memory if name.endswith(per_slot) else 1
            for name, _ in self.named_parameters()
        }
        seen = sum(min(length, 2 * (window or length)) for window in shape.windows())
        products = sum(uses[name] * parameter.numel() for name, parameter in self.named_parameters())
        return 6.0 * products + 12.0 * shape.num_attention_heads * shape.head_dim * seen

    def activations_per_token(self, length: int, lean: bool) -> tuple[float, float]:
        shape = self.shape
        node, heads = shape.num_memory * shape.memory_size, shape.num_attention_heads
        memory = node * (3 + 4 * shape.num_memory_read_heads + 9 / shape.memory_write_period)
        scores = 3 * heads * 2 * min(shape.sliding_window or length, length) * bool(shape.attention_dropout)
        dense = 7 * shape.hidden_size + 9 * heads * shape.head_dim + 4 * shape.intermediate_size
        return memory + scores + dense, 3.0 * shape.hidden_size

    def saved_config(self) -> dict[str, Any]:
        kinds = ["sliding_attention" if window else "full_attention" for window in self.shape.windows()]
        header = {"architectures": ["PMNetForCausalLM"], "model_type": "PMNet"}
        return header | self.shape.model_dump() | {"layer_types": kinds}


def build(config: ModelConfig) -> PMNet:
    return PMNet(PMNetShape(**config.own))


def from_saved(config: dict[str, Any]) -> ModelConfig:
    keys: dict[str, Any] = _PUBLISHED_DEFAULTS | {
        key: config[key] for key in PMNetShape.model_fields if key in config
    }
    keys["num_key_value_heads"] = keys["num_key_value_heads"] or keys["num_attention_heads"]
    return ModelConfig(arch="pmnet", **keys)
