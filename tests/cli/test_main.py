import errno
import os
import subprocess
import sys

import pytest
from running import COMMAND

import kilnlm
from kilnlm.cli.main import run


def test_help_and_listings_do_not_import_torch():
    code = (
        "import sys; from kilnlm.cli.main import run\n"
        "for words in (['--help'], ['train', '--help'], ['recipes'], ['keys']):\n"
        "    try: run(words)\n"
        "    except SystemExit: pass\n"
        "assert 'torch' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "apex-350m" in done.stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["trian"], "Did you mean train"),
        (["train"], "no training data"),
        (["train", "--data", "absent.txt"], "absent.txt"),
        (["train", "nanomnd"], "Did you mean nanomind"),
        (["train", "--train.stepz", "1"], "Did you mean train.steps"),
        (["train", "--from", "absent", "--out", "x"], "no run or checkpoint"),
        (["resume", "absent"], "not a run"),
        (["resume", "--train.steps", "1", "run"], "Put RUN before"),
        (["generate", "./absent"], "does not exist"),
        (["generate", "x", "--promt", "a"], "Did you mean --prompt"),
        (["export", "x"], "--to"),
        (["eval", "--data", "a.txt", "run"], "Put MODEL before"),
        (["eval", "--seq_len=8", "./absent", "--data", "a.txt"], "does not exist"),
        (["eval", "x", "--tasks", "piqa", "--data", "a.txt"], "no use for --data"),
        (["eval", "x", "--tasks", "piqa", "--seq-len", "8"], "no use for --seq-len"),
        (["report", "absent"], "not a run"),
        (["recipes", "apex"], "Did you mean apex-350m"),
        (["plan", "apex-350m", "--gpu", "H10"], "Did you mean H100"),
    ],
)
def test_a_mistake_gives_status_2_and_leaves_nothing(words, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run(words) == 2
    said = capsys.readouterr()
    assert message in said.err and not said.out
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    ("error", "status", "message"),
    [
        (kilnlm.KilnError("It broke."), 1, "Error: It broke."),
        (kilnlm.Stopped("Saved."), 75, "Saved."),
        (OSError(errno.ENOSPC, "No space left", "a/file"), 1, "Error: No space left (a/file). "),
        (KeyboardInterrupt(), 130, "Interrupted. "),
    ],
)
def test_a_failure_is_one_line_and_an_exit_status(error, status, message, capsys, monkeypatch):
    def fail():
        raise error

    monkeypatch.setitem(vars(kilnlm), "recipes", fail)
    assert run(["recipes"]) == status
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(message)


def test_a_reader_that_has_gone_is_no_error():
    read_end, write_end = os.pipe()
    os.close(read_end)
    done = subprocess.run([*COMMAND, "recipes"], stdout=write_end, stderr=subprocess.PIPE)
    os.close(write_end)
    assert (done.returncode, done.stderr) == (141, b"")
