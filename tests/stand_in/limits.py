"""Which operators make the host wait, and which a device refuses. Read from the sources of torch 2.11."""

import torch

MATMULS = {"mm", "addmm", "addmm_", "bmm", "baddbmm", "baddbmm_", "addbmm", "mv", "addmv", "addmv_", "dot"}
AMPERE = (8, 0)
HALF = (torch.bfloat16, torch.float16)
_MPS_LONG_SUM = 2**15 - 1

# They return a Python value, or a tensor whose shape depends on the data.
_WAITING = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive", "unique_dim_consecutive"),
}
INDEXING = {"index", "_index_put_impl_"}

# Those with a CPU kernel and none for MPS in native_functions.yaml, less quantization, images and sparse tensors.
_NOT_ON_MPS = set(
    """_add_relu _addmm_activation _aminmax _assert_async _cdist_backward _cholesky_solve_helper _ctc_loss
    _dirichlet_grad _fused_adagrad _int_mm _linalg_eigh _linalg_eigvals _linalg_svd _masked_softmax
    _native_multi_head_attention _pdist_forward _sample_dirichlet _scaled_mm _standard_gamma
    _transformer_encoder_layer_fwd binomial embedding_renorm frexp geqrf hash_tensor heaviside index_reduce lcm
    linalg_eig linalg_eigvals linalg_ldl_factor_ex linalg_ldl_solve linalg_lstsq linalg_lu_solve linalg_matrix_exp
    linalg_qr logspace mode multi_margin_loss multilabel_margin_loss_forward mvlgamma nonzero_static ormqr poisson
    put rrelu_with_noise segment_reduce special_log_ndtr special_ndtri take""".split()  # noqa: SIM905
)


def makes_the_host_wait(name, args, kwargs):
    if name in INDEXING:
        return any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    if name == "masked_fill_":  # a value on the device is read by `item`
        return torch.is_tensor(args[2]) and not args[2].is_cpu
    return name in _WAITING


def check_supported(card, name, args, kwargs, dtypes):
    if card.type == "mps":
        _check_on_mps(name, args, kwargs, dtypes)
    elif "flash_attention" in name:
        if card.capability < AMPERE:
            raise RuntimeError("FlashAttention only supports Ampere GPUs or newer.")
        if args[0].dtype not in HALF or len({tensor.dtype for tensor in args[:3]}) > 1:
            raise RuntimeError("FlashAttention only support fp16 and bf16 data type")
    elif name in MATMULS:
        if not all(dtype.is_floating_point or dtype.is_complex for dtype in dtypes):
            raise NotImplementedError(f'"{name}_cuda" not implemented for integers')
        if torch.bfloat16 in dtypes and card.capability < AMPERE:  # cuBLAS emulates it, many times slower
            raise RuntimeError(f"{card.name} has no bfloat16 matmuls")


def _check_on_mps(name, args, kwargs, dtypes):
    name = name.removesuffix("_")
    if {torch.float64, torch.complex128} & {*dtypes, kwargs.get("dtype")}:
        raise TypeError(
            "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64."
        )
    if name in _NOT_ON_MPS:
        raise NotImplementedError(
            f"The operator 'aten::{name}' is not currently implemented for the MPS device."
        )
    if name in MATMULS:
        _check_mps_matmul(args, kwargs.get("out"))
    # Refused for int64, and before macOS 15 for int32 too.
    if name == "scatter_reduce" and args[4] in ("amin", "amax") and not args[0].is_floating_point():
        raise RuntimeError(f"scatter_reduce with {args[4]} is not supported for {args[0].dtype} on MPS")


def _check_mps_matmul(args, out):
    """These give wrong values and no error, before torch 2.14."""
    if out is not None and (out.storage_offset() or not out.is_contiguous()):
        raise RuntimeError("On macOS 14 a matmul never writes to a slice (pytorch pull request 193385)")
    if args[-1].ndim > 1 and args[-1].shape[-2] >= _MPS_LONG_SUM:
        raise RuntimeError("An M1 or M2 reads past the operands of so long a sum (pytorch issue 195163)")
