import json
import math
import os
import pty
import shutil
import subprocess
import sys

import pytest
from running import COMMAND, options

import kilnlm
from kilnlm.cli.main import run


@pytest.fixture
def output(capsys):
    """Runs a command in this process, and returns its stdout."""

    def run_command(*words):
        assert run(list(map(str, words))) == 0
        return capsys.readouterr().out

    return run_command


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


def test_results_go_to_stdout(trained, corpus, output, tmp_path):
    assert output("generate", trained, "--prompt", "the cat", "--max-new-tokens", 5).startswith("the cat ")
    scored = json.loads(output("eval", trained, "--data", corpus, "--json"))
    assert f"loss {scored['loss']:.4f}" in output("eval", trained, "--data", corpus)
    prepared = json.loads(output("prepare", "--data", corpus, "--tokenizer", trained / "model", "--json"))
    assert (prepared["documents"], prepared["tokens"]) == (200, scored["tokens"] + 1)
    assert "359,842,816" in output("plan", "apex-350m")
    copy = shutil.copytree(trained, tmp_path / "copy")
    assert output("resume", copy) == f"{copy}/model\n"
    assert "tokens of" in output("cache")


def test_options_override_the_file_and_a_new_length_replaces_the_old(tmp_path, output):
    recipe = tmp_path / "a.yaml"
    recipe.write_text("model:\n  vocab_size: 256\ntrain:\n  tokens: 1e6\n  seq_len: 32\n  batch_size: 2\n")
    plan = json.loads(output("plan", recipe, "--train.steps", 5, "--train.batch-size=4", "--json"))
    assert (plan["steps"], plan["tokens_per_step"]) == (5, 4 * 32)


def test_the_options_of_generate_reach_the_sampler(trained, output):
    settings = {"max_new_tokens": 12, "temperature": 3.0, "top_k": 50, "top_p": 0.9, "seed": 5}
    expected = kilnlm.generate(trained, "the cat", **settings)
    assert output("generate", trained, "--prompt", "the cat", *options(settings)) == f"{expected}\n"


def test_eval_takes_its_window_from_seq_len(trained, corpus, output):
    def loss(*words):
        return json.loads(output("eval", trained, "--data", corpus, "--json", *words))["loss"]

    assert loss("--seq-len", 4) > loss() + 0.1


def test_json_output_has_null_for_what_is_not_finite(output, monkeypatch):
    result = {"loss": math.nan, "sources": {"a": {"perplexity": math.inf}}}
    monkeypatch.setitem(vars(kilnlm), "evaluate", lambda model, **keys: result)
    assert json.loads(output("eval", "a-model", "--json")) == {
        "loss": None,
        "sources": {"a": {"perplexity": None}},
    }


def test_prepare_describes_the_data_and_cache_clears_it(tmp_path, output):
    documents = [f"document {number} \x1b[2J " + "word " * 100 for number in range(30)]
    data = tmp_path / "a.jsonl"
    data.write_text("".join(json.dumps({"text": text}) + "\n" for text in documents + documents[:2]))
    cache = ("--data.cache-dir", tmp_path / "cache")
    keys = {"data": data, "val": data, "tokenizer": "bytes", "data.layout": "rows", "train.seq_len": 450}
    summary = output("prepare", *options(keys), *cache)
    text = " ".join(summary.split())
    assert "Sequences 32 of 450 tokens (rows); 32 truncated" in text
    assert "Duplicates 2 (drop them" in text and "Contamination 32 validation documents" in text
    assert "| document 0 \\x1b[2J word" in text and "\x1b" not in summary

    *entries, _ = output("cache", *cache).splitlines()
    assert entries and output("cache", *cache).splitlines()[:-1] == entries
    assert output("cache", "clear", *cache).splitlines()[:-1] == entries
    assert output("cache", *cache).startswith("In all 0 B")
