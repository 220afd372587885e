import math
from itertools import pairwise

import pytest
from faulty import faulty_keys
from running import events, resolved_optim, rows, stopped

import kilnlm
from kilnlm.planning.estimates.speed import Speed
from kilnlm.runtime import notices
from kilnlm.training.budget_pace import BudgetPace
from kilnlm.training.engine import Engine
from kilnlm.training.optim.optimizer import Optimizer
from kilnlm.training.optim.schedules import lr_factor
from kilnlm.training.state import State


class Endless:
    sequences_per_epoch = 10**9


def simulated(
    state, seconds_per_step, until=math.inf, evaluation=lambda step: 1, eval_every=200, expected_steps=5000
):
    """One command of a 100 s run, on a made-up clock: 4 s to start, 1 s an evaluation and 2 s to close."""
    optim, now, factors = resolved_optim(warmup_steps=0), 4.0, []
    pace = BudgetPace(
        state,
        Endless(),
        budget="100s",
        max_epochs=40,
        batch_size=4,
        expected_steps=expected_steps,
        eval_every=eval_every,
        validation_sequences=12,
        shutdown_seconds=2,
        on_replan=lambda state: None,
    )
    while state.progress < 1 and now < until:
        progress = pace.next_step(state).progress
        assert progress > state.progress
        factors.append(lr_factor(optim, state.step, state.progress, progress))
        seconds = seconds_per_step(now)
        now += seconds
        state.seconds += seconds
        state.step, state.progress = state.step + 1, progress
        pace.after_step(state, now)
        if state.step % eval_every == 0 or state.progress >= 1:
            pace.before_evaluation()
            now += evaluation(state.step)
    return now + 2, factors


@pytest.mark.parametrize(
    "seconds_per_step",
    [
        lambda now: 0.05,
        lambda now: 0.05 if now < 50 else 0.4,
        lambda now: 0.1 if now < 80 else 0.02,
        lambda now: 1.5,
        lambda now: 1 if now < 80 else 0.05,
        lambda now: 0.05 if now < 50 else 1,
    ],
    ids=["steady", "slowing", "quickening", "long steps", "20 times faster", "20 times slower"],
)
def test_the_run_ends_on_time_with_its_schedule_complete(seconds_per_step):
    ended, factors = simulated(State(), seconds_per_step)
    assert 95 < ended <= 100
    assert factors == sorted(factors, reverse=True) and factors[-1] < 0.03


@pytest.mark.parametrize("paused_steps", [[0], [1], [2], [30], [199], [200], [201], [900], [30, 90]], ids=str)
def test_after_a_pause_the_time_that_is_left_is_used(paused_steps):
    """A save falls between two steps, so a pause in it is one in the next step."""
    state = State()
    ended, factors = simulated(state, lambda now: 0.05 + 20 * (state.step in paused_steps))
    assert 95 < ended <= 100 and state.step > 0.95 * (92 - 20 * len(paused_steps)) / 0.055
    assert max(before - after for before, after in pairwise(factors)) < 0.02
    assert not notices.collected()


def test_a_pause_in_an_evaluation_is_not_expected_again():
    ended, _ = simulated(State(), lambda now: 0.05, evaluation=lambda step: 0.5 + 25 * (step == 800))
    assert 95 < ended <= 100


def test_waits_that_recur_are_planned_for():
    state = State()
    ended, factors = simulated(state, lambda now: 1.05 if state.step % 20 == 0 else 0.05)
    assert 95 < ended <= 100
    assert factors[len(factors) * 6 // 10] == pytest.approx(0.5, abs=0.1)  # half of the decay is done


@pytest.mark.parametrize("options", [{"eval_every": 1}, {"expected_steps": 10}], ids=str)
def test_a_first_plan_that_is_far_out_is_corrected(options):
    assert 95 < simulated(State(), lambda now: 0.02, **options)[0] <= 100


def test_steps_far_longer_than_expected_are_no_pause():
    assert simulated(State(), lambda now: 30)[0] <= 100


def test_a_sleep_past_the_end_of_the_budget_ends_the_run_and_is_told():
    state = State()
    simulated(state, lambda now: 3600 if state.step == 300 else 0.05)
    (notice,) = notices.collected()
    assert state.step == 302 and "A pause of 1h 00m used up the budget" in notice.text


@pytest.fixture
def budget_run(tiny, monkeypatch):
    """Really trains for 100 s of a made-up clock."""

    def run(seconds_per_step, **keys):
        now, forward_backward = [0.0], Engine.forward_backward

        def timed(*arguments, **options):
            now[0] += seconds_per_step(now[0])
            return forward_backward(*arguments, **options)

        monkeypatch.setattr(Engine, "forward_backward", timed)
        monkeypatch.setattr("kilnlm.runtime.clock.elapsed", lambda: now[0])
        monkeypatch.setattr("kilnlm.training.trainer.shutdown_seconds", lambda checkpoint_bytes: 0)
        monkeypatch.setattr("kilnlm.planning.resolve.measure_speed", lambda *_: Speed(2e7, on_cpu=True))
        return kilnlm.train(tiny | {"train.steps": None, "budget": "100s"} | keys)

    return run


@pytest.mark.parametrize(
    "seconds_per_step",
    [lambda now: 2 if now < 92 else 0.1, lambda now: 1 if now < 80 else 8],
    ids=["faster", "slower"],
)
def test_the_ema_spans_its_fraction_of_the_steps_at_any_speed(budget_run, monkeypatch, seconds_per_step):
    weights, update_ema = [], Optimizer.update_ema
    monkeypatch.setattr(
        Optimizer, "update_ema", lambda self, weight: [weights.append(weight), update_ema(self, weight)]
    )
    steps = budget_run(seconds_per_step, **{"optim.average": 0.1}).metrics["step"]
    assert weights[-1] == pytest.approx(1 - math.exp(-1 / (0.1 * steps)), rel=0.05)


@pytest.mark.parametrize("export", [None, "last"])
def test_a_budget_exports_no_model_that_is_worse_than_one_it_scored(budget_run, monkeypatch, capsys, export):
    monkeypatch.setattr(
        Optimizer, "copy_ema_to_weights", lambda self: self.parameters["model.norm.weight"].data.mul_(0.2)
    )
    run = budget_run(lambda now: 3, **{"eval.every": 10, "checkpoint.export": export})
    scored = {row["step"]: row["val_loss"] for row in rows(run.out / "metrics.jsonl") if "val_loss" in row}
    best, last = min(scored, key=scored.get), max(scored)
    assert scored[last] > scored[best] + 0.5
    assert events(run.out, "export")[-1]["step"] == (last if export else best)
    assert ("That step had the lowest validation loss" in capsys.readouterr().err) == (export is None)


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
