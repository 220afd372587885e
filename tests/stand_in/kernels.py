"""The arithmetic of the device's kernels, on CPU tensors. Most are torch's own; here are those that only CUDA has."""

import math

import torch

from stand_in.limits import HALF, MATMULS


def compute(operator, args, kwargs):
    name = operator.name
    if name in MATMULS and args[0 if name in ("mm", "bmm", "mv", "dot") else 1].dtype in HALF:
        return _half_matmul(name, args, kwargs)
    if name in ("_softmax", "_log_softmax") and args[2]:  # half_to_float
        args = [args[0].float(), args[1], False]
    if name in ("_softmax_backward_data", "_log_softmax_backward_data") and args[3] != args[0].dtype:
        return operator.aten(*args[:3], args[0].dtype).to(args[3])
    if name == "histc" and not args[0].is_floating_point():
        return operator.aten(args[0].double(), *args[1:]).to(args[0].dtype)
    return _BY_NAME.get(name, operator.aten)(*args, **kwargs)


def _half_matmul(name, args, kwargs):
    """Summed in float32 and rounded once, as on tensor cores. A CPU's own half precision is far slower."""
    tensors = [arg for arg in args if torch.is_tensor(arg)]
    dtype = tensors[-1].dtype
    out_dtype = args[-1] if isinstance(args[-1], torch.dtype) else dtype
    out = tensors[0] if name.endswith("_") else kwargs.get("out")
    if tensors[-2].dtype != dtype or tensors[0].dtype not in (dtype, out_dtype):
        raise RuntimeError(f"{name}: expected one dtype, but got {[tensor.dtype for tensor in tensors]}")
    if out is not None and out.dtype != out_dtype:
        raise RuntimeError(f"{name}: expected out to have dtype {out_dtype}, but got {out.dtype}")
    factors = {key: value for key, value in kwargs.items() if key != "out"}
    result = getattr(torch, name.removesuffix("_"))(*(tensor.float() for tensor in tensors), **factors)
    return result.to(out_dtype) if out is None else out.resize_(result.shape).copy_(result)


def _fused_rms_norm(x, shape, weight, eps):
    dims = list(range(-len(shape), 0))
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    rstd = (x.float().square().mean(dims, keepdim=True) + eps).rsqrt()
    return (x * rstd * (1 if weight is None else weight)).to(x.dtype).contiguous(), rstd


def _fused_rms_norm_backward(grad, x, shape, rstd, weight, wanted):
    dims = list(range(-len(shape), 0))
    normed = x * rstd
    scaled = grad.float() * (1 if weight is None else weight)
    grad_x = (scaled - normed * (scaled * normed).mean(dims, keepdim=True)) * rstd
    grad_weight = (grad * normed).sum_to_size(shape).to(weight.dtype) if wanted[1] else None
    return grad_x.to(x.dtype).contiguous() if wanted[0] else None, grad_weight


class _Attention:
    """Over [..., heads, positions, head_dim]. The backward pass computes the probabilities again."""

    def __init__(self, q, k, v, bias, dropout, scale, seed=None):
        self.like = q, k, v
        self.groups = q.shape[-3] // k.shape[-3]
        self.q = q.float()
        self.k, self.v = (x.float().repeat_interleave(self.groups, -3) for x in (k, v))
        self.scale = scale or 1 / math.sqrt(q.shape[-1])
        scores = self.q @ self.k.mT * self.scale + bias
        self.logsumexp = scores.logsumexp(-1)
        self.probabilities = torch.ops.aten._safe_softmax(scores, -1)
        self.seed = torch.randint(2**62 if dropout else 1, ()) if seed is None else seed
        self.kept = 1.0
        if dropout:
            draws = torch.rand(scores.shape, generator=torch.Generator().manual_seed(int(self.seed)))
            self.kept = (draws >= dropout) / (1 - dropout)

    def forward(self):
        return _laid_out((self.probabilities * self.kept) @ self.v, self.like[0])

    def backward(self, grad):
        grad = grad.float()
        grad_probabilities = grad @ self.v.mT * self.kept
        total = (grad_probabilities * self.probabilities).sum(-1, keepdim=True)
        self.grad_scores = self.probabilities * (grad_probabilities - total)
        grad_q = self.grad_scores @ self.k * self.scale
        grad_k = self.grad_scores.mT @ self.q * self.scale
        grad_v = (self.probabilities * self.kept).mT @ grad
        grad_k, grad_v = (x.unflatten(-3, (-1, self.groups)).sum(-3) for x in (grad_k, grad_v))
        return tuple(map(_laid_out, (grad_q, grad_k, grad_v), self.like))


