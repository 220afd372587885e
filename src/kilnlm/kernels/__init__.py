"""Fast paths for CPU and GPU, applied to a plain model from outside."""

from kilnlm.kernels.bypass import has_hook
from kilnlm.kernels.compilation import Compilation
from kilnlm.kernels.compile_tools import missing_compile_tool
from kilnlm.kernels.cpu.library import has_cpu_kernels
from kilnlm.kernels.cpu.matmul import custom_gemm_is_faster, has_gemm_kernel, matmul, select_gemm
from kilnlm.kernels.cuda_graph import CapturedPass, Pass
from kilnlm.kernels.fused_loss import has_fused_loss, loss_chunk_size
from kilnlm.kernels.module_swap import apply_kernels, plain_path, use_sparse_gradients

__all__ = [
    "CapturedPass",
    "Compilation",
    "Pass",
    "apply_kernels",
    "custom_gemm_is_faster",
    "has_cpu_kernels",
    "has_fused_loss",
    "has_gemm_kernel",
    "has_hook",
    "loss_chunk_size",
    "matmul",
    "missing_compile_tool",
    "plain_path",
    "select_gemm",
    "use_sparse_gradients",
]
