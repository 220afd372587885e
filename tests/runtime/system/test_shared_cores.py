import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

from kilnlm.runtime.system import shared_cores

pytestmark = pytest.mark.skipif(
    not Path("/proc/self/schedstat").exists(), reason="the kernel does not count the time that threads wait"
)

SLEEPS = """
import resource, torch
from kilnlm.runtime.system.shared_cores import without_spinning

def sleeps():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw
    for _ in range(100):
        large.add_(1)
        sum(range(5000))  # meanwhile the other thread waits
    return resource.getrusage(resource.RUSAGE_SELF).ru_nvcsw - before

torch.set_num_threads(2)
large = torch.zeros(10**5)
usual = sleeps()
with without_spinning(2):
    print(usual, sleeps())
"""


def test_an_idle_team_makes_waiting_threads_sleep():
    if len(os.sched_getaffinity(0)) < 2:
        pytest.skip("two threads never spin on one core")
    printed = subprocess.run([sys.executable, "-c", SLEEPS], capture_output=True, check=True).stdout
    usual, without_spinning = map(int, printed.split())
    assert usual < 50 < without_spinning


def test_the_team_is_kept_only_while_threads_wait_for_a_core(monkeypatch):
    def has_team_soon(expected):
        deadline = time.monotonic() + 20
        while any(thread.name == "kilnlm-idle-team" for thread in threading.enumerate()) != expected:
            assert time.monotonic() < deadline
            time.sleep(0.002)

    def seconds_waited():
        waited["1"] += waited_each_time
        return dict(waited)

    assert str(threading.get_native_id()) in shared_cores._seconds_waited()
    waited, waited_each_time = {"1": 0}, 1
    monkeypatch.setattr(shared_cores, "_seconds_waited", seconds_waited)
    monkeypatch.setattr(shared_cores, "_WATCH_SECONDS", 0.002)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    with shared_cores.sharing_cores():
        has_team_soon(True)
        waited_each_time = 0
        has_team_soon(False)
        waited_each_time = 1
        has_team_soon(True)
    has_team_soon(False)
