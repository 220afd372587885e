"""Runs on a CPU whose passes are recorded and replayed. tests/gpu/ has the same on real CUDA graphs."""

import json
from unittest.mock import Mock

import pytest
import torch
from faulty import faulty_keys
from recorded_graphs import RecordedGraph, install
from running import losses, same_weights, stopped

import kilnlm

GRAPHS = {"train.cuda_graphs": True}


@pytest.fixture(autouse=True)
def _recorded(monkeypatch):
    install(monkeypatch)
    monkeypatch.setattr("kilnlm.planning.rules.hardware._choose_cuda_graphs", lambda *_: None)
    monkeypatch.setattr("kilnlm.kernels.cpu.library.load_library", lambda: None)  # C calls are not recorded


def test_replays_train_exactly_as_eager_passes_do(tiny, tmp_path, monkeypatch):
    """Through an eager warm-up, gradient accumulation, evaluations, a changing loss scale and a resume."""
    monkeypatch.setattr("kilnlm.training.optim.loss_scaling._INITIAL_SCALE", 4.0)
    monkeypatch.setattr("kilnlm.training.optim.loss_scaling._GROWTH_INTERVAL", 2)
    keys = tiny | {"model.arch": "qwen3", "train.precision": "fp16", "train.steps": 8, "eval.every": 3}
    keys |= {"train.seq_len": 64, "train.context_warmup": 0.25, "train.micro_batch_size": 3}
    eager = kilnlm.train(keys | {"out": str(tmp_path / "eager")}).out
    assert RecordedGraph.replays == 0
    stopped(keys | GRAPHS, 5)
    replayed = kilnlm.train(keys | GRAPHS).out
    assert RecordedGraph.replays == 6 * 2
    assert losses(replayed) == losses(eager) and same_weights(replayed, eager)


def capture_notices(run):
    notices = json.loads((run / "run.json").read_text())["notices"]
    return [notice["text"] for notice in notices if "CUDA graph" in notice["text"]]


def test_a_model_that_waits_for_the_device_is_never_captured(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "graph", Mock(side_effect=AssertionError))
    run = kilnlm.train(faulty_keys(tmp_path, "none", **GRAPHS | {"train.steps": 3})).out
    assert len(capture_notices(run)) == 1 and len(losses(run)) == 3
    assert torch.ones(()).item() == 1  # syncs are allowed again


def test_after_a_voided_capture_the_run_goes_on_without_graphs(tiny, tmp_path, monkeypatch):
    keys = tiny | {"train.steps": 3}
    monkeypatch.setattr(RecordedGraph, "forget_results", Mock(side_effect=RuntimeError("capture voided")))
    monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", Mock(), raising=False)
    monkeypatch.setattr(torch.cuda, "default_generators", {None: Mock()})
    run = kilnlm.train(keys | GRAPHS).out
    (notice,) = capture_notices(run)
    assert "capture voided" in notice and RecordedGraph.replays == 0
    assert same_weights(run, kilnlm.train(keys | {"out": str(tmp_path / "eager")}).out)
