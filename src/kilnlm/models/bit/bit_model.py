"""A pre-norm transformer over single bits, with sinusoidal positions, chunked attention and reversible layers."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kilnlm.config.model import ModelConfig
from kilnlm.config.shapes import BitShape
from kilnlm.models.attention import CausalAttention, local_attention
from kilnlm.models.bit.reversible import Tape, reversible_layer
from kilnlm.models.bit.telemetry import compute_telemetry
from kilnlm.models.built_in import BuiltInModel, reject_unsupported_arguments
from kilnlm.models.kv_cache import KVCache
from kilnlm.models.layers import empty_embedding
from kilnlm.models.protocol import ATTENTION_FLOPS, AttentionPattern, Documents, Output
from kilnlm.runtime.errors import UserError

_MODEL_TYPE = "kilnlm_bit"  # plain `bit` is an image model of transformers
_POSITION_BASE = 10000  # Vaswani et al., arXiv 1706.03762
_EMBEDDING_STD = 1  # the size of the position signal that is added to it
_MATRIX_STD = 0.02  # as in GPT-2, which also scales each residual branch's output by 1 / sqrt(branches)


def sinusoidal_positions(positions: Tensor, d_model: int) -> Tensor:
    """Sines in the even components, and cosines in the odd ones."""
    exponents = torch.arange(0, d_model, 2, device=positions.device) / d_model
    angles = positions[..., None] * _POSITION_BASE**-exponents
    return torch.stack([angles.sin(), angles.cos()], -1).flatten(-2)


class LayerNorm(nn.LayerNorm):
    """Works in the residual stream's precision, also where FSDP has cast the weights."""

    def forward(self, x: Tensor) -> Tensor:
        return F.layer_norm(
            x, self.normalized_shape, self.weight.to(x.dtype), self.bias.to(x.dtype), self.eps
        )


class BitAttention(nn.Module):
    """Multi-head self-attention, full or chunked, with the parameters of `nn.MultiheadAttention`."""

    def __init__(self, shape: BitShape) -> None:
        super().__init__()
        self.num_heads = shape.nhead
        self.chunk_size = shape.chunk_size
        self.overlap = shape.overlap
        self.dropout = shape.dropout
        self.in_proj_weight = nn.Parameter(torch.empty(3 * shape.d_model, shape.d_model))
        self.in_proj_bias = nn.Parameter(torch.empty(3 * shape.d_model))
        self.out_proj = nn.Linear(shape.d_model, shape.d_model)
        self.full_attention = CausalAttention(shape.dropout)

    def in_proj(self, x: Tensor) -> Tensor:
        return F.linear(x, self.in_proj_weight, self.in_proj_bias)

    def forward(
        self,
        x: Tensor,
        documents: Documents | None,
        cache: KVCache | None,
        attention_maps: list[Tensor] | None,
    ) -> Tensor:
        """Appends this layer's attention probabilities to `attention_maps`, if that is a list."""
        start = 0 if cache is None else cache.tokens_seen
        q, k, v = self.in_proj(x).unflatten(-1, (3, self.num_heads, -1)).unbind(2)
        if cache is not None:
            k, v = cache.append(k, v)

        # A query sees back to the start of its document, or to `overlap` before its chunk if that is nearer.
        indices = torch.arange(start, start + x.shape[1], device=x.device)[None]
        positions = indices if documents is None else documents.positions
        reach = positions
        if self.chunk_size is not None:
            reach = positions.minimum(positions % self.chunk_size + self.overlap)
        if attention_maps is not None:
            attention_maps.append(_attention_probabilities(q, k, indices, reach))

        if self.chunk_size is None:
            attended = self.full_attention(q, k, v, documents)
        else:
            look_back = self.overlap
            if start or documents is not None:
                # Chunks then need not line up with this call's blocks, and reach into the block before.
                look_back += self.chunk_size - 1
            dropout = self.dropout if self.training else 0.0
            attended = local_attention(q, k, v, indices - start - reach, self.chunk_size, look_back, dropout)
        return self.out_proj(attended.flatten(2))


def _attention_probabilities(q: Tensor, k: Tensor, query_indices: Tensor, reach: Tensor) -> Tensor:
    """The dense matrix, [batch, heads, q_len, kv_len], which attention itself never forms."""
    distances = (query_indices[..., None] - torch.arange(k.shape[1], device=k.device))[:, None]
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / math.sqrt(q.shape[-1])
    masked = (distances < 0) | (distances > reach[:, None, :, None])
    return scores.detach().masked_fill(masked, -math.inf).softmax(-1)


class BitLayer(nn.Module):
    def __init__(self, shape: BitShape) -> None:
        super().__init__()
        self.reversible = shape.reversible
        self.drop = nn.Dropout(shape.dropout)
        self.self_attn = BitAttention(shape)
        self.linear1 = nn.Linear(shape.d_model, shape.dim_feedforward)
        self.linear2 = nn.Linear(shape.dim_feedforward, shape.d_model)
        self.norm1 = LayerNorm(shape.d_model)
        self.norm2 = LayerNorm(shape.d_model)

    def attention_branch(
        self,
        x: Tensor,
        documents: Documents | None,
        cache: KVCache | None,
        attention_maps: list[Tensor] | None,
    ) -> Tensor:
        return self.drop(self.self_attn(self.norm1(x), documents, cache, attention_maps))

    def feed_forward_branch(self, x: Tensor) -> Tensor:
        x = self.drop(F.relu(self.linear1(self.norm2(x))))
        return self.drop(self.linear2(x))

    def forward(
        self,
        u: Tensor,
        v: Tensor,
        tape: Tape | None,
        documents: Documents | None,
        cache: KVCache | None,
        attention_maps: list[Tensor] | None,
    ) -> tuple[Tensor, Tensor]:
        """u and v are the two residual streams. In a model that is not reversible they are one tensor."""
        attention = partial(
            self.attention_branch, documents=documents, cache=cache, attention_maps=attention_maps
        )
        if self.reversible and torch.is_grad_enabled():
            return reversible_layer(u, v, attention, self.feed_forward_branch, list(self.parameters()), tape)
        u = u + attention(v)
        if self.reversible:
            return u, v + self.feed_forward_branch(u)
        u = u + self.feed_forward_branch(u)
        return u, u


