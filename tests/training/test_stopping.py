import os
import pty
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from faulty import faulty_keys
from running import (
    COMMAND,
    losses,
    options,
    started,
    stopped,
    wait_for_step,
)

import kilnlm
from kilnlm.runs.checkpoints import list_checkpoints
from kilnlm.runs.folder import RunFolder


@pytest.mark.parametrize(("name", "devices"), [("SIGINT", 2), ("SIGTERM", 1), ("SIGUSR1", 1)])
def test_a_signal_saves_and_stops(tiny, name, devices):
    with started("train", *options(tiny | {"train.steps": 10**5, "devices": devices})) as process:
        wait_for_step(tiny["out"], 3, process)
        process.send_signal(getattr(signal, name))
        said = process.communicate(timeout=60)[1]
    assert process.returncode == 75 and f"kilnlm resume {tiny['out']}" in said and "Traceback" not in said
    assert_saved(tiny["out"])


def test_a_second_ctrl_c_stops_at_once(tmp_path):
    keys = faulty_keys(tmp_path, "hang")
    with started("train", *options(keys)) as process:
        wait_for_step(keys["out"], 13, process)
        time.sleep(0.3)
        for _ in range(2):
            process.send_signal(signal.SIGINT)
            time.sleep(0.2)
        said = process.communicate(timeout=60)[1]
    assert process.returncode == 130 and "Traceback" not in said


@pytest.mark.parametrize("trouble", ["dead", "stuck"])
def test_a_lost_rank_ends_the_job_with_a_message(tiny, trouble):
    with started(
        "train", *options(tiny | {"train.steps": 10**5, "devices": 2, "train.timeout": "8s"})
    ) as process:
        wait_for_step(tiny["out"], 3, process)
        ranks = psutil.Process(process.pid).children()
        ranks[1].kill() if trouble == "dead" else ranks[1].suspend()
        said = process.communicate(timeout=60)[1]
    assert process.returncode == 1 and "Traceback" not in said
    assert ("was killed by SIGKILL" if trouble == "dead" else "gave no answer for 8s") in said
    assert not any(rank.is_running() for rank in ranks)


def assert_saved(out):
    (last,) = list_checkpoints(Path(out, "checkpoints"))
    assert last.step == len(losses(out)) and not last.find_damage()


@pytest.mark.parametrize(("name", "devices"), [("SIGINT", 1), ("SIGTERM", 2), ("SIGQUIT", 1)])
def test_a_signal_to_a_pipeline_saves_though_the_reader_is_gone(tiny, name, devices):
    words = [*COMMAND, "train", *options(tiny | {"train.steps": 10**5, "devices": devices})]

    def default_signals():
        for number in (signal.SIGINT, signal.SIGQUIT):  # a shell ignores them in a background job
            signal.signal(number, signal.SIG_DFL)

    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(words, **pipes, process_group=0, preexec_fn=default_signals) as process:
        wait_for_step(tiny["out"], 3, process)
        process.stdout.close()  # `tee` is in the same group, and the signal ends it first
        os.killpg(process.pid, getattr(signal, name))
        assert process.wait(60) == 75
    assert_saved(tiny["out"])


def test_closing_the_terminal_saves_and_stops(tiny):
    ours, theirs = pty.openpty()
    words = [*COMMAND, "train", *options(tiny | {"train.steps": 10**5})]

    def take_terminal():
        signal.signal(signal.SIGHUP, signal.SIG_DFL)
        os.login_tty(theirs)

    with subprocess.Popen(words, preexec_fn=take_terminal, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(theirs)
        shown = b""
        while b"loss" not in shown:  # the progress bar is up
            shown += os.read(ours, 4096)
        os.close(ours)
        assert process.wait(60) == 75
    assert_saved(tiny["out"])


@pytest.mark.parametrize("redirection", ["2>&1 | true", ">&- 2>&- <&-"])
def test_lost_output_never_ends_a_run(tiny, redirection):
    script = f"set -o pipefail; {shlex.join([*COMMAND, 'train', *options(tiny)])} {redirection}"
    assert subprocess.run(["bash", "-c", script], timeout=120).returncode == 0
    assert len(losses(tiny["out"])) == 12 and Path(tiny["out"], "report.html").exists()


def test_torchrun_does_not_undo_a_deliberate_stop(tiny):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--max-restarts", "1", "--nproc-per-node", "1"]
    loopback = ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
    words = [*torchrun, *loopback, "-m", "kilnlm", "train", *options(tiny | {"train.stop_at_step": 3})]
    ended = subprocess.run(words, capture_output=True, text=True, timeout=240)
    assert ended.returncode != 0 and ended.stderr.count("Stopped after step 3") == 2
    assert_saved(tiny["out"])
    assert len(losses(tiny["out"])) == 3


@pytest.mark.parametrize(("reason", "launch"), [("SIGTERM", "this"), ("the time limit", "an earlier")])
def test_torchrun_resumes_after_a_preemption_and_in_a_new_launch(tiny, monkeypatch, reason, launch):
    stopped(tiny, 3)
    RunFolder(tiny["out"]).log_event("stop", 3, reason=reason, launches=[launch])
    monkeypatch.setenv("TORCHELASTIC_ERROR_FILE", "/logs/this/attempt_1/0/error.json")
    assert kilnlm.train(tiny).metrics["step"] == 12
