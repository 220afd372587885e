"""The trial runs on the CPU here, under a clock that charges each pass by its dtype."""

import pytest
import torch
import torch.nn.functional as F

from kilnlm.runtime.accelerators.precision_trial import speedups

SECONDS = {torch.float32: 0.6, torch.bfloat16: 0.3, torch.float16: 0.2}


def trial(monkeypatch, in_bf16=lambda result: result):
    costs, silu = [], F.silu

    def charged_silu(gate):
        costs.append(SECONDS[gate.dtype])
        return in_bf16(silu(gate)) if gate.dtype == torch.bfloat16 else silu(gate)

    monkeypatch.setattr(F, "silu", charged_silu)
    monkeypatch.setattr("time.perf_counter", lambda: sum(costs))
    return speedups(torch.device("cpu"), width=32, seq_len=8, batch_size=2)


def test_each_precision_is_timed_against_fp32(monkeypatch):
    assert trial(monkeypatch) == pytest.approx({"bf16": 2, "fp16": 3})


def refuse(result):
    raise TypeError("BFloat16 is not supported on MPS")


@pytest.mark.parametrize("fault", [refuse, lambda result: result * torch.nan, lambda result: result * 2])
def test_a_precision_that_is_missing_or_wrong_is_left_out(monkeypatch, fault):
    assert list(trial(monkeypatch, fault)) == ["fp16"]


def test_a_precision_that_autocast_turns_off_is_left_out(monkeypatch):
    autocast = torch.autocast
    monkeypatch.setattr(
        torch, "autocast", lambda device, dtype: autocast(device, dtype, dtype == torch.float16)
    )
    assert list(trial(monkeypatch)) == ["fp16"]
