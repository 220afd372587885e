"""Limits and intervals in time, on a clock that takes ten seconds for each step."""

import pytest
from running import losses, rows, saved_steps

import kilnlm
from kilnlm.training.engine import Engine


@pytest.fixture(autouse=True)
def now(monkeypatch):
    clock, forward_backward = [0.0], Engine.forward_backward

    def slow(*arguments, **options):
        clock[0] += 10
        return forward_backward(*arguments, **options)

    monkeypatch.setattr(Engine, "forward_backward", slow)
    monkeypatch.setattr("kilnlm.runtime.clock.elapsed", lambda: clock[0])
    return clock


def test_the_time_limit_is_met_with_a_checkpoint_and_holds_for_one_command(tiny, now):
    with pytest.raises(kilnlm.Stopped):
        kilnlm.train(tiny | {"train.time_limit": "65s"})
    assert now == [60] and saved_steps(tiny["out"])[-1] == len(losses(tiny["out"])) == 6
    assert kilnlm.resume(tiny["out"]).metrics["step"] == 12


def test_the_end_of_a_slurm_job_is_met_with_a_checkpoint(tiny, now, monkeypatch):
    monkeypatch.setattr("kilnlm.runtime.clock.started", lambda: 1000.0)
    monkeypatch.setenv("SLURM_JOB_END_TIME", "1045")
    with pytest.raises(kilnlm.Stopped):
        kilnlm.train(tiny | {"train.steps": 100})
    assert now == [40] and saved_steps(tiny["out"]) == [len(losses(tiny["out"]))] == [4]


def test_intervals_may_be_durations(tiny):
    keys = {"log.every": "50s", "eval.every": "80s", "checkpoint.every": "30s", "optim.schedule": "constant"}
    run = kilnlm.train(tiny | keys, checkpoint={"keep": "all", "keep_best": False})
    log = rows(run.out / "metrics.jsonl")
    assert [(row["step"], "val_loss" in row) for row in log] == [
        (6, False),
        (9, True),
        (11, False),
        (12, True),
    ]
    assert saved_steps(run.out) == [4, 7, 10, 12]
