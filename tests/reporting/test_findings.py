import re

import pytest

import kilnlm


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
