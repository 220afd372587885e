"""`make test-gpu` and `make bench-gpu` work, as far as that shows without a GPU."""

import importlib
import json
import sys
import time
from pathlib import Path

import pytest
import torch
from running import rows

ROOT = Path(__file__).parents[1]
WAYWARD_TESTS = """
import os

def test_fails():
    assert False

def test_crashes():
    os._exit(139)

def test_passes(record_property):
    record_property("figure", 3)
"""


@pytest.fixture
def scripts(monkeypatch, tmp_path):
    for folder in ("benchmarks", "tests/gpu"):
        monkeypatch.syspath_prepend(ROOT / folder)
    monkeypatch.setenv("KILNLM_FIGURES", str(tmp_path))
    monkeypatch.delitem(sys.modules, "gpu", raising=False)  # pytest may have given tests/gpu this name
    return importlib.import_module


def test_the_tests_go_on_after_a_crash(scripts, tmp_path, monkeypatch):
    supervise = scripts("supervise")
    (tmp_path / "conftest.py").write_bytes((ROOT / "tests/gpu/conftest.py").read_bytes())
    (tmp_path / "test_it.py").write_text(WAYWARD_TESTS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    assert supervise.supervise([], tmp_path / "results") == 1
    assert list(supervise.outcomes(tmp_path / "results").values()) == ["failed", "cut short", "passed"]
    assert rows(tmp_path / "results")[-1]["figure"] == 3


def test_the_benchmark_goes_on_after_a_case_that_fails(scripts, tmp_path, monkeypatch, capsys):
    gpu = scripts("gpu")
    monkeypatch.setattr(gpu, "OUT", tmp_path)
    monkeypatch.setitem(gpu.TINY, "budget", {"train.seq_len": -1})
    assert gpu.main(["budget", "bit-1b", "--tiny"]) == 1
    figures = {row["part"]: row for row in rows(tmp_path / "bench-gpu.jsonl") if row["case"] != "target"}
    assert "status 2" in figures["budget"]["error"] and figures["bit-1b"]["resumed"]
    assert "trained, saved and resumed" in capsys.readouterr().out


def test_the_benchmark_keeps_its_deadline(scripts, tmp_path):
    bench = scripts("gpu").Bench(tmp_path, deadline=time.monotonic())
    with bench.start("-S", "-c", "import time; time.sleep(600)") as process:
        assert bench.wait(process) == "out of time"


@pytest.mark.parametrize("part", ["arc-100m", "pmnet-copy"])
def test_each_case_gives_the_figures_that_its_targets_need(scripts, tmp_path, part):
    gpu, gpu_cases = scripts("gpu"), scripts("gpu_cases")
    found = {}
    for case in gpu.PARTS[part]:
        folder = tmp_path / case
        folder.mkdir()
        keys = gpu_cases.offline_keys(part, gpu.TINY[part] | {"train.device": "cpu"}, folder)
        ready, *figures = gpu_cases.CASES[case](part, keys, folder)
        found[case] = json.loads(json.dumps({key: one[key] for one in figures for key in one}))
        assert ready is None
    torch.compiler.reset()
    assert sum(is_met is not None for _, _, is_met in gpu.judge(part, found)) == 2