def _laid_out(values, like):
    if values.shape == like.shape:
        return torch.empty_like(like).copy_(values)
    return values.to(like.dtype).transpose(-2, -3).contiguous().transpose(-2, -3)


def _bias(q, k, is_causal, bias=None):
    bias = torch.zeros(()) if bias is None else bias.float()
    if is_causal:
        bias = bias + torch.full((q.shape[-2], k.shape[-2]), -math.inf).triu(1)
    return bias


def _flash(q, k, v, dropout=0.0, is_causal=False, debug=False, *, scale=None):
    return _cudnn(q, k, v, None, True, dropout, is_causal, scale=scale)


def _flash_backward(
    grad, q, k, v, out, lse, cum_q, cum_k, max_q, max_k, dropout, is_causal, seed, _, *, scale=None
):
    return _Attention(q, k, v, _bias(q, k, is_causal), dropout, scale, seed).backward(grad)


def _cudnn(q, k, v, bias, with_lse, dropout=0.0, is_causal=False, debug=False, *, scale=None):
    out, lse, seed, offset = _efficient(q, k, v, bias, with_lse, dropout, is_causal, scale=scale)
    return out, lse, None, None, q.shape[2], k.shape[2], seed, offset, q.new_empty(0)


def _cudnn_backward(grad, q, k, v, out, lse, seed, _, bias, *rest, scale=None):
    dropout, is_causal = rest[-2:]
    return _Attention(q, k, v, _bias(q, k, is_causal, bias), dropout, scale, seed).backward(grad)


def _efficient(q, k, v, bias, with_lse, dropout=0.0, is_causal=False, *, scale=None):
    attention = _Attention(q, k, v, _bias(q, k, is_causal, bias), dropout, scale)
    return attention.forward(), attention.logsumexp, attention.seed, attention.seed.clone()


def _efficient_backward(
    grad, q, k, v, bias, out, lse, seed, _, dropout, wanted, is_causal=False, *, scale=None
):
    attention = _Attention(q, k, v, _bias(q, k, is_causal, bias), dropout, scale, seed)
    return *attention.backward(grad), attention.grad_scores.to(q.dtype) if wanted[3] else None


def _varlen_attention(q, k, v, cum_q, cum_k, max_q, max_k, dropout, is_causal, seed=None, **options):
    """Over [tokens, heads, head_dim], for self-attention."""
    assert cum_q.dtype == torch.int32 and cum_q.equal(cum_k) and cum_q[0] == 0 and cum_q[-1] == len(q)
    assert cum_q.diff().min() >= 0 and cum_q.diff().max() <= min(max_q, max_k)
    positions = torch.arange(len(q))
    document = torch.bucketize(positions, cum_q, right=True)
    distance = positions[:, None] - positions
    visible = document[:, None] == document
    left, right = options.get("window_size_left"), 0 if is_causal else options.get("window_size_right")
    for limit, how_far in ((left, distance), (right, -distance)):
        if limit is not None and limit >= 0:
            visible &= how_far <= limit
    q, k, v = (x.transpose(0, 1) for x in (q, k, v))
    return _Attention(q, k, v, torch.where(visible, 0.0, -math.inf), dropout, options.get("scale"), seed)


def _varlen(*args, **options):
    attention = _varlen_attention(*args[:9], **options)
    out = attention.forward().transpose(0, 1)
    return out, attention.logsumexp, attention.seed, attention.seed.clone(), out.new_empty(0)


def _varlen_backward(grad, q, k, v, out, lse, *rest, **options):
    attention = _varlen_attention(q, k, v, *rest[:6], **options)
    return tuple(x.transpose(0, 1) for x in attention.backward(grad.transpose(0, 1)))


_BY_NAME = {
    "_fused_rms_norm": _fused_rms_norm,
    "_fused_rms_norm_backward": _fused_rms_norm_backward,
    "_scaled_dot_product_flash_attention": _flash,
    "_scaled_dot_product_flash_attention_backward": _flash_backward,
    "_scaled_dot_product_cudnn_attention": _cudnn,
    "_scaled_dot_product_cudnn_attention_backward": _cudnn_backward,
    "_scaled_dot_product_efficient_attention": _efficient,
    "_scaled_dot_product_efficient_attention_backward": _efficient_backward,
    "_flash_attention_forward": _varlen,
    "_flash_attention_backward": _varlen_backward,
}
CUDA_ONLY = {f"aten::{name}" for name in _BY_NAME} | {
    f"aten::{name}.{overload}"
    for name in ("mm", "addmm", "bmm", "baddbmm")
    for overload in ("dtype", "dtype_out")
}
