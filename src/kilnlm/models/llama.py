"""Llama, and Qwen3, which adds a norm on queries and keys. Names and results are those of transformers."""

from typing import Any

import torch
from torch import Tensor, nn

from kilnlm.config.model import ModelConfig
from kilnlm.config.shapes import LlamaShape
from kilnlm.kernels.cpu.library import call, serves
from kilnlm.models.attention import Angles, KVCache, Rotary, rotary_attention
from kilnlm.models.layers import Embedding, Linear, RMSNorm, add_gated_linear, normed_linear
from kilnlm.models.loss import HeadLoss
from kilnlm.models.protocol import Documents, LanguageModel, Output

_CLASSES = {"llama": "LlamaForCausalLM", "qwen3": "Qwen3ForCausalLM"}
_STOCK = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False, "attention_dropout": 0.0}
_OURS = {"ffn_ratio", "initializer_range"}


class Block(nn.Module):
    def __init__(self, shape: Any, qk_norm: bool) -> None:
        super().__init__()
        width, inner, size = shape.hidden_size, shape.intermediate_size, shape.head_dim
        self.heads, self.kv_heads = shape.num_attention_heads, shape.num_key_value_heads
        self.input_layernorm = RMSNorm(width, shape.rms_norm_eps)
        self.self_attn: Any = nn.ModuleDict(
            {
                "q_proj": Linear(width, self.heads * size, bias=False),
                "k_proj": Linear(width, self.kv_heads * size, bias=False),
                "v_proj": Linear(width, self.kv_heads * size, bias=False),
                "o_proj": Linear(self.heads * size, width, bias=False),
            }
            | {name: RMSNorm(size, shape.rms_norm_eps) for name in ("q_norm", "k_norm") if qk_norm}
        )
        self.post_attention_layernorm = RMSNorm(width, shape.rms_norm_eps)
        self.mlp: Any = nn.ModuleDict(
            {
                "gate_proj": Linear(width, inner, bias=False),
                "up_proj": Linear(width, inner, bias=False),
                "down_proj": Linear(inner, width, bias=False),
            }
        )

    def forward(
        self, hidden: Tensor, angles: Angles, documents: Documents | None, past: KVCache | None
    ) -> Tensor:
        """`hidden` is [rows x length, width]."""
        attention, mlp = self.self_attn, self.mlp
        if past and len(hidden) == 1 and not torch.is_grad_enabled() and serves(hidden, mlp.up_proj.weight):
            return self._decode(hidden.clone(), angles, past)
        weights = attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight
        qkv = normed_linear(hidden, self.input_layernorm, weights)
        qkv = qkv.view(-1, angles.cos.shape[1], self.heads + 2 * self.kv_heads, 2 * angles.cos.shape[-1])
        if "q_norm" in attention:
            q, k, v = qkv.split([self.heads, self.kv_heads, self.kv_heads], 2)
            qkv = torch.cat([attention.q_norm(q), attention.k_norm(k), v], 2)
        mixed = rotary_attention(qkv, self.heads, angles, documents, past)
        hidden = hidden + attention.o_proj(mixed.reshape(len(hidden), -1))
        both = normed_linear(
            hidden, self.post_attention_layernorm, (mlp.gate_proj.weight, mlp.up_proj.weight)
        )
        return add_gated_linear(hidden, both, mlp.down_proj.weight)

    def _decode(self, hidden: Tensor, angles: Angles, past: KVCache) -> Tensor:
        """The same for one new token, in one call of a CPU kernel."""
        first, second, size = self.input_layernorm, self.post_attention_layernorm, 2 * angles.cos.shape[-1]
        attention = [layer.weight for layer in self.self_attn.values()] + [None, None]
        mlp = [layer.weight for layer in self.mlp.values()]
        keys, values = past.make_room(hidden, 1, 1, self.kv_heads, size)
        (inner, width), seen = mlp[0].shape, keys.shape[1]
        buffers = keys, values, hidden.new_empty(width + 2 * inner + self.heads * (size + seen))
        weights = first.weight, *attention[:6], second.weight, *mlp
        sizes = width, inner, self.heads, self.kv_heads, size, seen
        call("decode_block", hidden, *angles, *buffers, *weights, *sizes, first.eps)
        return hidden


