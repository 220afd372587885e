"""A causal transformer over single bits, with reversible layers, chunked attention and the figures K, C and S."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kilnlm.config.model import ModelConfig
from kilnlm.config.shapes import BitShape
from kilnlm.models.attention import KVCache, attend, attend_nearby
from kilnlm.models.layers import Embedding, Linear, linear
from kilnlm.models.protocol import Documents, LanguageModel, Output
from kilnlm.models.reversible import Tape, couple
from kilnlm.runtime.errors import UserError


@torch.no_grad()
def telemetry(ones: Tensor, lengths: Tensor, shape: BitShape) -> dict[str, Tensor]:
    """K, C and S of the predicted probabilities of a 1, [rows, length], averaged over the rows that have any."""

    def certainty(p: Tensor) -> Tensor:
        return 1 + (torch.xlogy(p, p) + torch.xlogy(1 - p, 1 - p)) / math.log(2)

    def mean(values: Tensor, counted: Tensor) -> Tensor:
        return values.where(counted, 0).sum(-1) / counted.sum(-1).clamp(min=1)

    counted = torch.arange(ones.shape[1], device=ones.device) < lengths[:, None]
    k, c, d = (
        certainty(mean(ones, counted)),
        mean(ones.diff().abs(), counted[:, 1:]),
        mean(certainty(ones), counted),
    )
    s = torch.sigmoid(shape.lambda_K * k + shape.lambda_C * c - shape.lambda_S * d)
    figures = {"negentropy": k, "lz_complexity": c, "symbiosis": s}
    return {name: mean(values, lengths > 0) for name, values in figures.items()}


class Attention(nn.Module):
    def __init__(self, shape: BitShape) -> None:
        super().__init__()
        self.shape = shape
        self.in_proj_weight = nn.Parameter(torch.empty(3 * shape.d_model, shape.d_model))
        self.in_proj_bias = nn.Parameter(torch.empty(3 * shape.d_model))
        self.out_proj = Linear(shape.d_model, shape.d_model)

    def forward(self, x: Tensor, documents: Documents | None, past: KVCache | None, maps: Any) -> Tensor:
        shape, length, seen = self.shape, x.shape[1], past.seen if past else 0
        q, k, v = (
            linear(x, self.in_proj_weight, self.in_proj_bias).unflatten(-1, (3, shape.nhead, -1)).unbind(2)
        )
        if past is not None:
            k, v = past.extend(k, v)
        places = torch.arange(seen, seen + length, device=x.device)[None]
        positions, chunk = places if documents is None else documents.positions, shape.chunk_size
        behind = positions.minimum(positions % chunk + shape.overlap) if chunk else positions
        if maps is not None:
            distances = (places[..., None] - torch.arange(k.shape[1], device=x.device))[:, None]
            scores = torch.einsum("bqhe,bkhe->bhqk", q, k) / math.sqrt(q.shape[-1])
            hidden = (distances < 0) | (distances > behind[:, None, :, None])
            maps.append(scores.detach().masked_fill(hidden, -math.inf).softmax(-1))
        dropout = shape.dropout if self.training else 0.0
        if chunk is None:
            mixed = attend(q, k, v, documents, dropout)
        else:
            # Chunks that do not line up with the call's own blocks reach into the block before.
            back = shape.overlap + (chunk - 1 if seen or documents is not None else 0)
            mixed = attend_nearby(q, k, v, places - seen - behind, chunk, back, dropout)
        return self.out_proj(mixed.flatten(2))


class Block(nn.Module):
    def __init__(self, shape: BitShape) -> None:
        super().__init__()
        self.reversible, self.drop = shape.reversible, nn.Dropout(shape.dropout)
        self.self_attn = Attention(shape)
        self.linear1 = Linear(shape.d_model, shape.dim_feedforward)
        self.linear2 = Linear(shape.dim_feedforward, shape.d_model)
        self.norm1, self.norm2 = nn.LayerNorm(shape.d_model), nn.LayerNorm(shape.d_model)

    def mix(self, x: Tensor, **context: Any) -> Tensor:
        return self.drop(self.self_attn(_normed(x, self.norm1), **context))

    def feed(self, x: Tensor) -> Tensor:
        return self.drop(self.linear2(self.drop(F.relu(self.linear1(_normed(x, self.norm2))))))

    def forward(self, u: Tensor, v: Tensor, tape: Tape | None, **context: Any) -> tuple[Tensor, Tensor]:
        if self.reversible and torch.is_grad_enabled():
            return couple(u, v, partial(self.mix, **context), self.feed, list(self.parameters()), tape)
        u = u + self.mix(v, **context)
        v = (v if self.reversible else u) + self.feed(u)
        return u if self.reversible else v, v


def _normed(x: Tensor, norm: nn.LayerNorm) -> Tensor:
    """In the stream's precision, also where sharding has cast the gains."""
    return F.layer_norm(x, x.shape[-1:], norm.weight.to(x.dtype), norm.bias.to(x.dtype))


