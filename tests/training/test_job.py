from types import SimpleNamespace

import pytest
from faulty import faulty_keys
from running import (
    command,
    losses,
    options,
    stopped,
)

import kilnlm
from kilnlm.runs.folder import RunFolder
from kilnlm.training import job
from kilnlm.training.engine import Engine
from kilnlm.training.graphs.static_graphs import StaticGraphs


def test_running_out_of_memory_exits_cleanly_and_the_resume_takes_less(tmp_path):
    keys = faulty_keys(tmp_path, "memory")
    done = command("train", *options(keys))
    assert done.returncode == 1 and "resumes with 3" in done.stderr and "Traceback" not in done.stderr
    healthy = kilnlm.train(faulty_keys(tmp_path, "none", out=str(tmp_path / "healthy")))
    assert losses(kilnlm.train(keys).out) == pytest.approx(losses(healthy.out), abs=1e-3)


def test_the_trial_halves_a_micro_batch_that_does_not_fit(tiny, monkeypatch):
    def backward(self, batch, scale, plain=Engine.backward_micro_batch):
        if len(batch.inputs) > 2:
            bytearray(2**60)
        return plain(self, batch, scale)

    monkeypatch.setattr(Engine, "backward_micro_batch", backward)
    run = kilnlm.train(tiny)
    assert (
        run.metrics["tokens"] == 12 * 6 * 32
        and "micro_batch_size: 1" in (run.out / "config.yaml").read_text()
    )


def test_a_micro_batch_that_would_exhaust_the_host_is_never_tried(tiny, monkeypatch):
    """A host kills the process, so the trial must know beforehand."""
    tried, dry_run = [], Engine.dry_run

    def recording(engine, batch_size, seq_len):
        tried.append(batch_size)
        dry_run(engine, batch_size, seq_len)

    monkeypatch.setattr(Engine, "dry_run", recording)
    monkeypatch.setattr("kilnlm.runtime.devices.free_memory", lambda *_: 12_000_000)
    stopped(tiny | {"train.batch_size": 64}, 1)
    assert 2 < RunFolder(tiny["out"]).config().train.micro_batch_size <= max(tried) < 64


def test_the_resume_takes_the_micro_batch_that_the_error_promised(tiny, capsys):
    stopped(tiny | {"train.batch_size": 12, "train.micro_batch_size": 10}, 1)
    run = RunFolder(tiny["out"])
    run.log_event("out_of_memory", 1, micro_batch_size=10, hardware=run.record().hardware)
    kilnlm.resume(run.path)
    assert run.config().train.micro_batch_size == 5 and "10 ran out of memory" in capsys.readouterr().err


@pytest.mark.parametrize(("seconds", "said"), [(20, "Compiled in 20s."), (70, "Warning: Compiling took 1m")])
def test_compiling_is_timed_and_warned_of_where_it_eats_the_budget(tiny, monkeypatch, capsys, seconds, said):
    clock = [0]
    monkeypatch.setattr(job, "time", SimpleNamespace(perf_counter=lambda: sum(clock)))
    monkeypatch.setattr(StaticGraphs, "build", lambda *_: clock.append(seconds))
    stopped(tiny | {"train.steps": None, "budget": "2m", "train.compile": True}, 1)
    assert said in capsys.readouterr().err
