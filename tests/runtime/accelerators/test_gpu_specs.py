import pytest

from kilnlm.runtime.accelerators.gpu_specs import GPUS, find_gpu

KNOWN = {
    "NVIDIA B200": "B200",
    "NVIDIA H200": "H200",
    "NVIDIA H100 80GB HBM3": "H100",
    "NVIDIA H100 PCIe": "H100 PCIe",
    "NVIDIA H100 NVL": "H100 NVL",
    "NVIDIA A100-SXM4-40GB": "A100",
    "NVIDIA A100 80GB PCIe": "A100",
    "A100-PCIE-40GB": "A100",
    "NVIDIA L40S": "L40S",
    "NVIDIA L40": "L40",
    "NVIDIA L4": "L4",
    "Tesla V100-SXM2-16GB": "V100",
    "Tesla T4": "T4",
    "NVIDIA GeForce RTX 4090": "RTX 4090",
    "NVIDIA GeForce RTX 3090": "RTX 3090",
    "AMD Instinct MI300X": "MI300X",
}


def test_every_known_gpu_is_found_by_its_driver_s_name():
    assert set(KNOWN.values()) == set(GPUS)
    assert {name: find_gpu(name) for name in KNOWN} == {name: GPUS[key] for name, key in KNOWN.items()}


@pytest.mark.parametrize(
    "name",
    [
        "NVIDIA RTX A1000",
        "NVIDIA RTX A1000 Laptop GPU",
        "NVIDIA T400 4GB",
        "NVIDIA GeForce RTX 4090 Laptop GPU",
        "NVIDIA GeForce RTX 4090 D",
        "NVIDIA GeForce RTX 3090 Ti",
        "NVIDIA A100-SXM4-40GB MIG 1g.5gb",
        "NVIDIA H100 80GB HBM3 MIG 3g.40gb",
        "NVIDIA L40S-12Q",
        "GRID A100-4C",
        "NVIDIA H200 NVL",
        "NVIDIA GB200",
        "Tesla V100-PCIE-16GB",
        "Quadro GV100",
    ],
)
def test_a_gpu_with_a_similar_name_does_not_get_another_s_figures(name):
    assert find_gpu(name) is None
