"""What the stand-in only assumes of CUDA."""

import gc
import warnings

import pytest
import torch
from running import engine_for, losses, setbacks, stopped

import kilnlm
from kilnlm.kernels.half_precision import half_rms_norm
from kilnlm.models.attention import supports_flash_attention
from kilnlm.runtime import devices
from kilnlm.runtime.accelerators import rating
from kilnlm.runtime.accelerators.transfers import PinnedMirror
from kilnlm.training.checkpointer import Checkpointer
from kilnlm.training.startup.fast_path_check import check_fast_path
from kilnlm.training.trainer import Trainer

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("cuda")]


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"train.cuda_graphs": False},
        {"train.precision": "fp16"},
        {"data.mask_documents": True},
        {"model.arch": "pmnet", "model.sliding_window": 16},
    ],
    ids=["defaults", "no graphs", "fp16", "document masks", "pmnet"],
)
def test_a_step_waits_for_the_device_once_and_a_save_never(on_device, monkeypatch, keys):
    def count_syncs(owner, name):
        method, counts = getattr(owner, name), []

        def counting(*arguments, **options):
            with warnings.catch_warnings(record=True, action="always") as caught:
                torch.cuda.set_sync_debug_mode("warn")
                try:
                    return method(*arguments, **options)
                finally:
                    torch.cuda.set_sync_debug_mode("default")
                    counts.append(sum("called a synchronizing" in str(one.message) for one in caught))

        monkeypatch.setattr(owner, name, counting)
        return counts

    steps, saves = count_syncs(Trainer, "train_step"), count_syncs(Checkpointer, "save")
    run = kilnlm.train(on_device | keys | {"train.micro_batch_size": 2, "checkpoint.every": 4}).out
    assert (set(steps[1:]), set(saves), setbacks(run)) == ({1}, {0}, [])


def test_a_pinned_copy_holds_the_values_between_the_work_before_and_after_it(cuda):
    tensors = [torch.zeros(size, device=cuda) for size in (2**24, 2**24 + 1, 7)]
    mirror = PinnedMirror(tensors, cuda, max_bytes=2**30)
    for _ in range(20):
        torch._foreach_add_(tensors, 1)
    mirror.start_copy(tensors)
    mirror.hold_back_later_work()
    torch._foreach_zero_(tensors)
    mirror.wait()
    assert all(copy.is_pinned() and (copy == 20).all() for copy in mirror.tensors)


def test_packed_documents_take_the_variable_length_kernel(on_device, cuda, monkeypatch):
    from torch.nn.attention import varlen

    if not supports_flash_attention(torch.empty(64, dtype=torch.float16, device=cuda)):
        pytest.skip("this GPU has no FlashAttention")
    calls, kernel = [], varlen.varlen_attn
    monkeypatch.setattr(
        varlen, "varlen_attn", lambda *args, **kwargs: calls.append(1) or kernel(*args, **kwargs)
    )
    engine = engine_for(on_device | {"data.mask_documents": True, "train.seq_len": 256})
    assert check_fast_path(engine, training=True).gradient_error < 0.05 and calls


def test_a_half_precision_norm_makes_no_float32_copy(cuda, record_property):
    x = torch.ones(4096, 1024, dtype=torch.float16, device=cuda, requires_grad=True)
    weight = torch.ones(1024, device=cuda, requires_grad=True)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with devices.autocast(cuda, "fp16"):
        half_rms_norm(x, weight, 1e-6)
    copies = (torch.cuda.max_memory_allocated() - before) / x.nbytes
    record_property("copies", copies)
    assert copies < 1.5


def test_a_run_takes_no_more_memory_than_planned(on_device, record_property):
    shape = {"model.hidden_size": 512, "model.num_attention_heads": 8, "model.num_hidden_layers": 4}
    keys = on_device | shape | {"model.vocab_size": 32000, "train.seq_len": 512, "train.batch_size": 32}
    planned = kilnlm.plan(keys)["peak_memory_bytes"]
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    stopped(keys, 2)
    used = torch.cuda.max_memory_allocated() - before
    record_property("planned_and_used_bytes", [planned, used])
    assert used <= planned


def test_a_measured_rating_is_near_the_data_sheets(cuda, record_property):
    rated, measured = rating.rate(cuda), rating.measure_matmul_flops(cuda)
    record_property("rated_and_measured_flops", [rated.peak_flops, measured])
    assert 0.25 < measured / rated.peak_flops < 1.3


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there are not two CUDA devices")
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_two_gpus_give_the_losses_of_one_and_resume(on_device, tmp_path, parallel):
    stopped(on_device | {"devices": 2, "train.parallel": parallel, "train.timeout": "60s"}, 5)
    two = kilnlm.resume(on_device["out"]).out
    one = kilnlm.train(on_device | {"out": str(tmp_path / "one")}).out
    assert setbacks(two) == [] and losses(two) == pytest.approx(losses(one), abs=0.1)
