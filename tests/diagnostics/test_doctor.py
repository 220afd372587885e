import getpass
import itertools
import json
import os
import socket
import sys
from contextlib import suppress
from types import SimpleNamespace

import psutil
import pytest
import stand_in
from running import command

from kilnlm.cli.main import run
from kilnlm.diagnostics import supervisor
from kilnlm.diagnostics.outcome import CHECKS
from kilnlm.diagnostics.redaction import redact

# Every process that starts with this as its sitecustomize.py has checks that need no torch, and some that go wrong.
WAYWARD_CHECKS = """
import os, socket, subprocess, sys, time, types
from pathlib import Path
from kilnlm.diagnostics.outcome import CHECKS, Outcome

def crash(*_):
    print("Segmentation fault in", Path.home() / "libcuda.so", flush=True)
    os.kill(os.getpid(), 9)

def hang(*_):
    child = subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(600)"])
    Path(__file__).with_name(f"{os.getpid()}-{child.pid}.pids").touch()
    time.sleep(600)

def raise_for_good(*_):
    checks["fast_path"] = checks["speed"] = raise_for_good
    raise RuntimeError(f"{socket.gethostname()} refused {os.environ['A_TOKEN']}: out of memory")

def take_the_gpu(*_):
    checks["collectives"] = crash
    return Outcome(True, "Fine.")

checks = dict.fromkeys(CHECKS, lambda *_: Outcome(True, "Fine.", figures={"tokens_per_second": 1.0}))
checks |= {"device": crash, "kernels": hang, "compiler": raise_for_good, "collectives": lambda *_: Outcome(None, "")}
checks["resume"] = take_the_gpu
module = types.SimpleNamespace(MACHINE_CHECKS=checks, Examination=slice)
sys.modules["kilnlm.diagnostics.machine_checks"] = module
"""


def examine(folder, names, fault=None):
    """The worker's part, in this process."""
    import torch
    from unreliable import FAULTS

    from kilnlm.diagnostics import training_checks, worker
    from kilnlm.reporting import page
    from kilnlm.runtime.accelerators import precision_trial, rating

    folder.mkdir()
    small = training_checks._llama(width=64, layers=1, vocab_size=256, seq_len=32, batch_size=2)
    with pytest.MonkeyPatch.context() as patch:
        compile = torch.compile
        patch.setattr(torch, "compile", lambda function, **options: compile(function, backend="eager"))
        patch.setattr(rating, "_MAX_SIDE", 256)
        patch.setattr(rating, "_TIMING_SECONDS", 0)
        patch.setattr(precision_trial, "_MAX_WIDTH", 64)
        patch.setattr(precision_trial, "_MAX_SEQ_LEN", 16)
        patch.setattr(page, "draw_curves", lambda histories: b"")
        patch.setattr(training_checks, "TIMED_MODELS", {"cuda": small, "mps": small})
        patch.setattr(training_checks, "_TIMING_SECONDS", 0.01)
        patch.setattr(training_checks, "missing_compile_tool", lambda device: None)
        if fault:
            patch.setattr(*FAULTS[fault])
        worker.run(folder, names, [])
    return {name: json.loads((folder / f"{name}.json").read_text())["outcome"] for name in names}


def passed(outcomes):
    return {name: outcome["passed"] for name, outcome in outcomes.items()}


def test_a_machine_without_a_compiler_or_a_writable_cache_is_told_so_and_still_timed(tmp_path):
    (tmp_path / "file").touch()
    for name in ("tmp", "cwd"):
        (tmp_path / name).mkdir()
    faults = {"CC": "no-such-compiler", "KILNLM_CACHE": str(tmp_path / "file/cache")}
    as_a_rank = {"RANK": "0", "WORLD_SIZE": "2", "TMPDIR": str(tmp_path / "tmp"), "CUDA_VISIBLE_DEVICES": ""}
    done = command("doctor", "--json", env=faults | as_a_rank, cwd=tmp_path / "cwd")
    result = json.loads(done.stdout)
    assert done.returncode == 1 and "failed: caches, kernels." in done.stderr
    passing = ["libraries", "device", "precisions", "fast_path", "resume", "speed"]
    assert result["checks"] == dict.fromkeys(passing, True) | {"caches": False, "kernels": False}
    assert (
        "Install a C compiler" in result["fixes"]["kernels"] and "KILNLM_CACHE" in result["fixes"]["caches"]
    )
    assert result["device"] == "cpu" and result["tokens_per_second"] > 0 and result["mfu"] > 0
    assert [*(tmp_path / "tmp").iterdir(), *(tmp_path / "cwd").iterdir()] == []


