"""Llama's decoder layer with its steps fused.

q, k and v are one matmul, and so are gate and up. In float32 on a CPU, C kernels also fuse each norm with its
projection, RoPE with attention, and SwiGLU with the down projection and the residual add.

In half precision the matmuls are joined only under compilation. Eagerly, joining the gradients is one more copy of
each, and the strided slices of a joint result miss CUDA's vectorised kernels.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from kilnlm.kernels.bypass import can_bypass, is_traced
from kilnlm.kernels.cpu.autograd_functions import (
    NormLinearFunction,
    RopeAttentionFunction,
    SwiGLUDownFunction,
)
from kilnlm.kernels.cpu.library import call_kernel, is_supported
from kilnlm.kernels.fast_layers import FastAttention, FastLinear, FastRMSNorm
from kilnlm.kernels.half_precision import project
from kilnlm.kernels.varlen_attention import VarlenAttention
from kilnlm.models.cross_entropy import is_half
from kilnlm.models.kv_cache import KVCache
from kilnlm.models.layers import MLP, Attention, RMSNorm
from kilnlm.models.llama import DecoderLayer
from kilnlm.models.protocol import Documents
from kilnlm.models.rope import RopeAngles

_MIN_TOKENS_TO_CONCATENATE = 32  # with fewer, as in decoding, copying the weights costs more than using them

_EXPECTED_CLASSES: dict[str, type[nn.Module]] = {
    "input_layernorm": FastRMSNorm,
    "self_attn": FastAttention,
    "q_proj": FastLinear,
    "k_proj": FastLinear,
    "v_proj": FastLinear,
    "o_proj": FastLinear,
    "q_norm": FastRMSNorm,
    "k_norm": FastRMSNorm,
    "inner_attention": VarlenAttention,
    "post_attention_layernorm": FastRMSNorm,
    "mlp": MLP,
    "gate_proj": FastLinear,
    "up_proj": FastLinear,
    "down_proj": FastLinear,
}


class FusedDecoderLayer(DecoderLayer):
    def forward(
        self, hidden: Tensor, angles: RopeAngles, documents: Documents | None, cache: KVCache | None
    ) -> Tensor:
        weights = _bypassable_weights(self)
        if weights is None:
            return super().forward(hidden, angles, documents, cache)
        if is_half(weights["q_proj"]) and is_traced():
            # FSDP has cast them. It frees them after this block, but could not free a joint copy.
            return super().forward(hidden, angles, documents, cache)
        if is_half(hidden) and not is_traced():
            if not torch.is_grad_enabled():  # autocast then keeps its casts of the weights
                return super().forward(hidden, angles, documents, cache)
            return self._forward_in_half(hidden, angles, documents, cache, weights)
        is_one_token = hidden.shape[:2] == (1, 1)
        is_decoding = cache is not None and is_one_token and not torch.is_grad_enabled()
        if is_decoding and is_supported(hidden, *weights.values()):
            assert cache is not None
            return self._decode_token(hidden, angles, cache, weights)

        qkv = _norm_linear(
            hidden, self.input_layernorm, [weights["q_proj"], weights["k_proj"], weights["v_proj"]]
        )
        hidden = hidden + _attend(self.self_attn, qkv, angles, documents, cache)
        gate_up = _norm_linear(
            hidden, self.post_attention_layernorm, [weights["gate_proj"], weights["up_proj"]]
        )
        return _add_swiglu_down(hidden, gate_up, weights["down_proj"])

    def _forward_in_half(
        self,
        hidden: Tensor,
        angles: RopeAngles,
        documents: Documents | None,
        cache: KVCache | None,
        weights: dict[str, Tensor],
    ) -> Tensor:
        qkv = project(self.input_layernorm(hidden), weights["q_proj"], weights["k_proj"], weights["v_proj"])
        q, k, v = (x.unflatten(-1, (-1, self.self_attn.head_dim)) for x in qkv)
        hidden = hidden + self.self_attn.attend(q, k, v, angles, documents, cache)
        gate, up = project(self.post_attention_layernorm(hidden), weights["gate_proj"], weights["up_proj"])
        return hidden + self.mlp.down_proj(F.silu(gate) * up)

    def _decode_token(
        self, hidden: Tensor, angles: RopeAngles, cache: KVCache, weights: dict[str, Tensor]
    ) -> Tensor:
        """The whole layer in one call of `decode.c`. For a single token, torch's time goes on dispatch."""
        attention = self.self_attn
        heads, kv_heads, head_dim = attention.num_heads, attention.num_kv_heads, attention.head_dim
        intermediate_size, hidden_size = weights["gate_proj"].shape
        keys, values = cache.reserve(hidden, 1, 1, kv_heads, head_dim)
        kv_len = keys.shape[1]
        scratch = hidden.new_empty(hidden_size + 2 * intermediate_size + heads * (head_dim + kv_len))
        hidden = hidden.clone()  # the kernel updates it in place
        call_kernel(
            "decode_layer",
            hidden,
            angles.cos,
            angles.sin,
            keys,
            values,
            scratch,
            weights["input_layernorm"],
            weights["q_proj"],
            weights["k_proj"],
            weights["v_proj"],
            weights["o_proj"],
            weights.get("q_norm"),
            weights.get("k_norm"),
            weights["post_attention_layernorm"],
            weights["gate_proj"],
            weights["up_proj"],
            weights["down_proj"],
            hidden_size,
            intermediate_size,
            heads,
            kv_heads,
            head_dim,
            kv_len,
            self.input_layernorm.eps,
        )
        return hidden


