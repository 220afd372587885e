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

# On a CPU a step reaches at most 90% of a large matmul's speed, and half of that at width 55.
_MAX_CPU_EFFICIENCY = 0.9
_CPU_HALF_SPEED_WIDTH = 55
# The same for a compiled step on a GPU, fitted to a roofline of an H100. No GPU has checked these four yet.
_MAX_GPU_EFFICIENCY = 0.7
_GPU_HALF_SPEED_WIDTH = 270
EAGER_SLOWDOWN = 1.4
ASSUMED_GPU_MFU = 0.4  # the most that an estimate counts on

_MATMUL_FRACTION_OF_PEAK = 0.8  # on random values an H100 reaches about 800 of its 989 TFLOP/s
_CPU_MATRIX_SIDE = 512

# Loss falls as tokens^-0.37 (Besiroglu et al., 2024, arXiv 2404.10102), and parameters grow as width^2.7.
_DATA_EXPONENT = 0.37
_PARAMETERS_BY_WIDTH_EXPONENT = 2.7


@dataclass(frozen=True)
class Speed:
    peak_flops: float
    """FLOP/s of a large matmul, over all ranks."""
    on_cpu: bool
    is_compiled: bool = False

    def training_flops(self, width: int) -> float:
        """FLOP/s of a training step. A narrow model spends more of its time outside matmuls."""
        if self.on_cpu:
            return self.peak_flops * _MAX_CPU_EFFICIENCY * width / (width + _CPU_HALF_SPEED_WIDTH)
        efficiency = _MAX_GPU_EFFICIENCY * width / (width + _GPU_HALF_SPEED_WIDTH)
        compiled = self.peak_flops * min(efficiency, ASSUMED_GPU_MFU / _MATMUL_FRACTION_OF_PEAK)
        return compiled if self.is_compiled else compiled / EAGER_SLOWDOWN

    def tokens_per_parameter_factor(self, width: int) -> float:
        """The best tokens per parameter in a fixed time, over the best for fixed FLOPs.

        Where FLOP/s grow as parameters^g, a wider model gives up fewer tokens, and the optimum moves by
        (1 - g)^(1 / the data's exponent). A CPU's ratio was tuned by the clock, and so allows for that already.
        """
        if self.on_cpu:
            return 1
        growth = _GPU_HALF_SPEED_WIDTH / (width + _GPU_HALF_SPEED_WIDTH) / _PARAMETERS_BY_WIDTH_EXPONENT
        return (1 - growth) ** (1 / _DATA_EXPONENT)


def measure_speed(machine: Machine, config: Config, threads: int) -> Speed:
    """GPUs that a plan only names are rated from their data sheet."""
    is_compiled = machine.device_type == "cuda" and config.train.compile is not False
    if machine.device is None:
        assert machine.rating is not None
        flops = _MATMUL_FRACTION_OF_PEAK * machine.rating.peak_flops
        return Speed(machine.ranks * flops, on_cpu=False, is_compiled=is_compiled)

    devices.configure_torch(machine.device, threads)
    if machine.device_type != "cpu":
        precision = config.train.precision
        flops = measure_matmul_flops(machine.device, None if precision == "auto" else precision)
        return Speed(machine.ranks * flops, on_cpu=False, is_compiled=is_compiled)
    uses_kernels = architecture(config.model.arch).built_in and config.train.compile is not True
    multiply: Callable[..., torch.Tensor] = matmul if uses_kernels else torch.mm
    matrix = torch.ones(_CPU_MATRIX_SIDE, _CPU_MATRIX_SIDE)
    seconds = seconds_per_call(partial(multiply, matrix, matrix, out=torch.empty_like(matrix)))
    return Speed(machine.ranks * 2 * _CPU_MATRIX_SIDE**3 / seconds, on_cpu=True)
