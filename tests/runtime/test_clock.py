import time

from kilnlm.runtime import clock


def test_a_rank_counts_from_the_start_of_its_launcher(monkeypatch):
    monkeypatch.setattr(clock, "_started", clock.started())
    monkeypatch.setenv(clock.STARTED_VARIABLE, str(time.time() - 1000))
    clock.start()
    assert clock.elapsed() >= 1000
    monkeypatch.delenv(clock.STARTED_VARIABLE)
    clock.start()
    assert clock.elapsed() < 1000
