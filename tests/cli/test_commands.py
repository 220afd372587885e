import json
import os
import pty
import shutil
import subprocess
import sys

import pytest
from running import COMMAND, options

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


def test_a_terminal_gets_a_bar_and_training_a_llama_leaves_transformers_alone(tiny):
    ours, theirs = pty.openpty()
    with subprocess.Popen(
        [sys.executable, "-X", "importtime", *COMMAND[1:], "train", *options(tiny)],
        stderr=theirs,
        stdout=subprocess.PIPE,
        env=os.environ | {"TERM": "xterm", "COLUMNS": "120"},
    ) as process:
        os.close(theirs)
        shown = b""
        with pytest.raises(OSError), open(ours, "rb", buffering=0) as terminal:  # noqa: PTH123
            while piece := terminal.read(1 << 16):
                shown += piece
        assert process.stdout.read().decode() == f"{tiny['out']}/model\n"
    assert process.returncode == 0
    assert all(part in shown for part in (b"\x1b[", b"step 12/12", b"tokens/s"))
    assert b" transformers" not in shown and b" torch._dynamo" not in shown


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
        (["generate", "./absent"], "does not exist"),
        (["generate", "x", "--promt", "a"], "Did you mean --prompt"),
        (["export", "x"], "--to"),
        (["eval", "--data", "a.txt", "run"], "Put MODEL before"),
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


def test_results_go_to_stdout(trained, corpus, capsys, tmp_path):
    def output(*words):
        assert run(list(map(str, words))) == 0
        return capsys.readouterr().out

    assert output("generate", trained, "--prompt", "the cat", "--max-new-tokens", 5).startswith("the cat ")
    scored = json.loads(output("eval", trained, "--data", corpus, "--json"))
    assert f"loss {scored['loss']:.4f}" in output("eval", trained, "--data", corpus)
    prepared = json.loads(output("prepare", "--data", corpus, "--tokenizer", trained / "model", "--json"))
    assert (prepared["documents"], prepared["tokens"]) == (200, scored["tokens"] + 1)
    assert "359,842,816" in output("plan", "apex-350m")
    copy = shutil.copytree(trained, tmp_path / "copy")
    assert output("resume", copy) == f"{copy}/model\n"
    assert "tokens of" in output("cache")
