"""Containers and GPUs are described to the code, as the machine under the tests may be neither."""

import pytest
import torch

from kilnlm import UserError
from kilnlm.runtime import devices

CPU = torch.device("cpu")


def test_a_container_s_memory_limit_is_divided_among_its_ranks(system_files):
    system_files["/sys/fs/cgroup/memory.max"] = "1000\n"
    system_files["/sys/fs/cgroup/memory.stat"] = "anon 200\nfile 700\n"
    assert devices.free_memory(CPU, 2) == 400


def test_a_cpu_computes_in_bf16_only_with_matrix_units(system_files):
    for flags, precision in (
        ("avx2 avx512f", "fp32"),
        ("avx2 avx512_bf16", "bf16"),
        ("avx2 amx_bf16", "bf16"),
    ):
        system_files["/proc/cpuinfo"] = f"flags : {flags}"
        assert devices.fast_precision(CPU) == precision


def test_a_device_that_is_absent_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UserError, match="cuda was asked for"):
        devices.device_type("cuda")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_arch_list", list)
    assert (devices.device_type(), devices.device_type("cpu")) == ("cuda", "cpu")


def test_running_out_of_memory_is_told_from_other_errors():
    with pytest.raises(RuntimeError) as failed_allocation:
        torch.empty(2**50)
    assert devices.is_out_of_memory(failed_allocation.value)
    assert not devices.is_out_of_memory(RuntimeError("shapes cannot be multiplied"))


@pytest.mark.parametrize(
    "message",
    [
        "MPS backend out of memory (MPS allocated: 9.00 GiB, other allocations: 464.00 KiB)",
        "Invalid buffer size: 9.02 GB",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "DefaultCPUAllocator: not enough memory: you tried to allocate 85684224 bytes.",
    ],
)
def test_each_allocator_s_failure_is_recognised(message):
    assert devices.is_out_of_memory(RuntimeError(message))


def test_a_mac_s_gpu_has_metal_s_name_and_memory(monkeypatch):
    held = {"in use": 3, "cached": 2}
    monkeypatch.setattr(torch.backends.mps, "get_name", lambda: "Apple M2 Pro")
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 11)
    monkeypatch.setattr(torch.mps, "driver_allocated_memory", lambda: sum(held.values()))
    monkeypatch.setattr(torch.mps, "empty_cache", lambda: held.update(cached=0))
    mps = torch.device("mps")
    assert devices.device_name(mps) == "Apple M2 Pro GPU"
    assert (devices.total_memory(mps), devices.peak_memory(mps), devices.free_memory(mps)) == (11, 5, 8)