class Llama(LanguageModel):
    def __init__(self, shape: Any, model_type: str = "llama") -> None:
        """`shape` is a `LlamaShape` with every size filled in."""
        super().__init__()
        self.shape = shape
        self.model_type, self.vocab_size, width = model_type, shape.vocab_size, shape.hidden_size
        blocks = [Block(shape, qk_norm=model_type == "qwen3") for _ in range(shape.num_hidden_layers)]
        embedding = Embedding(self.vocab_size, width)
        self.model: Any = nn.ModuleDict(
            {
                "embed_tokens": embedding,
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
        cache: list[KVCache] | None = None,
    ) -> Output:
        angles = self.rotary(input_ids, documents, cache[0].seen if cache else 0)
        hidden = self.model.embed_tokens(input_ids.flatten())
        if torch.is_autocast_enabled(hidden.device.type):
            hidden = hidden.float()  # the residual stream keeps its precision, also under FSDP's cast weights
        for index, block in enumerate(self.model.layers):
            hidden = block(hidden, angles, documents, cache[index] if cache else None)
        hidden = self.model.norm(hidden)
        if targets is None:
            return Output(logits=self.lm_head(hidden.view(*input_ids.shape, -1)))
        return Output(loss=self.head_loss(hidden, self.lm_head.weight, targets))

    def initialise(self, name: str, module: nn.Module) -> None:
        weight: Any = module.weight
        if isinstance(module, RMSNorm):
            weight.fill_(0.5 if name == "model.norm" and self.shape.initializer_range is None else 1)
        elif self.shape.initializer_range is not None:
            weight.normal_(0, self.shape.initializer_range)
        elif name.endswith("v_proj"):  # orthogonal: each row picks out one component of the stream
            picked = torch.randperm(weight.shape[1])[torch.arange(len(weight)) % weight.shape[1]]
            weight.zero_().scatter_(1, picked[:, None], 0.5)
        elif name.endswith("o_proj") and self.shape.tie_word_embeddings:
            # Attention starts by putting back a little of what it reads, so tokens seen lately start out likelier.
            values = self.get_parameter(name.replace("o_proj", "v_proj.weight"))
            heads = values.unflatten(0, (self.shape.num_key_value_heads, -1))
            group = self.shape.num_attention_heads // len(heads)
            weight.copy_(
                heads.repeat_interleave(group, 0).flatten(0, 1).T * (2.4 / len(self.model.layers) / group)
            )
        elif name.endswith(("o_proj", "down_proj")):
            weight.zero_()
        elif name.endswith("_proj"):
            weight.normal_(0, 0.5 * weight.shape[1] ** -0.5)
        else:
            weight.normal_(0, 0.02)

    def new_cache(self) -> list[KVCache]:
        return [KVCache() for _ in self.model.layers]

    def flops_per_token(self, length: int) -> float:
        shape = self.shape
        lookups = 0 if shape.tie_word_embeddings else 6 * self.vocab_size * shape.hidden_size
        attention = 12 * shape.num_hidden_layers * shape.num_attention_heads * shape.head_dim * length
        return super().flops_per_token(length) - lookups + attention

    def activations_per_token(self, length: int, lean: bool) -> tuple[float, float]:
        shape = self.shape
        width, inner, queries = (
            shape.hidden_size,
            shape.intermediate_size,
            shape.num_attention_heads * shape.head_dim,
        )
        fused = queries + 2 * shape.num_key_value_heads * shape.head_dim
        kept = 2 * width + fused * (2 if self.model_type == "qwen3" else 1) + queries + 2 * inner
        return kept + (0 if lean else 4 * width + fused + 2 * inner), 3.0 * width

    def saved_config(self) -> dict[str, Any]:
        keys = self.shape.model_dump(exclude=_OURS)
        # transformers 4 reads rope_theta and rope_scaling; 5 reads rope_parameters. Both are written.
        rope = {"rope_type": "default", "rope_theta": keys["rope_theta"], **(keys["rope_scaling"] or {})}
        header = {"architectures": [_CLASSES[self.model_type]], "model_type": self.model_type}
        return header | keys | _STOCK | {"rope_parameters": rope}


def build(config: ModelConfig) -> Llama:
    return Llama(LlamaShape(**config.own), config.arch)


def from_saved(config: dict[str, Any]) -> ModelConfig | None:
    """The model of a transformers `config.json`; None where it has a feature that this model lacks."""
    rope = {"rope_theta": config.get("rope_theta", 10000.0)}
    rope |= config.get("rope_scaling") or config.get("rope_parameters") or {}
    kind = rope.pop("rope_type", rope.pop("type", "default"))
    theta, whole = rope.pop("rope_theta"), rope.pop("partial_rotary_factor", 1.0) == 1.0
    required = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    if (
        config.get("model_type") not in _CLASSES
        or kind not in ("default", "llama3")
        or not whole
        or not all(config.get(key) for key in required)
        or any(config.get(key, value) != value for key, value in _STOCK.items())
        or any(config.get(key) for key in ("use_sliding_window", "auto_map", "quantization_config"))
        or (config.get("partial_rotary_factor") or 1.0) != 1.0
        or set(config.get("layer_types") or ()) - {"full_attention"}
    ):
        return None
    heads, qwen = config["num_attention_heads"], config["model_type"] == "qwen3"
    defaults = {
        "num_key_value_heads": heads,
        "head_dim": 128 if qwen else config["hidden_size"] // heads,
        "tie_word_embeddings": False,
        "max_position_embeddings": 32768 if qwen else 2048,
    }
    given = {
        key: config[key] for key in LlamaShape.model_fields.keys() - _OURS if config.get(key) is not None
    }
    keys: dict[str, Any] = (
        defaults | given | {"rope_theta": theta, "rope_scaling": rope if kind == "llama3" else None}
    )
    return ModelConfig(arch=config["model_type"], **keys)
