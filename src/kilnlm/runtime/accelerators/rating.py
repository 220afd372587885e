"""How fast a device multiplies matrices: from its data sheet, or else from a measurement of under a second."""

import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from kilnlm.runtime import devices
from kilnlm.runtime.accelerators.gpu_specs import Rating, find_gpu

_TIMING_SECONDS = 0.1
_MIN_REPEATS = 4
# The matrices grow until one matmul takes so long that launching it and waiting for it do not count.
_MIN_SIDE = 256
_MAX_SIDE = 8192
_LONG_MATMUL_SECONDS = 0.004


def rate(device: torch.device) -> Rating | None:
    """None for a CPU."""
    if device.type == "cpu":
        return None
    if spec := find_gpu(devices.device_name(device)):
        return Rating(spec.peak_flops, "data sheet")
    return Rating(measure_matmul_flops(device), "measured")


def measure_matmul_flops(device: torch.device, precision: str | None = None) -> float:
    """The FLOP/s of a large matmul on a GPU, by default in its fastest precision."""
    if precision is None:
        # Every Mac multiplies fp16 at least as fast as fp32, whether or not a whole step gains.
        precision = "fp16" if device.type == "mps" else devices.fast_precision(device)
    # Random values: with constant ones a GPU draws less power, and so keeps a higher clock than in training.
    matrix = torch.randn(_MIN_SIDE, _MIN_SIDE, generator=torch.Generator().manual_seed(0))
    matrix = matrix.to(device, devices.DTYPES[precision])
    while True:
        multiply = partial(torch.mm, matrix, matrix)
        _seconds_of_one_call(multiply)  # the first call chooses the kernel
        fastest = min(_seconds_of_one_call(multiply) for _ in range(2))
        if len(matrix) >= _MAX_SIDE or fastest > _LONG_MATMUL_SECONDS:
            return 2 * len(matrix) ** 3 / seconds_per_call(multiply)
        matrix = matrix.repeat(2, 2)


def seconds_per_call(work: Callable[[], Tensor]) -> float:
    """Repeats `work` for a tenth of a second, after a first call that warms up."""
    times: list[float] = []
    while len(times) < _MIN_REPEATS or sum(times[1:]) < _TIMING_SECONDS:
        times.append(_seconds_of_one_call(work))
    return sorted(times)[len(times) // 4]  # the lower quartile: noise only ever slows a repeat


def _seconds_of_one_call(work: Callable[[], Tensor]) -> float:
    started = time.perf_counter()
    work().flatten()[0].item()  # `item` waits for the device
    return time.perf_counter() - started
