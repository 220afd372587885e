"""Llama (Touvron et al., arXiv 2302.13971), and Qwen3, which adds QK-norm.

Parameter names and results are those of transformers.
"""

from typing import Any

import torch
from torch import Tensor, nn

from kilnlm.config.model import ModelConfig
from kilnlm.config.shapes import LlamaShape
from kilnlm.models.attention import CausalAttention
from kilnlm.models.built_in import DecoderWithHead, reject_unsupported_arguments
from kilnlm.models.kv_cache import KVCache
from kilnlm.models.layers import MLP, Attention, DecoderSizes, RMSNorm, empty_embedding
from kilnlm.models.protocol import (
    ATTENTION_FLOPS,
    FLOPS_PER_PARAMETER,
    AttentionPattern,
    Documents,
    Output,
    SampledIds,
)
from kilnlm.models.rope import RopeAngles, Rotary

# The default initialisation. These scales were tuned on short runs; `initializer_range` replaces them all.
_EMBEDDING_STD = 0.02
_FINAL_NORM_WEIGHT = 0.5
_PROJECTION_SCALE = 0.5  # of q, k, gate and up: the standard deviation is this over sqrt(fan_in)
_VALUE_SCALE = 0.5
_OUTPUT_SCALE = 2.4  # of o_proj as a multiple of v_proj's transpose, summed over all layers

_TRANSFORMERS_CLASSES = {"llama": "LlamaForCausalLM", "qwen3": "Qwen3ForCausalLM"}
_FIXED_KEYS = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False, "attention_dropout": 0.0}
"""Keys of a transformers config for which this model implements one value alone."""
_UNSAVED_KEYS = {"ffn_ratio", "initializer_range"}


class LlamaSizes(DecoderSizes, LlamaShape):
    """A `LlamaShape` in which every size is known."""


class DecoderLayer(nn.Module):
    def __init__(self, sizes: LlamaSizes, qk_norm: bool) -> None:
        super().__init__()
        self.input_layernorm = RMSNorm(sizes.hidden_size, sizes.rms_norm_eps)
        self.self_attn = Attention(sizes, CausalAttention(), qk_norm=qk_norm)
        self.post_attention_layernorm = RMSNorm(sizes.hidden_size, sizes.rms_norm_eps)
        self.mlp = MLP(sizes)

    def forward(
        self, hidden: Tensor, angles: RopeAngles, documents: Documents | None, cache: KVCache | None
    ) -> Tensor:
        """`hidden` is the residual stream, [batch, seq_len, hidden_size]."""
        hidden = hidden + self.self_attn(self.input_layernorm(hidden), angles, documents, cache)
        return hidden + self.mlp(self.post_attention_layernorm(hidden))


class LlamaDecoder(nn.Module):
    """From token ids to the final hidden states."""

    def __init__(self, sizes: LlamaSizes, qk_norm: bool) -> None:
        super().__init__()
        self.embed_tokens = empty_embedding(sizes.vocab_size, sizes.hidden_size)
        self.layers = nn.ModuleList(DecoderLayer(sizes, qk_norm) for _ in range(sizes.num_hidden_layers))
        self.norm = RMSNorm(sizes.hidden_size, sizes.rms_norm_eps)
        self.rotary = Rotary(sizes.head_dim, sizes.rope_theta, sizes.rope_scaling)

    def forward(self, input_ids: Tensor, documents: Documents | None, cache: list[KVCache] | None) -> Tensor:
        angles = self.rotary(input_ids, documents, start=cache[0].tokens_seen if cache else 0)
        hidden = self.embed_tokens(input_ids)
        for index, layer in enumerate(self.layers):
            hidden = layer(hidden, angles, documents, cache[index] if cache else None)
        return self.norm(hidden)