class BitTransformer(BuiltInModel):
    vocab_size = 2
    mixed_precision_bytes = 2.0  # the streams stay float32, but dropout's masks are single bytes

    def __init__(self, shape: BitShape) -> None:
        super().__init__(_MODEL_TYPE)
        self.shape = shape
        self.max_length = shape.max_seq_len
        self.recomputes = shape.reversible
        self.embedding = empty_embedding(self.vocab_size, shape.d_model)
        self.layers = nn.ModuleList(BitLayer(shape) for _ in range(shape.num_layers))
        self.out_head = nn.Linear(shape.d_model, self.vocab_size)

    def forward(
        self,
        input_ids: Tensor,
        *,
        targets: Tensor | None = None,
        lengths: Tensor | None = None,
        documents: Documents | None = None,
        cache: list[KVCache] | None = None,
        **unsupported: None,
    ) -> Output:
        reject_unsupported_arguments(unsupported)
        batch, seq_len = input_ids.shape
        start = cache[0].tokens_seen if cache else 0
        if start + seq_len > self.shape.max_seq_len:
            raise UserError(
                f"{start + seq_len} bits are more than max_seq_len ({self.max_length}). Give fewer."
            )
        if documents is None:
            positions = torch.arange(start, start + seq_len, device=input_ids.device)
        else:
            positions = documents.positions
        attention_maps: list[Tensor] | None = None
        if self.shape.full_attn_logging and targets is None:
            attention_maps = []
        # The reversible backward pass runs attention again, which would append to the cache or the maps twice.
        tape = Tape() if self.recomputes and cache is None and attention_maps is None else None

        u = v = self.embedding(input_ids) + sinusoidal_positions(positions, self.shape.d_model)
        for index, layer in enumerate(self.layers):
            u, v = layer(u, v, tape, documents, cache[index] if cache else None, attention_maps)
        logits = self.out_head(F.layer_norm((u + v) / 2, u.shape[-1:])).to(u.dtype)

        if lengths is None:
            lengths = input_ids.new_full((batch,), seq_len)
        metrics = compute_telemetry(logits.detach().float().softmax(-1)[..., 1], lengths, self.shape)
        if attention_maps is not None:
            metrics["attention_maps"] = torch.stack(attention_maps)
        if targets is None:
            return Output(logits=logits, metrics=metrics)
        loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
        return Output(loss=loss, metrics=metrics)

    def new_cache(self) -> list[KVCache]:
        return [KVCache() for _ in self.layers]

    def initialise(self, name: str, module: nn.Module) -> None:
        std = _MATRIX_STD
        if name == "embedding":
            std = _EMBEDDING_STD
        elif name.endswith(("out_proj", "linear2")):
            std = _MATRIX_STD / math.sqrt(2 * len(self.layers))
        for parameter_name, parameter in module.named_parameters(recurse=False):
            if parameter_name.endswith("bias"):
                parameter.zero_()
            elif isinstance(module, LayerNorm):
                parameter.fill_(1)
            else:
                parameter.normal_(0, std)

    def compiled_methods(self) -> list[tuple[nn.Module, str]]:
        """The branches and not the whole layer, since the reversible backward pass calls each by itself."""
        branches = ("attention_branch", "feed_forward_branch")
        return [(layer, branch) for layer in self.layers for branch in branches]

    def _keys_per_query(self, length: int) -> int:
        if self.shape.chunk_size is None:
            return length
        return min(length, self.shape.chunk_size + self.shape.overlap)

    def flops_per_token(self, length: int) -> float:
        attention = ATTENTION_FLOPS * len(self.layers) * self.shape.d_model * self._keys_per_query(length)
        return super().flops_per_token(length) + attention

    def activations_per_token(self, length: int, lean: bool) -> tuple[float, float]:
        shape = self.shape
        per_layer = 12.0 * shape.d_model + 3 * shape.dim_feedforward  # counts of the tensors autograd saves
        return per_layer, 4.0 * shape.d_model

    def attention_pattern(self, length: int) -> AttentionPattern:
        return AttentionPattern(self.shape.nhead, self._keys_per_query(length), self.shape.dropout > 0)

    def saved_config(self) -> dict[str, Any]:
        return {"model_type": _MODEL_TYPE} | self.shape.model_dump()


def build(config: ModelConfig) -> BitTransformer:
    return BitTransformer(BitShape(**config.own))


def from_saved(saved: dict[str, Any]) -> ModelConfig | None:
    if saved["model_type"] != _MODEL_TYPE:
        return None
    return ModelConfig(arch="bit", **{key: saved[key] for key in BitShape.model_fields if key in saved})
