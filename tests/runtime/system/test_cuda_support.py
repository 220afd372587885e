"""GPUs and builds of torch are described to the code, as torch reports them."""

from types import SimpleNamespace

import pytest
import torch

import kilnlm
from kilnlm.runtime import devices, notices

CUDA_13_BUILD = "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120 compute_120"
CUDA_12_6_BUILD = "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90"


def describe_gpu(monkeypatch, name, capability, build=CUDA_13_BUILD):
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: name)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setattr(torch.cuda, "get_arch_list", build.split)


@pytest.mark.parametrize(
    ("name", "capability", "precision"),
    [
        ("Tesla P100-PCIE-16GB", (6, 0), "fp32"),
        ("Tesla V100-SXM2-16GB", (7, 0), "fp16"),
        ("Tesla T4", (7, 5), "fp16"),
        ("NVIDIA GeForce RTX 2060", (7, 5), "fp16"),
        ("NVIDIA GeForce GTX 1660 SUPER", (7, 5), "fp32"),
        ("NVIDIA GeForce MX450", (7, 5), "fp32"),
        ("NVIDIA T400 4GB", (7, 5), "fp32"),
        ("Quadro T2000", (7, 5), "fp32"),
        ("NVIDIA RTX A1000", (8, 6), "bf16"),
        ("NVIDIA GeForce RTX 5090", (12, 0), "bf16"),
    ],
)
def test_an_nvidia_gpu_gets_the_precision_of_its_tensor_cores(monkeypatch, name, capability, precision):
    describe_gpu(monkeypatch, name, capability)
    assert devices.fast_precision(torch.device("cuda")) == precision


@pytest.mark.parametrize(
    ("architecture", "capability", "precision"),
    [
        ("gfx906:sramecc+:xnack-", (9, 0), "fp32"),
        ("gfx90a:sramecc+:xnack-", (9, 0), "bf16"),
        ("gfx942:sramecc+:xnack-", (9, 4), "bf16"),
        ("gfx1030", (10, 3), "fp32"),
        ("gfx1100", (11, 0), "bf16"),
    ],
)
def test_an_amd_gpu_is_judged_by_its_architecture(monkeypatch, architecture, capability, precision):
    describe_gpu(monkeypatch, "AMD Radeon Graphics", capability, build="gfx90a gfx942 gfx1100")
    monkeypatch.setattr(torch.version, "hip", "7.1")
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda _: SimpleNamespace(gcnArchName=architecture)
    )
    assert devices.fast_precision(torch.device(devices.device_type())) == precision


@pytest.mark.parametrize(
    ("name", "capability", "build", "fix"),
    [
        ("Tesla V100-SXM2-16GB", (7, 0), CUDA_13_BUILD, "whl/cu126"),
        ("NVIDIA GeForce RTX 5090", (12, 0), CUDA_12_6_BUILD, "newer CUDA"),
    ],
)
def test_a_gpu_without_kernels_is_refused_before_any_work(tiny, monkeypatch, name, capability, build, fix):
    describe_gpu(monkeypatch, name, capability, build)
    with pytest.raises(kilnlm.UserError, match=f"no kernels for the {name}.*{fix}"):
        kilnlm.train(tiny | {"train.device": "auto", "data": "never-looked-for.txt"})
    assert devices.device_type("cpu") == "cpu"


@pytest.mark.parametrize(
    ("capability", "build"),
    [((8, 9), CUDA_13_BUILD), ((13, 0), CUDA_13_BUILD), ((7, 0), CUDA_12_6_BUILD), ((9, 0), "sm_90a")],
)
def test_kernels_for_an_earlier_minor_version_and_ptx_both_serve(monkeypatch, capability, build):
    describe_gpu(monkeypatch, "a GPU", capability, build)
    assert devices.device_type() == "cuda"


@pytest.mark.parametrize(
    ("cuda_version", "fix"), [(None, "built without CUDA"), ("13.0", "update the driver")]
)
def test_a_driver_that_torch_cannot_use_is_pointed_out(monkeypatch, cuda_version, fix):
    monkeypatch.setattr(torch.version, "cuda", cuda_version)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr("shutil.which", {}.get)
    devices.device_type()
    monkeypatch.setattr("shutil.which", {"nvidia-smi": "/usr/bin/nvidia-smi"}.get)
    devices.device_type("cpu")
    with monkeypatch.context() as hidden:
        hidden.setenv("CUDA_VISIBLE_DEVICES", "")
        devices.device_type()
    assert not notices.collected()

    assert devices.device_type() == "cpu"
    (notice,) = notices.collected()
    assert fix in notice.text
    with pytest.raises(kilnlm.UserError, match=fix):
        devices.device_type("cuda")
