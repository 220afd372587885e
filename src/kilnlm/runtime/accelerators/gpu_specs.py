"""The GPUs whose data sheets kilnlm knows, and what a device's rating is."""

import re
from dataclasses import dataclass
from typing import Literal, NamedTuple


@dataclass(frozen=True)
class Rating:
    """The denominator of MFU, for one device."""

    peak_flops: float
    source: Literal["data sheet", "measured"]
    """A measured matmul falls short of the data sheet's peak, so MFU reads higher against it."""


class GpuSpec(NamedTuple):
    peak_flops: float
    """Dense 16-bit FLOP/s, with float32 accumulation."""
    memory_bytes: float
    names: str
    """A regular expression for the driver's names, after the brand."""
    precision: str = "bf16"


GPUS = {
    "B200": GpuSpec(2250e12, 180e9, "B200"),
    "H200": GpuSpec(989e12, 141e9, "H200"),
    "H100 PCIe": GpuSpec(756e12, 80e9, "H100 PCIe"),
    "H100 NVL": GpuSpec(835e12, 94e9, "H100 NVL"),
    "H100": GpuSpec(989e12, 80e9, "H100( 80GB HBM3)?"),
    "A100": GpuSpec(312e12, 80e9, "A100(-(SXM4|PCIE)-[48]0GB| 80GB PCIe)"),
    "L40S": GpuSpec(362e12, 48e9, "L40S"),
    "L40": GpuSpec(181e12, 48e9, "L40"),
    "L4": GpuSpec(121e12, 24e9, "L4"),
    "V100": GpuSpec(125e12, 32e9, "V100-SXM2-(16|32)GB", "fp16"),
    "T4": GpuSpec(65e12, 16e9, "T4", "fp16"),
    "RTX 4090": GpuSpec(165e12, 24e9, "RTX 4090"),
    "RTX 3090": GpuSpec(71e12, 24e9, "RTX 3090"),
    "MI300X": GpuSpec(1307e12, 192e9, "MI300X( OAM| VF)?"),
}
_BRANDS = "(NVIDIA |GeForce |Tesla |AMD |Instinct )*"


def find_gpu(device_name: str) -> GpuSpec | None:
    """The whole name must match: a suffix marks a laptop's chip, a MIG slice or another variant with other figures."""
    for spec in GPUS.values():
        if re.fullmatch(_BRANDS + spec.names, device_name):
            return spec
    return None
