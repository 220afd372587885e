"""How fast a machine trains, from a measurement that takes a tenth of a second."""

import time
from dataclasses import dataclass
from typing import Any

import torch

from kilnlm.kernels.interface import matmul
from kilnlm.planning.choices import Choices
from kilnlm.planning.hardware import GPU_EFFICIENCY, Machine, choose_threads
from kilnlm.runtime import devices
from kilnlm.runtime.distributed import World

_MEASURING_SECONDS = 0.1
_ON_OUR_KERNELS = ("llama", "qwen3", "pmnet", "bit")


@dataclass(frozen=True)
class Speed:
    peak: float
    """FLOP/s of a large matrix product, over all ranks."""
    on_cpu: bool

    @classmethod
    def measured(cls, device: torch.device, machine: Machine, choices: Choices) -> "Speed":
        on_cpu = device.type == "cpu"
        ours = choices["model.arch"] in (None, *_ON_OUR_KERNELS) and choices["train.compile"] is not True
        multiply: Any = matmul if ours else torch.mm
        side, dtype = (512, torch.float32) if on_cpu else (4096, devices.DTYPES[machine.precision])
        matrix = torch.ones(side, side, dtype=dtype, device=device)
        result, times = torch.empty_like(matrix), list[float]()
        while len(times) < 4 or sum(times[1:]) < _MEASURING_SECONDS:
            began = time.perf_counter()
            multiply(matrix, matrix, out=result)[0, 0].item()
            times.append(time.perf_counter() - began)
        return cls(machine.ranks * 2 * side**3 / sorted(times)[len(times) // 4], on_cpu)

    @classmethod
    def rated(cls, machine: Machine) -> "Speed":
        return cls(machine.ranks * (devices.peak_flops(machine.device) or 0), on_cpu=False)

    def flops(self, width: int) -> float:
        """What a training step reaches. A narrow model spends more of its time outside matrix products."""
        if self.on_cpu:
            return self.peak * 0.9 * width / (width + 55)
        return self.peak * GPU_EFFICIENCY * min(1.0, width / 768)


def measure_here(choices: Choices) -> tuple[Machine, Speed]:
    """For the local ranks that these keys would start, from one process."""
    device = torch.device(devices.device_type(choices["train.device"] or "auto"))
    ranks = choices["devices"] or (torch.cuda.device_count() if device.type == "cuda" else 1)
    machine = Machine.of(World(device, 0, ranks, ranks))
    devices.tune(device, choose_threads(choices, machine))
    return machine, Speed.measured(device, machine, choices)
