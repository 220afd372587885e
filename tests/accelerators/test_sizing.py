"""The rating and the memory trial, in whole runs."""

import gc
from unittest.mock import patch

import pytest
import torch
from running import stopped

import kilnlm
from kilnlm.config.resolved import ResolvedConfig
from kilnlm.data.sampling.prefetch import MicroBatch
from kilnlm.models.build import build_on_meta
from kilnlm.runs.folder import RunFolder
from kilnlm.runtime.accelerators.gpu_specs import Rating
from kilnlm.runtime.accelerators.rating import measure_matmul_flops, rate
from kilnlm.runtime.distributed import World
from kilnlm.training.engine import Engine
from kilnlm.training.parallel import ParallelLayout
from kilnlm.training.startup.micro_batch import fitting_micro_batch_size

ON_THE_DEVICE = {"train.device": "auto", "train.steps": 2}


def test_a_mac_is_rated_by_a_measurement_that_its_run_keeps(mac, tiny):
    keys, run = tiny | ON_THE_DEVICE, RunFolder(tiny["out"])
    mac.run(stopped, keys, 1)
    rating, config = run.record().rating, run.config()
    assert rating.source == "measured" and "timed trial" in run.record().reasons["train.precision"]
    mac.run(kilnlm.resume, run.path)
    assert run.record().rating == rating
    last = run.metrics.last()
    flops = last["tokens_per_second"] * build_on_meta(config.model).flops_per_token(config.train.seq_len)
    assert last["mfu"] == pytest.approx(flops / rating.peak_flops)


def rating_of(name):
    with patch("torch.cuda.get_device_name", return_value=name):
        return rate(torch.device("cuda"))


def test_only_a_known_gpu_is_rated_by_its_data_sheet(h100):
    assert h100.run(rating_of, "NVIDIA H100 80GB HBM3")[0] == Rating(989e12, "data sheet")
    rating, record = h100.run(rating_of, "NVIDIA H100 80GB HBM3 MIG 1g.10gb")
    assert rating.source == "measured" and record.launches("mm")


def test_the_benchmark_grows_random_matrices_until_the_launch_does_not_count(monkeypatch):
    """The clock is that of a device with 1 TFLOP/s, and 0.2 ms for each launch."""
    seconds, corners = [], []

    def multiply(a, b):
        seconds.append(2e-4 + 2 * len(a) ** 3 / 1e12)
        corners.append(a[:8, :8])
        return a

    monkeypatch.setattr(torch, "mm", multiply)
    monkeypatch.setattr("time.perf_counter", lambda: sum(seconds))
    assert measure_matmul_flops(torch.device("cpu"), "fp32") == pytest.approx(1e12, rel=0.05)
    assert sum(seconds) < 0.5 and corners[-1].std() > 0.5


def train_beside_another_program(keys, free_bytes):
    free, _ = torch.cuda.mem_get_info()
    held = torch.empty(free - free_bytes, dtype=torch.uint8, device="cuda")
    steps = kilnlm.train(keys).metrics["step"]
    del held
    return steps


def test_a_run_fits_itself_into_what_another_program_leaves_free(t4, tiny):
    keys = tiny | ON_THE_DEVICE | {"train.batch_size": 64, "train.cuda_graphs": False}
    steps, _ = t4.run(train_beside_another_program, keys, 4_000_000)
    assert steps == 2 and 1 < RunFolder(tiny["out"]).config().train.micro_batch_size < 64


def peaks_of_the_trial_and_of_a_step(keys):
    def peak_of(work, *arguments):
        torch.cuda.reset_peak_memory_stats()
        work(*arguments)
        return torch.cuda.max_memory_allocated() - before

    stopped(keys, 1)
    engine = Engine(ResolvedConfig.of(RunFolder(keys["out"]).config()), World(torch.device("cuda", 0)))
    gc.collect()
    before = torch.cuda.memory_allocated()
    trial = peak_of(fitting_micro_batch_size, engine)
    with patch.object(ParallelLayout, "replicas", 2):
        replicated_trial = peak_of(fitting_micro_batch_size, engine)
    step = peak_of(engine.forward_backward, [MicroBatch(range(3), engine._dummy_batch(3, 32))] * 2, 1)
    return trial, replicated_trial, step


def test_the_trial_needs_as_much_as_a_step_that_accumulates_gradients_beside_ddp_s_buckets(t4, tiny):
    keys = tiny | ON_THE_DEVICE | {"train.micro_batch_size": 3, "train.cuda_graphs": False}
    (trial, replicated_trial, step), _ = t4.run(peaks_of_the_trial_and_of_a_step, keys)
    buckets = 4 * RunFolder(tiny["out"]).record().parameters
    assert trial >= 0.99 * step and replicated_trial >= 0.99 * (step + buckets)