def test_checks_that_crash_hang_or_raise_do_not_stop_the_others(tmp_path, monkeypatch, capsys):
    (tmp_path / "sitecustomize.py").write_text(WAYWARD_CHECKS)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), *sys.path]))
    monkeypatch.setenv("A_TOKEN", "open-sesame")
    ticks = itertools.count()

    def hanging_pids():
        return [int(pid) for file in tmp_path.glob("*.pids") for pid in file.stem.split("-")]

    def clock():
        """It runs only while the worker hangs."""
        pids = hanging_pids()
        return 100 * next(ticks) if pids and psutil.pid_exists(pids[0]) else 0

    monkeypatch.setattr(supervisor, "time", SimpleNamespace(monotonic=clock, sleep=supervisor.time.sleep))
    assert run(["doctor"]) == 1
    text = capsys.readouterr().out
    marks = {line.split()[1]: line.split()[0] for line in text.splitlines()[2:] if line[0] != " "}
    failed = dict.fromkeys(["device", "kernels", "compiler"], "FAILED")
    assert marks == dict.fromkeys(CHECKS, "ok") | failed | {"collectives": "n/a"}
    assert (
        text.count("Fix: ") == 3 and "gave no answer" in text and "Segmentation fault in ~/libcuda.so" in text
    )
    assert "<host> refused <secret>" in text and "Fix: Stop the other programs" in text
    with suppress(psutil.NoSuchProcess):
        child = psutil.Process(hanging_pids()[1])
        assert child.status() == psutil.STATUS_ZOMBIE or child.wait(30) is None


def test_nothing_private_is_left_in_a_message(monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada")
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    monkeypatch.setattr(socket, "gethostname", lambda: "gpu07.lab.example")
    text = (
        f"/home/ada/x /tmp/torchinductor_ada adamw gpu07:12 10.0.0.7 hf_{'a' * 30} https://me:pw@example.org"
    )
    assert redact(text) == (
        "~/x /tmp/torchinductor_<user> adamw <host>:12 <address> <secret> https://<secret>@example.org"
    )


def test_a_sound_gpu_passes_and_a_broken_kernel_does_not(tmp_path):
    with stand_in.Process(stand_in.H100) as h100:
        outcomes, _ = h100.run(examine, tmp_path / "sound", list(CHECKS))
        broken, _ = h100.run(examine, tmp_path / "broken", ["fast_path"], "exception")
    assert passed(outcomes) == dict.fromkeys(CHECKS, True) | {"collectives": None}, outcomes
    assert all(word in outcomes["fast_path"]["detail"] for word in ("bf16", "CUDA graph", "compiled"))
    assert "flash" in outcomes["kernels"]["detail"] and outcomes["speed"]["figures"]["mfu"] > 0
    assert passed(broken) == {"fast_path": False} and "no kernel image" in broken["fast_path"]["detail"]


def test_what_a_mac_lacks_is_no_failure(tmp_path):
    expected = {"device": True, "precisions": True, "kernels": None, "compiler": None, "speed": True}
    outcomes, _ = stand_in.run(stand_in.MAC, examine, tmp_path / "mac", list(expected))
    assert passed(outcomes) == expected, outcomes


def test_real_ranks_exchange_tensors(tmp_path):
    from kilnlm.diagnostics.collectives import check_ranks

    outcome = check_ranks("cpu", 2, tmp_path)
    assert outcome.passed and outcome.detail.startswith("2 ranks agree")