def _bypassable_weights(parent: nn.Module) -> dict[str, Tensor] | None:
    """The weight of each submodule by its name; None if any submodule is hooked, wrapped or replaced.

    This runs for every generated token, so it reads torch's own dicts, which is quicker than attribute access.
    """
    weights = {}
    for name, module in parent._modules.items():
        if module is None or not can_bypass(module, _EXPECTED_CLASSES.get(name)):
            return None
        if module._modules:
            inner_weights = _bypassable_weights(module)
            if inner_weights is None:
                return None
            weights.update(inner_weights)
        elif name != "inner_attention":
            weight = module._parameters.get("weight")
            if weight is None:
                return None
            weights[name] = weight
    return weights


def _norm_linear(x: Tensor, norm: RMSNorm, weights: Sequence[Tensor]) -> Tensor:
    """Normalise `x` and apply several projections, whose results lie side by side."""
    if x.shape[0] * x.shape[1] < _MIN_TOKENS_TO_CONCATENATE:
        normed = norm(x)
        return torch.cat([F.linear(normed, weight) for weight in weights], -1)
    if is_supported(x, norm.weight):
        return NormLinearFunction.apply(x.contiguous(), norm.weight, norm.eps, *weights)
    return F.linear(norm(x), torch.cat(list(weights)))


def _attend(
    attention: Attention, qkv: Tensor, angles: RopeAngles, documents: Documents | None, cache: KVCache | None
) -> Tensor:
    """What `Attention.forward` does after its three projections."""
    heads, kv_heads = attention.num_heads, attention.num_kv_heads
    qkv = qkv.unflatten(-1, (heads + 2 * kv_heads, attention.head_dim))
    sizes = [heads, kv_heads, kv_heads]
    if cache is not None or not is_supported(qkv):
        q, k, v = qkv.split(sizes, 2)
        return attention.attend(q, k, v, angles, documents, cache)
    if attention.q_norm is not None and attention.k_norm is not None:
        q, k, v = qkv.split(sizes, 2)
        qkv = torch.cat([attention.q_norm(q), attention.k_norm(k), v], 2)
    first_keys = None if documents is None else documents.first
    attended = RopeAttentionFunction.apply(qkv, angles.cos, angles.sin, first_keys, heads)
    return attention.o_proj(attended.flatten(2))


def _add_swiglu_down(residual: Tensor, gate_up: Tensor, down_weight: Tensor) -> Tensor:
    if is_supported(residual, gate_up, down_weight):
        return SwiGLUDownFunction.apply(residual, gate_up, down_weight)
    gate, up = gate_up.chunk(2, -1)
    return residual + F.linear(F.silu(gate) * up, down_weight)
