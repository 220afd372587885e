"""Runs whose passes are captured and replayed, on the stand-in. tests/gpu/test_graphs.py has them on a real GPU."""

import json
from contextlib import contextmanager
from unittest.mock import Mock

import pytest
import stand_in
import torch
from counting import CountingBackend
from faulty import faulty_keys
from running import events, losses, same_weights, stopped

import kilnlm
from kilnlm.training.engine import Engine

CUDA = {"train.device": "cuda", "log.sample_tokens": 1, "eval.max_tokens": 64}


def train(keys, *patches, stop_at=None):
    """On the stand-in. Returns the folder, and the record of each step's forward and backward passes."""
    steps, forward_backward = [], Engine.forward_backward

    def recorded(*args, **options):
        with stand_in.recording() as record:
            steps.append(record)
            return forward_backward(*args, **options)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("kilnlm.reporting.page.draw_curves", lambda histories: b"Software\0kilnlm")
        monkeypatch.setattr("kilnlm.training.optim.loss_scaling._INITIAL_SCALE", 4.0)
        monkeypatch.setattr("kilnlm.training.optim.loss_scaling._GROWTH_INTERVAL", 2)
        monkeypatch.setattr(Engine, "forward_backward", recorded)
        for patch in patches:
            globals()[patch](monkeypatch)
        if stop_at:
            stopped(keys | CUDA, stop_at)
        return kilnlm.train(keys | CUDA).out, steps


def notices(run):
    texts = [notice["text"] for notice in json.loads((run / "run.json").read_text())["notices"]]
    return [text for text in texts if "do not fill a sequence" not in text]


def test_replays_train_exactly_as_eager_passes_do(t4, tiny, tmp_path):
    """Through an eager warm-up, gradient accumulation, evaluations, a changing loss scale and a resume."""
    keys = tiny | {"train.steps": 6, "eval.every": 2, "train.micro_batch_size": 3}
    keys |= {"train.seq_len": 64, "train.context_warmup": 0.1, "model.num_hidden_layers": 1}
    keys |= {"train.sampled_softmax": 24}  # whose ids must reach the graph anew for each replay
    (eager, _), _ = t4.run(train, keys | {"train.cuda_graphs": False, "out": str(tmp_path / "eager")})
    (replayed, steps), _ = t4.run(train, keys, stop_at=4)
    assert [step.launches("graph_replay") for step in steps] == [0, 2, 2, 2, 2, 2]
    assert losses(replayed) == losses(eager) and same_weights(replayed, eager)
    assert not notices(replayed)


def layer_calls_seen_by_a_hook(keys):
    calls = []

    class Hooks(kilnlm.Callback):
        def on_step(self, run):
            if run.step == 1:
                run.model.blocks()[0].register_forward_hook(lambda layer, *_: calls.append(layer.training))

    kilnlm.train(keys | CUDA, callbacks=Hooks())
    return sum(calls)


def test_no_replay_skips_a_callbacks_hook(h100, tiny):
    keys = tiny | {"train.steps": 3, "train.cuda_graphs": True, "model.num_hidden_layers": 1}
    assert h100.run(layer_calls_seen_by_a_hook, keys)[0] == 2


def count_graphs(monkeypatch):
    train.backend = CountingBackend(monkeypatch)


def compiled_graphs():
    return len(train.backend.graphs)


@pytest.mark.parametrize("samples", [0, 24])
def test_compiled_code_is_captured_and_checked_with_no_graph_more(h100, tiny, samples):
    keys = tiny | {"train.compile": True, "train.steps": 2, "train.sampled_softmax": samples}
    (run, steps), _ = h100.run(train, keys, "count_graphs")
    assert h100.run(compiled_graphs)[0] == 2  # the block, and the loss
    assert [(step.launches("graph_replay"), len(step.syncs)) for step in steps] == [(1, 1)] * 2
    assert not notices(run) and not events(run, "fallback")


def forbid_capture(monkeypatch):
    monkeypatch.setattr(torch.cuda, "graph", Mock(side_effect=AssertionError))


def test_a_model_that_waits_for_the_device_is_never_captured(h100, tmp_path):
    keys = faulty_keys(tmp_path, "none", **{"train.cuda_graphs": True, "train.steps": 2})
    (run, _), _ = h100.run(train, keys, "forbid_capture")
    (notice,) = notices(run)
    assert "Capturing a CUDA graph failed" in notice and len(losses(run)) == 2


def void_capture(monkeypatch):
    capture = torch.cuda.graph

    @contextmanager
    def voided(*args, **options):
        with capture(*args, **options):
            yield
        raise RuntimeError("operation failed due to a previous error during capture")

    monkeypatch.setattr(torch.cuda, "graph", voided)
    monkeypatch.setattr(torch._C, "_cuda_endAllocateToPool", Mock(), raising=False)
    monkeypatch.setattr(torch.cuda, "default_generators", [Mock()])


def test_after_a_voided_capture_the_run_goes_on_without_graphs(h100, tiny):
    (run, steps), _ = h100.run(train, tiny | {"train.steps": 2}, "void_capture")
    (notice,) = notices(run)
    assert "previous error" in notice and not events(run, "fallback")
    assert [step.launches("graph_replay") for step in steps] == [0, 0]


def halve_in_the_trial(monkeypatch):
    monkeypatch.setattr("kilnlm.training.startup.micro_batch._extrapolated_size", lambda engine: 2)


def test_graphs_are_built_for_the_micro_batch_that_the_memory_trial_leaves(h100, tiny):
    keys = tiny | {"train.steps": 1, "train.batch_size": 4, "model.num_hidden_layers": 1}
    (_, (step,)), _ = h100.run(train, keys, "halve_in_the_trial")
    assert step.launches("graph_replay") == 2
