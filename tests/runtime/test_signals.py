import signal
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from kilnlm.runtime.signals import stop_requests


def test_a_signal_is_a_request_until_ctrl_c_follows_and_the_old_handlers_return(capfd, monkeypatch):
    clock = Mock(return_value=0)
    monkeypatch.setattr("kilnlm.runtime.signals.time", SimpleNamespace(monotonic=clock))
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
    before = [signal.getsignal(number) for number in numbers]
    with stop_requests() as request:
        assert request.reason is None
        # A handler is called in place of raising the signal, which would end the tests if none were set.
        signal.getsignal(signal.SIGUSR1)(signal.SIGUSR1, None)
        signal.getsignal(signal.SIGTERM)(signal.SIGTERM, None)
        signal.getsignal(signal.SIGINT)(signal.SIGINT, None)  # the same keypress, passed on by a wrapper
        assert request.reason == "SIGUSR1"
        clock.return_value += 1
        with pytest.raises(KeyboardInterrupt):
            signal.getsignal(signal.SIGINT)(signal.SIGINT, None)
    assert [signal.getsignal(number) for number in numbers] == before
    assert capfd.readouterr().err.count("Saving after this step") == 1


def test_a_run_may_start_outside_the_main_thread():
    def enter():
        with stop_requests() as request:
            return request.reason

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(enter).result() is None


def test_a_hangup_stays_ignored_under_nohup():
    previous = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        with stop_requests():
            assert signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    finally:
        signal.signal(signal.SIGHUP, previous)
