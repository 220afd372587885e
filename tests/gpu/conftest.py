"""Tests for real hardware. Under `supervise.py`, each one's outcome and figures go to a file as it ends."""

import faulthandler
import json
import os
import sys
from pathlib import Path

import pytest
import torch

RESULTS = os.environ.get("KILNLM_TEST_RESULTS")
TEST_TIMEOUT_SECONDS = 200
DEVICE = "cuda" if torch.cuda.is_available() else "mps" if torch.backends.mps.is_available() else None


@pytest.fixture
def device():
    if DEVICE is None:
        pytest.skip("there is no CUDA or MPS device")
    return DEVICE


@pytest.fixture
def on_device(tiny, device):
    """A tiny run whose heads are wide enough for the kernels of a real one."""
    heads = {"model.hidden_size": 128, "model.num_attention_heads": 2, "model.num_key_value_heads": 1}
    return tiny | heads | {"train.device": device, "devices": 1}


@pytest.fixture
def cuda(device):
    if device != "cuda":
        pytest.skip("there is no CUDA device")
    return torch.device("cuda", 0)


def write(row):
    with Path(RESULTS).open("a") as file:
        print(json.dumps(row), file=file)


def device_works():
    try:
        return DEVICE is None or torch.ones(1, device=DEVICE).item() == 1
    except RuntimeError:
        return False


def pytest_collection_modifyitems(items):
    if RESULTS:
        begun = {json.loads(line)["test"] for line in Path(RESULTS).read_text().splitlines()}
        items[:] = [item for item in items if item.nodeid not in begun]


def pytest_runtest_logstart(nodeid):
    if RESULTS:
        write({"test": nodeid, "outcome": "begun"})
        faulthandler.dump_traceback_later(TEST_TIMEOUT_SECONDS, exit=True, file=sys.__stderr__)


def pytest_runtest_logreport(report):
    if RESULTS and (report.when == "call" or not report.passed):
        row = {"test": report.nodeid, "outcome": report.outcome, "seconds": round(report.duration, 1)}
        write(row | dict(report.user_properties) | ({} if report.passed else {"why": report.longreprtext}))


def pytest_runtest_logfinish():
    if RESULTS and not device_works():
        pytest.exit("After such an error the device runs nothing more in this process.")
