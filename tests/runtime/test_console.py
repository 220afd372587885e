from types import SimpleNamespace

import pytest

from kilnlm.runtime import console


def test_numbers_for_people():
    assert [console.format_count(n) for n in (12, 1234567, 999_600, 2e10)] == ["12", "1.23M", "1M", "20B"]
    assert [console.format_bytes(n) for n in (0, 999, 1500, 2e9)] == ["0 B", "999 B", "1.5 kB", "2 GB"]
    durations = [console.format_duration(n) for n in (4.6, 65, 3725, 47 * 3600, 50 * 3600)]
    assert durations == ["5s", "1m 05s", "1h 02m", "47h 00m", "2d 2h"]


@pytest.mark.parametrize(
    ("value", "shown"),
    [
        ([0.9, 0.95], "0.9,0.95"),
        (True, "true"),
        ("bpe:512", "bpe:512"),
        ("a b", "'a b'"),
        ('{"a": 1}', "{...}"),
    ],
)
def test_a_choice_shows_its_value_as_one_would_type_it(value, shown):
    assert " ".join(console.format_choice("key", value, "why").split()) == f"key = {shown} why"


def test_a_notice_cannot_drive_the_terminal(capsys):
    console.say("é\t\x1b[2J\r\u202e\ud800")
    assert capsys.readouterr() == ("", "é\t\\x1b[2J\\r\\u202e\\ud800\n")


def test_a_muted_rank_prints_nothing(capsys):
    console.mute(True)
    try:
        console.warn("unseen")
    finally:
        console.mute(False)
    assert not capsys.readouterr().err


def test_a_log_gets_few_progress_lines_and_a_resumed_task_a_true_eta(capsys, monkeypatch):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(console, "time", clock)
    now = 0
    with console.progress("Training") as show:
        for now in range(16):  # 1% per second, from the half
            show(0.5 + now / 100, f"second {now}")
    assert capsys.readouterr().err.splitlines() == [
        "Training  52%  second 2  48s left",
        "Training  62%  second 12  38s left",
        "Training  65%  second 15  35s left",
    ]