class Llama(DecoderWithHead):
    mixed_precision_bytes = 2.0

    def __init__(self, sizes: LlamaSizes, model_type: str = "llama") -> None:
        qk_norm = model_type == "qwen3"
        super().__init__(model_type, sizes, LlamaDecoder(sizes, qk_norm))
        self.shape = sizes
        self.model_type = model_type
        self.qk_norm = qk_norm

    def forward(
        self,
        input_ids: Tensor,
        *,
        targets: Tensor | None = None,
        lengths: Tensor | None = None,
        documents: Documents | None = None,
        cache: list[KVCache] | None = None,
        sampled: SampledIds | None = None,
        **unsupported: None,
    ) -> Output:
        reject_unsupported_arguments(unsupported)
        return self.logits_or_loss(self.model(input_ids, documents, cache), targets, sampled)

    def new_cache(self) -> list[KVCache]:
        return [KVCache() for _ in range(self.shape.num_hidden_layers)]

    def initialise(self, name: str, module: nn.Module) -> None:
        weight = module.get_parameter("weight")
        std = self.shape.initializer_range
        if std is None:
            self._initialise_tuned(name, weight)
        elif isinstance(module, RMSNorm):
            weight.fill_(1)
        else:
            weight.normal_(0, std)

    def _initialise_tuned(self, name: str, weight: Tensor) -> None:
        shape = self.shape
        if name == "model.norm":
            weight.fill_(_FINAL_NORM_WEIGHT)
        elif name.endswith("norm"):
            weight.fill_(1)
        elif name.endswith("v_proj"):
            # Orthogonal: each row picks out one component of the residual stream.
            components = torch.randperm(shape.hidden_size)[torch.arange(len(weight)) % shape.hidden_size]
            weight.zero_().scatter_(1, components[:, None], _VALUE_SCALE)
        elif name.endswith("o_proj") and shape.tie_word_embeddings:
            # Attention starts by writing back a little of what it reads, so recent tokens start out likelier.
            v_proj = self.get_parameter(name.replace("o_proj", "v_proj.weight"))
            group_size = shape.num_attention_heads // shape.num_key_value_heads
            per_head = v_proj.unflatten(0, (shape.num_key_value_heads, -1)).repeat_interleave(group_size, 0)
            weight.copy_(per_head.flatten(0, 1).T * (_OUTPUT_SCALE / shape.num_hidden_layers / group_size))
        elif name.endswith(("o_proj", "down_proj")):
            weight.zero_()  # the residual branch starts by adding nothing
        elif name.endswith("_proj"):
            weight.normal_(0, _PROJECTION_SCALE * shape.hidden_size**-0.5)
        else:
            weight.normal_(0, _EMBEDDING_STD)

    def flops_per_token(self, length: int) -> float:
        shape = self.shape
        flops = super().flops_per_token(length)
        if not shape.tie_word_embeddings:  # an embedding that is not also the head is only looked up
            flops -= FLOPS_PER_PARAMETER * shape.vocab_size * shape.hidden_size
        query_size = shape.num_attention_heads * shape.head_dim
        return flops + ATTENTION_FLOPS * shape.num_hidden_layers * query_size * length

    def activations_per_token(self, length: int, lean: bool) -> tuple[float, float]:
        shape = self.shape
        query_size = shape.num_attention_heads * shape.head_dim
        qkv_size = query_size + 2 * shape.num_key_value_heads * shape.head_dim
        # The inputs of both norms, q, k and v, the attention's output, and the gate and up projections.
        per_layer = 2 * shape.hidden_size + qkv_size + query_size + 2 * shape.intermediate_size
        if self.qk_norm:
            per_layer += qkv_size
        if not lean:  # the intermediate results of the norms and SwiGLU
            per_layer += 4 * shape.hidden_size + 2 * shape.intermediate_size
        return per_layer, 3.0 * shape.hidden_size

    def attention_pattern(self, length: int) -> AttentionPattern:
        return AttentionPattern(self.shape.num_attention_heads, length)

    def saved_config(self) -> dict[str, Any]:
        keys = self.shape.model_dump(exclude=_UNSAVED_KEYS)
        # transformers 4 reads rope_theta and rope_scaling; 5 reads rope_parameters. Both are written.
        rope = {"rope_type": "default", "rope_theta": keys["rope_theta"], **(keys["rope_scaling"] or {})}
        header = {"architectures": [_TRANSFORMERS_CLASSES[self.model_type]], "model_type": self.model_type}
        return header | keys | _FIXED_KEYS | {"rope_parameters": rope}


def build(config: ModelConfig) -> Llama:
    return Llama(LlamaSizes(**config.own), config.arch)


def from_saved(saved: dict[str, Any]) -> ModelConfig | None:
    """The model of a transformers `config.json`; None where it has a feature that this model lacks."""
    rope = {"rope_theta": saved.get("rope_theta", 10000.0)}
    rope |= saved.get("rope_scaling") or saved.get("rope_parameters") or {}
    older_rope_type = rope.pop("type", "default")
    rope_type = rope.pop("rope_type", older_rope_type)
    rope_theta = rope.pop("rope_theta")
    rotated_fraction = rope.pop("partial_rotary_factor", 1.0)
    if rope_type not in ("default", "llama3") or rotated_fraction != 1.0 or not _is_supported(saved):
        return None

    # What transformers assumes for a key that is left out.
    is_qwen3 = saved["model_type"] == "qwen3"
    has_qwen3_kv_heads = is_qwen3 and "num_key_value_heads" not in saved
    keys: dict[str, Any] = {
        "num_key_value_heads": 32 if has_qwen3_kv_heads else saved["num_attention_heads"],
        "head_dim": 128 if is_qwen3 else saved["hidden_size"] // saved["num_attention_heads"],
        "tie_word_embeddings": False,
        "max_position_embeddings": 32768 if is_qwen3 else 2048,
    }
    for key in LlamaShape.model_fields:
        if key not in _UNSAVED_KEYS and saved.get(key) is not None:
            keys[key] = saved[key]
    keys["rope_theta"] = rope_theta
    keys["rope_scaling"] = None
    if rope_type == "llama3":
        keys["rope_scaling"] = {"original_max_position_embeddings": keys["max_position_embeddings"]} | rope
    return ModelConfig(arch=saved["model_type"], **keys)


def _is_supported(saved: dict[str, Any]) -> bool:
    required = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    return (
        saved.get("model_type") in _TRANSFORMERS_CLASSES
        and all(saved.get(key) for key in required)
        and all(saved.get(key, value) == value for key, value in _FIXED_KEYS.items())
        and not any(saved.get(key) for key in ("use_sliding_window", "auto_map", "quantization_config"))
        and (saved.get("partial_rotary_factor") or 1.0) == 1.0
        and all(kind == "full_attention" for kind in saved.get("layer_types") or ())
    )
