"""What this build of torch can do with an NVIDIA or AMD GPU."""

import os
import re
import shutil
import warnings

import torch

from kilnlm.runtime.errors import UserError

# The major compute capabilities that brought tensor cores for fp16, and for bf16.
_VOLTA = 7
_AMPERE = 8
# The small Turing chips share capability 7.5 with the T4, and have no tensor cores: GTX 1650, MX450, T400, T1000.
_WITHOUT_TENSOR_CORES = re.compile(r"GTX|\bMX\d|\bT\d{3,4}\b")
# AMD's architectures with matrix cores: CDNA (gfx908, gfx90a, gfx942, ...), and RDNA from 3 on (gfx1100, ...).
_AMD_WITH_MATRIX_CORES = re.compile(r"gfx(908|90a|9[4-9].|1[1-9]..)")

_INSTALL_PAGE = "https://pytorch.org/get-started/locally/"
_BUILD_FOR_OLD_GPUS = "https://download.pytorch.org/whl/cu126"  # the last with kernels below capability 7.5


def native_precision(device: torch.device) -> str:
    """The lowest precision with matmuls in hardware. An emulated one is slower than fp32."""
    if torch.version.hip:  # its capability is AMD's own number, in which 9.0 may have no matrix cores
        architecture = torch.cuda.get_device_properties(device).gcnArchName
        return "bf16" if _AMD_WITH_MATRIX_CORES.match(architecture) else "fp32"
    major, _ = torch.cuda.get_device_capability(device)
    if major >= _AMPERE:
        return "bf16"
    if major == _VOLTA and not _WITHOUT_TENSOR_CORES.search(torch.cuda.get_device_name(device)):
        return "fp16"
    return "fp32"


def refuse_gpu_without_kernels(device: torch.device) -> None:
    """torch calls such a GPU available, and fails at the first operation on it."""
    # `sm_86` is machine code for capabilities 8.6 to 8.9. `compute_86` is PTX, for 8.6 and all later ones.
    targets = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    if not targets:  # ROCm
        return
    with warnings.catch_warnings(action="ignore"):  # torch's own, which come as it starts CUDA
        capability = torch.cuda.get_device_capability(device)
    built_for = [(kind, (int(major), int(minor))) for kind, major, minor in targets]
    for kind, target in built_for:
        if target <= capability and (kind == "compute" or target[0] == capability[0]):
            return
    if capability < min(target for _, target in built_for):
        fix = f"Install one that has: pip install --force-reinstall torch --index-url {_BUILD_FOR_OLD_GPUS}"
    else:
        fix = f"Install a build for a newer CUDA, from {_INSTALL_PAGE}"
    raise UserError(
        f"This build of torch ({torch.__version__}) has no kernels for the {torch.cuda.get_device_name(device)}, "
        f"of compute capability {capability[0]}.{capability[1]}. {fix} . Or pick another GPU with "
        "CUDA_VISIBLE_DEVICES, or set the device to cpu."
    )


def why_gpu_is_unused() -> str | None:
    """For a machine on which torch finds no GPU. None where it has no NVIDIA driver, or its GPUs were hidden."""
    if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") or not shutil.which("nvidia-smi"):
        return None
    if torch.version.cuda is None:
        return (
            f"This machine has an NVIDIA driver, but its torch ({torch.__version__}) was built without CUDA. "
            f"Uninstall it, and install a CUDA build from {_INSTALL_PAGE}"
        )
    return (
        f"This machine has an NVIDIA driver, but torch, built for CUDA {torch.version.cuda}, finds no GPU. If "
        f"nvidia-smi shows a lower CUDA version, update the driver or install a build for it from {_INSTALL_PAGE}"
    )
