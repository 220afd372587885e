"""How fast a machine trains, from a matmul benchmark that takes a tenth of a second."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch

from kilnlm.config.schema import Config
from kilnlm.kernels import matmul
from kilnlm.models.registry import architecture
from kilnlm.planning.machine import Machine
from kilnlm.runtime import devices
from kilnlm.runtime.accelerators.rating import measure_matmul_flops, seconds_per_call

ASSUMED_GPU_MFU = 0.4
_GPU_SATURATING_WIDTH = 768  # a guess, not measured: narrower models are taken to be slower in proportion
# On a CPU a step reaches at most 90% of a large matmul's speed, and half of that at width 55.
_MAX_CPU_EFFICIENCY = 0.9
_CPU_HALF_SPEED_WIDTH = 55

_CPU_MATRIX_SIDE = 512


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
        assert machine.rating is not None
        return Speed(machine.ranks * machine.rating.peak_flops, on_cpu=False)

    devices.configure_torch(machine.device, threads)
    if machine.device_type != "cpu":
        return Speed(machine.ranks * measure_matmul_flops(machine.device), on_cpu=False)
    uses_kernels = architecture(config.model.arch).built_in and config.train.compile is not True
    multiply: Callable[..., torch.Tensor] = matmul if uses_kernels else torch.mm
    matrix = torch.ones(_CPU_MATRIX_SIDE, _CPU_MATRIX_SIDE)
    seconds = seconds_per_call(partial(multiply, matrix, matrix, out=torch.empty_like(matrix)))
    return Speed(machine.ranks * 2 * _CPU_MATRIX_SIDE**3 / seconds, on_cpu=True)