class BitTransformer(LanguageModel):
    vocab_size = 2

    def __init__(self, shape: BitShape) -> None:
        super().__init__()
        self.shape, self.max_length, self.recomputes = shape, shape.max_seq_len, shape.reversible
        self.embedding = Embedding(2, shape.d_model)
        self.layers = nn.ModuleList(Block(shape) for _ in range(shape.num_layers))
        self.out_head = Linear(shape.d_model, 2)

    def forward(
        self,
        input_ids: Tensor,
        *,
        targets: Tensor | None = None,
        lengths: Tensor | None = None,
        documents: Documents | None = None,
        cache: list[KVCache] | None = None,
    ) -> Output:
        (rows, length), seen, device = input_ids.shape, cache[0].seen if cache else 0, input_ids.device
        if seen + length > self.shape.max_seq_len:
            raise UserError(
                f"{seen + length} bits are more than max_seq_len ({self.max_length}). Give fewer."
            )
        positions = (
            torch.arange(seen, seen + length, device=device) if documents is None else documents.positions
        )
        angles = positions[..., None] * 10000 ** -(torch.arange(0, self.width, 2, device=device) / self.width)
        u = v = self.embedding(input_ids) + torch.stack([angles.sin(), angles.cos()], -1).flatten(-2)
        maps: Any = [] if self.shape.full_attn_logging and targets is None else None
        tape = Tape() if self.recomputes and cache is None and maps is None else None
        for index, block in enumerate(self.layers):
            u, v = block(u, v, tape, documents=documents, past=cache[index] if cache else None, maps=maps)
        logits = self.out_head(F.layer_norm((u + v) / 2, u.shape[-1:])).to(u.dtype)
        lengths = input_ids.new_full((rows,), length) if lengths is None else lengths
        metrics = telemetry(logits.detach().float().softmax(-1)[..., 1], lengths, self.shape)
        if targets is None:
            return Output(
                logits=logits, metrics=metrics | ({"attention_maps": torch.stack(maps)} if maps else {})
            )
        return Output(
            loss=F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum"), metrics=metrics
        )

    def initialise(self, name: str, module: nn.Module) -> None:
        spread = 0.02 / math.sqrt(2 * len(self.layers)) if name.endswith(("out_proj", "linear2")) else 0.02
        for own, parameter in module.named_parameters(recurse=False):
            if parameter.ndim == 1:
                parameter.fill_(own == "weight")
            else:
                parameter.normal_(0, 1 if name == "embedding" else spread)

    def compiled_methods(self) -> list[tuple[nn.Module, str]]:
        return [(block, half) for block in self.layers for half in ("mix", "feed")]

    def new_cache(self) -> list[KVCache]:
        return [KVCache() for _ in self.layers]

    def flops_per_token(self, length: int) -> float:
        seen = min(length, (self.shape.chunk_size or length) + self.shape.overlap)
        return super().flops_per_token(length) + 12.0 * len(self.layers) * self.width * seen

    def activations_per_token(self, length: int, lean: bool) -> tuple[float, float]:
        shape = self.shape
        seen = min(length, (shape.chunk_size or length) + shape.overlap)
        scores = 3 * shape.nhead * seen * bool(shape.dropout)
        return 12.0 * shape.d_model + 3 * shape.dim_feedforward + scores, 4.0 * shape.d_model

    def saved_config(self) -> dict[str, Any]:
        return {"model_type": "kilnlm_bit"} | self.shape.model_dump()


def build(config: ModelConfig) -> BitTransformer:
    return BitTransformer(BitShape(**config.own))


def from_saved(config: dict[str, Any]) -> ModelConfig | None:
    if config["model_type"] != "kilnlm_bit":  # plain `bit` is an image model of transformers
        return None
    return ModelConfig(arch="bit", **{key: config[key] for key in BitShape.model_fields if key in config})
