"""The checks of what training stands on: libraries, devices, precisions, caches and kernels."""

import importlib
import shutil
import subprocess
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from kilnlm.data.tokenize.cache import cache_folder
from kilnlm.diagnostics.outcome import Outcome
from kilnlm.kernels.cpu.library import kernel_cache_folder, missing_cpu_kernels
from kilnlm.runtime import console, devices
from kilnlm.runtime.accelerators import precision_trial, rating
from kilnlm.runtime.errors import UserError
from kilnlm.runtime.system import cuda_support, host

_OLDEST_TORCH = "2.11"
# What a run imports as it goes, some of it only at its end.
_NEEDED_MODULES = (
    "kilnlm.training.job",
    "kilnlm.training.finishing",
    "kilnlm.reporting.page",
    "tokenizers",
    "pyarrow",
    "matplotlib",
)
_MAX_ERROR = 0.02  # relative, of one operation: a few times bf16's rounding


@dataclass(frozen=True)
class Examination:
    folder: Path
    """For whatever a check writes."""
    failed: list[str]
    """The checks that have failed so far."""

    @property
    def device(self) -> torch.device:
        """The one that `train` would take; the CPU where it would refuse the GPU."""
        try:
            return devices.first_device(devices.device_type())
        except UserError:
            return torch.device("cpu")


def check_libraries(examination: Examination) -> Outcome:
    if torch.__version__ < _OLDEST_TORCH:  # which compares as versions do
        fix = "pip install --upgrade torch"
        return Outcome(False, f"torch is older than {_OLDEST_TORCH}.", fix)
    for module in _NEEDED_MODULES:
        importlib.import_module(module)
    torch.from_numpy(torch.ones(1).numpy())  # fails where torch was built for another NumPy
    return Outcome(True, "All that a run needs can be loaded.")


def check_device(examination: Examination) -> Outcome:
    device = examination.device
    figures = {"device": device.type, "device_name": devices.device_name(device)}
    try:
        devices.device_type()
    except UserError as error:
        return Outcome(
            False, "torch cannot use the GPU, so the other checks use the CPU.", str(error), figures
        )
    if device.type == "cpu" and (advice := cuda_support.why_gpu_is_unused()):
        return Outcome(False, "torch finds no GPU, so the other checks use the CPU.", advice, figures)

    lines = [f"{host.processor_name()}, {host.cores()} cores, {_describe_memory(torch.device('cpu'))}"]
    accelerators = [device] if device.type == "mps" else []
    if device.type == "cuda":
        accelerators = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    for one in accelerators:
        line = f"{one}: {devices.device_name(one)}, {_describe_memory(one)}"
        if one.type == "cuda":
            line += ", capability {}.{}".format(*torch.cuda.get_device_capability(one))
        if not _error(torch.mm, one, torch.float32, (256, 256), (256, 256)) < _MAX_ERROR:
            return Outcome(False, f"{line}: its matmul is wrong.", figures=figures)
        lines.append(line)
    if device.type == "cuda":
        runtime = f"ROCm {torch.version.hip}" if torch.version.hip else f"CUDA {torch.version.cuda}"
        lines.append(f"{runtime}, cuDNN {torch.backends.cudnn.version()}, driver {_nvidia_driver()}")
    return Outcome(True, "\n".join(lines), figures=figures)


def _describe_memory(device: torch.device) -> str:
    free, total = devices.free_memory(device), devices.total_memory(device)
    return f"{console.format_bytes(free)} free of {console.format_bytes(total)}"


def _nvidia_driver() -> str:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader", "--id=0"]
    try:
        return subprocess.run(query, capture_output=True, text=True, check=True).stdout.strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"


def check_precisions(examination: Examination) -> Outcome:
    """Those that this device has in hardware."""
    device = examination.device
    fastest = devices.fast_precision(device)
    gains = (
        precision_trial.speedups(device, width=512, seq_len=512, batch_size=4) if device.type == "mps" else {}
    )
    precisions = dict.fromkeys(["fp32", fastest, *gains])
    if device.type == "cuda" and fastest == "bf16":
        precisions["fp16"] = None
    parts = []
    for precision in precisions:
        error = _error(torch.mm, device, devices.DTYPES[precision], (256, 256), (256, 256))
        if not error < _MAX_ERROR:
            return Outcome(False, f"A matmul in {precision} is {error:.0%} off.")
        part = f"{precision} {rating.measure_matmul_flops(device, precision) / 1e12:.3g} TFLOP/s"
        parts.append(f"{part} (a step {gains[precision]:.2f}x as fast)" if precision in gains else part)
    return Outcome(True, f"Matmuls: {', '.join(parts)}.")


def check_caches(examination: Examination) -> Outcome:
    folders = {"data": cache_folder(None), "kernels": kernel_cache_folder()}
    parts = []
    for purpose, folder in folders.items():
        try:
            folder.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
                file.write(b"kilnlm")
        except OSError as error:
            return Outcome(False, f"The cache of {purpose}, {folder}, cannot be written: {error.strerror}.")
        parts.append(f"{console.format_bytes(shutil.disk_usage(folder).free)} free for {purpose}")
    return Outcome(True, f"Writable, with {' and '.join(parts)}.")


def check_kernels(examination: Examination) -> Outcome:
    device = examination.device
    if device.type == "mps":
        return Outcome(None, "MPS trains with torch's plain attention.")
    if device.type == "cpu":
        return _check_cpu_kernels()
    precision = devices.fast_precision(device)
    working = []
    for backend in (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION, SDPBackend.EFFICIENT_ATTENTION):
        name = backend.name.lower().removesuffix("_attention")
        try:
            error = _error(
                partial(_attend, backend), device, devices.DTYPES[precision], *[(2, 4, 256, 64)] * 3
            )
        except RuntimeError as refusal:
            if "No available kernel" not in str(refusal) and "No viable backend" not in str(refusal):
                raise
            continue
        if not error < _MAX_ERROR:
            return Outcome(False, f"The {name} attention kernel is {error:.0%} off in {precision}.")
        working.append(name)
    if not working:
        return Outcome(
            False, "No fused attention kernel runs, so memory grows with the square of the context."
        )
    return Outcome(True, f"Fused attention in {precision}: {', '.join(working)}.")


def _attend(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    with sdpa_kernel(SDPBackend.MATH if q.is_cpu else backend):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def _check_cpu_kernels() -> Outcome:
    missing = missing_cpu_kernels()
    if missing is None:
        return Outcome(True, "The C kernels are built.")
    if missing.is_failure:
        return Outcome(False, "There are no C kernels.", missing.reason)
    return Outcome(None, f"{missing.reason}.")


def _error(
    function: Callable[..., Tensor], device: torch.device, dtype: torch.dtype, *shapes: tuple[int, ...]
) -> float:
    """Relative to the CPU's result in float64, on random inputs."""
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]
    exact = function(*(x.double() for x in inputs))
    found = function(*(x.to(device) for x in inputs)).cpu()
    return ((found - exact).norm() / exact.norm()).item()


MACHINE_CHECKS: dict[str, Callable[[Examination], Outcome]] = {
    "libraries": check_libraries,
    "device": check_device,
    "precisions": check_precisions,
    "caches": check_caches,
    "kernels": check_kernels,
}
