"""How fast a machine trains, from a matmul benchmark that takes a tenth of a second."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from kilnlm.config.schema import Config
from kilnlm.kernels import matmul
from kilnlm.models.registry import architecture
from kilnlm.planning.machine import Machine
from kilnlm.runtime import devices

ASSUMED_GPU_MFU = 0.4
_GPU_SATURATING_WIDTH = 768  # a guess, not measured: narrower models are taken to be slower in proportion
# On a CPU a step reaches at most 90% of a large matmul's speed, and half of that at width 55.
_MAX_CPU_EFFICIENCY = 0.9
_CPU_HALF_SPEED_WIDTH = 55

_BENCHMARK_SECONDS = 0.1
_MIN_REPEATS = 4


@dataclass(frozen=True)
class Speed:
    peak_flops: float
    """FLOP/s of a large matmul, over all ranks."""
    on_cpu: bool

    def training_flops(self, width: int) -> float:
        """FLOP/s of a training step. A narrow model spends more of its time outside matmuls."""
        if self.on_cpu:
            return self.peak_flops * _MAX_CPU_EFFICIENCY * width / (width + _CPU_HALF_SPEED_WIDTH)
        return self.peak_flops * ASSUMED_GPU_MFU * min(1.0, width / _GPU_SATURATING_WIDTH)


def measure_speed(machine: Machine, config: Config, threads: int) -> Speed:
    """GPUs that a plan only names get their data sheet's figure."""
    if machine.device is None:
        rated = devices.peak_flops(machine.device_name)
        assert rated is not None
        return Speed(machine.ranks * rated, on_cpu=False)

    devices.configure_torch(machine.device, threads)
    on_cpu = machine.device_type == "cpu"
    uses_kernels = architecture(config.model.arch).built_in and config.train.compile is not True
    multiply: Callable[..., torch.Tensor] = matmul if uses_kernels else torch.mm
    side = 512 if on_cpu else 4096
    dtype = torch.float32 if on_cpu else devices.DTYPES[machine.fast_precision]
    matrix = torch.ones(side, side, dtype=dtype, device=machine.device)
    result = torch.empty_like(matrix)
    times: list[float] = []
    while len(times) < _MIN_REPEATS or sum(times[1:]) < _BENCHMARK_SECONDS:
        started = time.perf_counter()
        multiply(matrix, matrix, out=result)[0, 0].item()  # `item` waits for the device
        times.append(time.perf_counter() - started)
    lower_quartile = sorted(times)[len(times) // 4]  # noise only ever slows a repeat
    return Speed(machine.ranks * 2 * side**3 / lower_quartile, on_cpu)
