from pathlib import Path

import pytest
from running import chosen, rows, stopped

import kilnlm
from kilnlm.planning.estimates.speed import Speed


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
    with pytest.raises(kilnlm.Stopped):
        kilnlm.train(keys | {"train.stop_at_step": 2}, verbose=True)
    said = capsys.readouterr().err
    derived = (
        "model.hidden_size",
        "train.seq_len",
        "train.batch_size",
        "optim.lr",
        "optim.weight_decay",
    )
    assert all(f"  {key} = " in said for key in derived) and "num_hidden_layers" not in said
    run = kilnlm.train(keys)
    log = rows(run.out / "metrics.jsonl")
    assert [row["step"] for row in log] == list(range(1, len(log) + 1))
    assert log[-1]["lr"] < log[0]["lr"] / 2
    assert len(kilnlm.load(run.out).blocks()) == 1


def test_a_corpus_too_large_to_tokenize_in_time_is_streamed(tiny, monkeypatch):
    monkeypatch.setattr("kilnlm.planning.rules.budget.TOKENIZED_BYTES_PER_SECOND", 10)
    monkeypatch.setattr("kilnlm.planning.rules.budget.Budget.rough_tokens", lambda self, draft: 100)
    stopped(tiny | {"train.steps": None, "budget": "1m"}, 1)
    assert "stream: true" in Path(tiny["out"], "config.yaml").read_text()


def test_more_time_buys_a_wider_model():
    def width(budget):
        return chosen(gpu="T4", budget=budget, tokenizer="bytes")["model.hidden_size"]

    assert width("1m") < width("1h") < width("2d")


def test_time_that_epochs_would_waste_goes_into_width(corpus, monkeypatch):
    monkeypatch.setattr("kilnlm.planning.resolve.measure_speed", lambda *_: Speed(1e10, on_cpu=True))
    keys = {"budget": "2m", "tokenizer": "bytes", "gpu": "T4"}
    assert chosen(**keys)["model.hidden_size"] < chosen(data=corpus, **keys)["model.hidden_size"]


def test_a_budget_that_the_start_has_used_up_is_refused(tiny, monkeypatch):
    monkeypatch.setattr("kilnlm.runtime.clock.start", lambda: None)
    monkeypatch.setattr("kilnlm.runtime.clock._started", 0)
    with pytest.raises(kilnlm.UserError, match="more than the budget of 1m"):
        kilnlm.train(tiny | {"train.steps": None, "budget": "1m"})


def test_five_minutes_on_an_h100_buy_a_width_that_keeps_it_busy():
    assert chosen(gpu="H100", budget="5m", **{"model.vocab_size": 32_768})["model.hidden_size"] == 512
