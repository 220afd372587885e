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


def test_no_gpu_is_taken_for_another_whose_name_is_part_of_its_own():
    for name, spec in devices.GPUS.items():
        assert devices.peak_flops(f"NVIDIA {name} 80GB") == spec.peak_flops
    assert devices.peak_flops("AMD EPYC") is None


def test_the_fast_precision_is_the_native_one(system_files, monkeypatch):
    for major, precision in ((6, "fp32"), (7, "fp16"), (8, "bf16"), (9, "bf16")):
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device, major=major: (major, 0))
        assert devices.fast_precision(torch.device("cuda")) == precision
    for flags, precision in (("avx2 avx512_bf16", "fp32"), ("avx2 amx_bf16", "bf16")):
        system_files["/proc/cpuinfo"] = f"flags : {flags}"
        assert devices.fast_precision(CPU) == precision


def test_a_device_that_is_absent_is_refused(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(UserError, match="cuda was asked for"):
        devices.device_type("cuda")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert (devices.device_type(), devices.device_type("cpu")) == ("cuda", "cpu")


def test_running_out_of_memory_is_told_from_other_errors():
    with pytest.raises(RuntimeError) as failed_allocation:
        torch.empty(2**50)
    assert devices.is_out_of_memory(failed_allocation.value)
    assert not devices.is_out_of_memory(RuntimeError("shapes cannot be multiplied"))
