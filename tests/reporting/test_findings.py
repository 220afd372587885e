import json
import random
import re

import pytest
from running import without_shape

import kilnlm
from kilnlm.reporting.findings import warn_about_outcome
from kilnlm.runs.folder import RunFolder


def warnings_of(run):
    return re.findall('<p class="warning">(.*?)</p>', kilnlm.report(run).read_text())


def rising_validation_loss(step):
    return {"val_loss": 2 + abs(step - 30) / 50} if step % 10 == 0 else {}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        (rising_validation_loss, "overfitting: its validation loss was lowest at step 30"),
        (lambda step: {"loss": 9} if step > 80 else {}, "diverged"),
        (lambda step: {"loss": None} if step > 80 else {}, "not a number"),
        (lambda step: {"waited_seconds": step / 2}, "waiting on data"),
    ],
)
def test_trouble_in_the_metrics_is_named(run_with_logs, changes, expected):
    (warning,) = warnings_of(run_with_logs(changes))
    assert expected in warning


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        (["rollback", "rollback"], "rolled back 2 time"),
        (["rollback", "gave_up"], "The run stopped"),
        (["skip", "skip"], "2 of 100 steps were skipped"),
    ],
)
def test_trouble_in_the_events_is_named(run_with_logs, events, expected):
    (warning,) = warnings_of(run_with_logs(events=[{"event": event, "step": 1} for event in events]))
    assert expected in warning


@pytest.mark.parametrize(
    "changes",
    [
        lambda step: {"loss": 9} if step == 99 else {},
        lambda step: rising_validation_loss(step) | {"loss": 2},
        lambda step: {"waited_seconds": step / 20},
    ],
    ids=["one spike", "the training loss is level", "a little waiting"],
)
def test_a_healthy_run_gets_no_warning(run_with_logs, changes):
    assert warnings_of(run_with_logs(changes, events=[{"event": "skip", "step": 1}])) == []


@pytest.mark.parametrize("steps", [9, 30, 100])
@pytest.mark.parametrize("has_validation", [False, True])
def test_batches_of_easy_and_hard_sources_are_no_divergence(run_with_logs, steps, has_validation):
    def mixed(step):
        is_hard = step > steps - 3 or random.Random(step).random() < 0.4
        validation = {"val_loss": 2 + 1 / step} if has_validation and step % 3 == 0 else {}
        return {"loss": 4.2 if is_hard else 0.1} | validation

    assert warnings_of(run_with_logs(mixed, steps=steps)) == []


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        (lambda step: {"loss": 2 + step / 100}, "has diverged: its validation loss was lowest at step 30"),
        (lambda step: {"epochs": step / 200}, "the later training data is unlike the validation data"),
    ],
)
def test_a_validation_loss_far_above_its_best_is_named(run_with_logs, changes, expected):
    (warning,) = warnings_of(run_with_logs(lambda step: rising_validation_loss(step) | changes(step)))
    assert expected in warning


def test_a_fine_tune_that_is_still_above_a_uniform_guess_has_not_diverged(run_with_logs):
    probes = [{"event": "probe", "step": 0, "loss": 10}, {"event": "probe", "step": 100, "loss": 6}]
    (warning,) = warnings_of(run_with_logs(lambda step: {"loss": 10 - step / 25}, events=probes))
    assert "Train for longer" in warning


def test_a_loss_that_has_not_fallen_yet_is_no_failure_early_in_a_run(run_with_logs):
    assert warnings_of(run_with_logs(lambda step: {"loss": 5.7}, steps=20)) == []


@pytest.mark.parametrize(
    "keys",
    [
        {"optim.lr": 1e6, "train.steps": 40},
        {"optim.lr": 1e-12},
        {"optim.lr": 1e-7, "optim.adam_lr": 1e-7},
        {"optim.name": "adamw", "optim.lr": 1e-4},
        {"optim.name": "adamw", "optim.lr": 10, "guard.spike": 0},
    ],
    ids=str,
)
def test_a_run_that_has_learnt_nothing_says_so(tiny, capsys, keys):
    run = kilnlm.train(tiny | keys)
    assert re.search("Warning: .* learnt nothing", capsys.readouterr().err)
    assert "learnt nothing" in warnings_of(run.out)[0]


def test_a_healthy_run_ends_without_a_warning(tiny, capsys):
    kilnlm.train(tiny)
    assert "Warning" not in capsys.readouterr().err


@pytest.mark.parametrize("val_fraction", [0, 0.1])
@pytest.mark.parametrize(("lr", "is_worse"), [(1e-4, False), (0.1, True)])
def test_a_fine_tune_is_compared_with_its_start(tiny, trained, capsys, val_fraction, lr, is_worse):
    keys = {"model.init_from": str(trained), "tokenizer": None, "data.val_fraction": val_fraction}
    run = kilnlm.train(without_shape(tiny) | keys | {"optim.name": "adamw", "optim.lr": lr, "guard.spike": 0})
    assert ("worse than the model that it started from" in capsys.readouterr().err) == is_worse
    assert bool(warnings_of(run.out)) == is_worse


def test_notices_are_shown_as_text_and_warnings_are_repeated(run_with_logs, capsys):
    run = run_with_logs()
    notices = [{"level": "warning", "text": "<b>all</b> \x1b[2J"}, {"level": "note", "text": "<i>some</i>"}]
    record = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(record | {"notices": notices}, indent=2))
    assert warnings_of(run) == ["&lt;b&gt;all&lt;/b&gt; \\x1b[2J"]
    assert '<p class="note">&lt;i&gt;some&lt;/i&gt;</p>' in (run / "report.html").read_text()
    capsys.readouterr()
    warn_about_outcome(RunFolder(run))
    assert capsys.readouterr().err == "Warning: <b>all</b> \\x1b[2J\n"
