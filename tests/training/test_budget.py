from pathlib import Path

import pytest
from faulty import faulty_keys
from running import events, rows, stopped

import kilnlm
from kilnlm import Config
from kilnlm.training.budget_pace import BudgetPace
from kilnlm.training.optim.schedules import lr_factor
from kilnlm.training.state import State


class Endless:
    sequences_per_epoch = 10**9


def simulated(state, seconds_a_step, until=float("inf")):
    """One command of a 100 s run, on a made-up clock: 4 s to start, 1 s an evaluation and 2 s to close."""
    config, now, factors = Config(budget="100s", train={"batch_size": 4}, eval={"every": 200}), 4.0, []
    pace = BudgetPace(
        config, Endless(), state, steps=5000, held_out_rows=12, closing=2, record=lambda **_: None
    )
    while state.progress < 1 and now < until:
        stride = pace.stride(state)
        assert stride.progress > state.progress
        factors.append(lr_factor(config.optim, state.step, state.progress, stride.progress))
        now += seconds_a_step(now)
        state.step, state.progress = state.step + 1, stride.progress
        pace.observe(state, now)
        if state.step % 200 == 0 or state.progress >= 1:
            pace.evaluated()
            now += 1
    return now + 2, factors


@pytest.mark.parametrize(
    "seconds_a_step",
    [
        lambda now: 0.05,
        lambda now: 0.05 if now < 50 else 0.4,
        lambda now: 0.1 if now < 80 else 0.02,
        lambda now: 1.5,
    ],
    ids=["steady", "slowing", "quickening", "long steps"],
)
def test_the_run_ends_on_time_with_its_schedule_complete(seconds_a_step):
    ended, factors = simulated(State(), seconds_a_step)
    assert 95 < ended <= 100
    assert factors == sorted(factors, reverse=True) and factors[-1] < 0.03


def test_a_resume_has_the_time_that_is_left():
    simulated(state := State(), lambda now: 0.05, until=40)
    assert 55 < simulated(state, lambda now: 0.05)[0] <= 60


def test_a_real_run_chooses_all_but_what_is_set_and_resumes(corpus, tmp_path, capsys):
    keys = {
        "data": str(corpus),
        "budget": "10m",
        "data.max_rows": 15,  # so that the epochs run out long before the time
        "tokenizer": "bytes",
        "out": str(tmp_path / "run"),
        "model.num_hidden_layers": 1,
        "log.every": 1,
    }
    stopped(keys, 2)
    said = capsys.readouterr().err
    chosen = (
        "model.hidden_size",
        "train.seq_len",
        "train.batch_size",
        "optim.lr",
        "optim.weight_decay",
    )
    assert all(f"  {key} = " in said for key in chosen) and "num_hidden_layers" not in said
    run = kilnlm.train(keys)
    log = rows(run.out / "metrics.jsonl")
    assert [row["step"] for row in log] == list(range(1, len(log) + 1))
    assert log[-1]["lr"] < log[0]["lr"] / 2
    assert len(kilnlm.load(run.out).blocks()) == 1


def test_a_rollback_does_not_spend_the_budget_twice(tmp_path, monkeypatch):
    spent, observe = [], BudgetPace.observe

    def noting(self, state, now):
        observe(self, state, now)
        spent.append(state.spent - now)

    monkeypatch.setattr(BudgetPace, "observe", noting)
    stopped(faulty_keys(tmp_path, "spike", budget="1m", **{"train.steps": None, "guard.patience": 3}), 25)
    assert events(tmp_path / "run", "rollback") and set(spent) == {0}


def test_a_corpus_too_large_to_tokenise_in_time_is_streamed(tiny, monkeypatch):
    monkeypatch.setattr("kilnlm.planning.budget.TOKENISING_BYTES_A_SECOND", 10)
    monkeypatch.setattr("kilnlm.planning.budget.rough_tokens", lambda choices: 100)
    stopped(tiny | {"train.steps": None, "budget": "1m"}, 1)
    assert "stream: true" in Path(tiny["out"], "config.yaml").read_text()


@pytest.mark.parametrize("stream", [False, True])
def test_tiny_data_is_not_repeated_for_ever(tiny, stream):
    run = kilnlm.train(
        tiny | {"train.steps": None, "budget": "1h", "data.max_rows": 10, "data.stream": stream}
    )
    assert 39 < run.metrics["epochs"] <= 40
    assert "export: best" in (run.out / "config.yaml").read_text()
