import pytest
from faulty import faulty_keys
from running import events, resolved_optim, stopped

import kilnlm
from kilnlm.training.budget_pace import BudgetPace
from kilnlm.training.optim.schedules import lr_factor
from kilnlm.training.state import State


class Endless:
    sequences_per_epoch = 10**9


def simulated(state, seconds_per_step, until=float("inf")):
    """One command of a 100 s run, on a made-up clock: 4 s to start, 1 s an evaluation and 2 s to close."""
    optim, now, factors = resolved_optim(warmup_steps=0), 4.0, []
    pace = BudgetPace(
        state,
        Endless(),
        budget="100s",
        batch_size=4,
        expected_steps=5000,
        eval_every=200,
        validation_sequences=12,
        shutdown_seconds=2,
        on_replan=lambda state: None,
    )
    while state.progress < 1 and now < until:
        progress = pace.next_step(state).progress
        assert progress > state.progress
        factors.append(lr_factor(optim, state.step, state.progress, progress))
        now += seconds_per_step(now)
        state.step, state.progress = state.step + 1, progress
        pace.after_step(state, now)
        if state.step % 200 == 0 or state.progress >= 1:
            pace.before_evaluation()
            now += 1
    return now + 2, factors


@pytest.mark.parametrize(
    "seconds_per_step",
    [
        lambda now: 0.05,
        lambda now: 0.05 if now < 50 else 0.4,
        lambda now: 0.1 if now < 80 else 0.02,
        lambda now: 1.5,
    ],
    ids=["steady", "slowing", "quickening", "long steps"],
)
def test_the_run_ends_on_time_with_its_schedule_complete(seconds_per_step):
    ended, factors = simulated(State(), seconds_per_step)
    assert 95 < ended <= 100
    assert factors == sorted(factors, reverse=True) and factors[-1] < 0.03


def test_a_resume_has_the_time_that_is_left():
    simulated(state := State(), lambda now: 0.05, until=40)
    assert 55 < simulated(state, lambda now: 0.05)[0] <= 60


def test_a_rollback_does_not_spend_the_budget_twice(tmp_path, monkeypatch):
    spent, after_step = [], BudgetPace.after_step

    def noting(self, state, now):
        after_step(self, state, now)
        spent.append(state.spent - now)

    monkeypatch.setattr(BudgetPace, "after_step", noting)
    stopped(faulty_keys(tmp_path, "spike", budget="1m", **{"train.steps": None, "guard.patience": 3}), 25)
    assert events(tmp_path / "run", "rollback") and set(spent) == {0}


@pytest.mark.parametrize("stream", [False, True])
def test_tiny_data_is_not_repeated_for_ever(tiny, stream):
    run = kilnlm.train(
        tiny | {"train.steps": None, "budget": "1h", "data.max_rows": 10, "data.stream": stream}
    )
    assert 39 < run.metrics["epochs"] <= 40
    assert "export: best" in (run.out / "config.yaml").read_text()
