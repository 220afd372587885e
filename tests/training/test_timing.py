"""Limits and intervals in time, on a clock that takes ten seconds for each step."""

import pytest
from running import losses, rows, saved_steps

import kilnlm
from kilnlm.training.engine import Engine
from kilnlm.training.timing import Deadline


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


@pytest.mark.parametrize(
    "seconds_of_step",
    [
        lambda step: 400 if step == 0 else 1,
        lambda step: 400 if step == 50 else 1,
        lambda step: 1 if step < 700 else 40,
        lambda step: 60 if step % 3 == 0 else 1,
    ],
    ids=["a pause in the first step", "a later pause", "slowing", "long evaluations"],
)
def test_a_time_limit_is_used_and_kept_whatever_comes_between(now, seconds_of_step):
    deadline, step = Deadline("1000s", checkpoint_bytes=0), 0
    while not deadline.is_near():
        now[0] += seconds_of_step(step)
        step += 1
    assert 850 < now[0] + seconds_of_step(step) < 1000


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
