"""Which kernel `scaled_dot_product_attention` takes, after torch's sdp_utils.cpp."""

import math

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend

from stand_in.limits import AMPERE, HALF
from stand_in.timeline import Hazard

aten = torch.ops.aten
_HOPPER = (9, 0)
_DEFAULT_ORDER = torch._C._get_sdp_priority_order()
_MASK_ALIGNMENT = 8
_MPS_VECTOR_QUERIES = 8


def _usable_backends(card, q, k, v, mask, is_causal):
    switches = torch.backends.cuda
    is_dense = q.ndim == 4 and q.dtype == k.dtype == v.dtype and all(x.stride(-1) == 1 for x in (q, k, v))
    is_half = is_dense and q.dtype in HALF and card.capability >= AMPERE and q.shape[-1] <= 256
    has_efficient_dtype = q.dtype != torch.bfloat16 or card.capability >= AMPERE
    return {
        SDPBackend.CUDNN_ATTENTION: switches.cudnn_sdp_enabled()
        and is_half
        and q.shape[-1] % 8 == 0
        and k.shape[2] > 1
        and not (mask is not None and mask.requires_grad),
        SDPBackend.FLASH_ATTENTION: switches.flash_sdp_enabled()
        and is_half
        and mask is None
        and q.shape[-1] == v.shape[-1]
        and not (is_causal and q.shape[2] != k.shape[2]),
        SDPBackend.EFFICIENT_ATTENTION: switches.mem_efficient_sdp_enabled()
        and is_dense
        and has_efficient_dtype
        and q.shape[1] == k.shape[1]
        and q.shape[-1] * q.element_size() % 16 == 0,
        SDPBackend.MATH: switches.math_sdp_enabled(),
    }


def _choose(card, *arguments):
    if card.type == "mps":  # its fused kernels have no backward pass
        return SDPBackend.MATH
    order = torch._C._get_sdp_priority_order()
    if order == _DEFAULT_ORDER and card.capability >= _HOPPER:
        order = [int(SDPBackend.CUDNN_ATTENTION), *order]
    usable = _usable_backends(card, *arguments)
    for backend in map(SDPBackend, order):
        if usable.get(backend):
            return backend
    raise RuntimeError("No available kernel. Aborting execution.")


def _check_fused_on_mps(q, k, v, dropout_p, is_causal):
    """The faults of the kernels that MPS takes where no gradient is needed."""
    if dropout_p:
        raise NotImplementedError("scaled_dot_product_attention for MPS does not support dropout.")
    if is_causal and q.dtype in HALF:
        raise Hazard("Before torch 2.13, causal attention in half precision sees later keys on MPS")
    if len(q) > 1 and q.shape[-2] <= _MPS_VECTOR_QUERIES and not all(x.is_contiguous() for x in (q, k, v)):
        raise Hazard("Before torch 2.12, attention on MPS misreads a batch that is not contiguous")


def attend(card, q, k, v, attn_mask=None, dropout_p=0.0, is_causal=False, *, scale=None, enable_gqa=False):
    if not q.dtype == k.dtype == v.dtype:
        raise RuntimeError("Expected query, key, and value to have the same dtype")
    if attn_mask is not None and (is_causal or attn_mask.dtype not in (torch.bool, torch.float32, q.dtype)):
        raise RuntimeError("attn_mask must be bool or of the query's dtype, and not be set with is_causal")
    if not enable_gqa and k.shape[-3] not in (1, q.shape[-3]):
        raise RuntimeError("The numbers of heads differ, and enable_gqa is not set")
    if card.type == "mps" and not (torch.is_grad_enabled() and any(x.requires_grad for x in (q, k, v))):
        _check_fused_on_mps(q, k, v, dropout_p, is_causal)
    backend = _choose(card, q, k, v, attn_mask, is_causal)
    bias = attn_mask
    if bias is not None and bias.dtype == torch.bool:
        bias = torch.where(bias, 0.0, torch.full((), -math.inf, dtype=q.dtype, device=q.device))
    if backend == SDPBackend.FLASH_ATTENTION:
        return aten._scaled_dot_product_flash_attention(q, k, v, dropout_p, is_causal, scale=scale)[0]
    if backend == SDPBackend.MATH:
        options = {"scale": scale, "enable_gqa": enable_gqa}
        return aten._scaled_dot_product_attention_math(q, k, v, bias, dropout_p, is_causal, **options)[0]
    kernel = aten._scaled_dot_product_cudnn_attention
    if backend == SDPBackend.EFFICIENT_ATTENTION:
        kernel = aten._scaled_dot_product_efficient_attention
        if bias is not None:
            keys = k.shape[2]
            if keys % _MASK_ALIGNMENT:
                bias = F.pad(bias, (0, -keys % _MASK_ALIGNMENT))[..., :keys]
            bias = bias.expand(*q.shape[:3], keys)
    return kernel(q, k, v, bias, True, dropout_p, is_causal, scale=scale)[0]
