"""Each file of a run, damaged in each way: a repair, or one message that names the file and a way out."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest
from running import TINY, losses, same_weights, stopped

import kilnlm
from kilnlm import UserError
from kilnlm.cli.main import run as command

KEYS = TINY | {"tokenizer": "bpe:270", "train.steps": 6, "checkpoint.every": 2, "eval.every": 2}


def wrong_types(text):
    if text.startswith("format_version"):
        return re.sub(r"seed: 0", "seed: [x]", text)
    objects = [text] if text.startswith("{\n") else text.splitlines()
    return "".join(json.dumps(dict.fromkeys(json.loads(one), "x")) + "\n" for one in objects)


DAMAGES = {
    "missing": Path.unlink,
    "empty": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3]),
    "wrong types": lambda path: path.write_text(
        "[]" if path.suffix == ".safetensors" else wrong_types(path.read_text())
    ),
}


@pytest.fixture(scope="module")
def runs(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    kilnlm.train(KEYS, data=str(corpus), out=str(folder / "finished"))
    stopped(KEYS | {"data": str(corpus), "out": str(folder / "stopped")}, 5)
    return folder


def damaged_copy(original, tmp_path, name, damage):
    run = shutil.copytree(original, tmp_path / "run")
    DAMAGES[damage](run / name)
    return run


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize(
    "name",
    [
        "metrics.jsonl",
        "events.jsonl",
        "samples.jsonl",
        "tokenizer/tokenizer.json",
        "tokenizer/tokenizer_config.json",
        "checkpoints/step-00000005/state.json",
        "checkpoints/step-00000005/manifest.json",
    ],
)
def test_a_stopped_run_finishes_as_it_would_have(runs, tmp_path, name, damage):
    run = damaged_copy(runs / "stopped", tmp_path, name, damage)
    assert same_weights(kilnlm.resume(run).out, runs / "finished")
    assert losses(run)[-1] == losses(runs / "finished")[-1]


@pytest.mark.parametrize("damage", DAMAGES)
@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_damaged_model_is_exported_again(runs, tmp_path, name, damage):
    run = damaged_copy(runs / "finished", tmp_path, f"model/{name}", damage)
    kilnlm.resume(run)
    assert (run / "model" / name).read_bytes() == (runs / "finished/model" / name).read_bytes()


@pytest.mark.parametrize("damage", DAMAGES)
def test_the_advice_on_a_damaged_config_works(runs, tmp_path, damage):
    run = damaged_copy(runs / "stopped", tmp_path, "config.yaml", damage)
    with pytest.raises(UserError, match=r"config\.yaml") as refusal:
        kilnlm.resume(run)
    shutil.copy(*re.search(r"copy (\S+) to (\S+yaml)", str(refusal.value)).groups())
    assert same_weights(kilnlm.resume(run).out, runs / "finished")


@pytest.mark.parametrize("damage", [*DAMAGES, "no given", "wrong given"])
def test_the_advice_on_a_damaged_record_works(runs, corpus, tmp_path, damage):
    if damage in DAMAGES:
        run = damaged_copy(runs / "stopped", tmp_path, "run.json", damage)
    else:
        run = shutil.copytree(runs / "stopped", tmp_path / "run")
        record = json.loads((run / "run.json").read_text())
        del record["given"]
        given = {"given": {"seed": "x"}} if damage == "wrong given" else {}
        (run / "run.json").write_text(json.dumps(record | given))
    with pytest.raises(UserError, match=r"run\.json") as refusal:
        kilnlm.resume(run)
    if damage != "wrong given":
        with pytest.raises(UserError, match=r"run\.json"):
            kilnlm.train(KEYS, data=str(corpus), out=str(run))
    advice = shlex.split(str(refusal.value).rpartition(": kilnlm ")[2].replace("NEW", str(tmp_path / "new")))
    assert command(advice) == 0
    assert losses(tmp_path / "new") == pytest.approx(losses(runs / "finished")[-1:], abs=1e-6)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("  lr: .*", "  lr: 0.5"),
        ("  batch_size: 6", "  batch_size: 8"),
        ("  init_from: null", "  rope_theta: 5.0"),
    ],
)
def test_an_edit_of_what_is_learnt_is_refused(runs, tmp_path, old, new):
    run = shutil.copytree(runs / "stopped", tmp_path / "run")
    (run / "config.yaml").write_text(re.sub(old, new, (run / "config.yaml").read_text()))
    key, value = new.strip().split(": ")
    with pytest.raises(UserError, match=rf"\.{key} was .+ and is now {value}.*--from"):
        kilnlm.resume(run)


def test_an_edit_of_a_key_that_may_change_is_used(runs, corpus, tmp_path):
    run = shutil.copytree(runs / "stopped", tmp_path / "run")
    moved = shutil.copy(corpus, tmp_path / "moved.jsonl")
    (run / "config.yaml").write_text((run / "config.yaml").read_text().replace(str(corpus), str(moved)))
    assert same_weights(kilnlm.resume(run).out, runs / "finished")
    assert str(moved) in (run / "config.yaml").read_text()


def test_a_stopped_run_without_its_checkpoints_says_that_it_starts_again(runs, tmp_path, capsys):
    run = shutil.copytree(runs / "stopped", tmp_path / "run", ignore=shutil.ignore_patterns("checkpoints"))
    assert same_weights(kilnlm.resume(run).out, runs / "finished")
    assert "Step 5 was saved, but" in capsys.readouterr().err


def test_an_edit_of_a_hardware_key_is_used_and_null_lines_may_go(runs, tmp_path):
    run = shutil.copytree(runs / "stopped", tmp_path / "run")
    text = (run / "config.yaml").read_text().replace("micro_batch_size: 6", "micro_batch_size: 2")
    (run / "config.yaml").write_text(re.sub(r".*: null\n", "", text))
    kilnlm.resume(run, train={"recompute": True})  # which opens the other hardware keys
    assert "micro_batch_size: 2" in (run / "config.yaml").read_text()


@pytest.mark.parametrize("start", [bytes(300), b"junk\n"], ids=["zeroed", "junk"])
def test_a_damaged_first_sample_blocks_nothing(runs, tmp_path, start):
    run = shutil.copytree(runs / "stopped", tmp_path / "run")
    samples = run / "samples.jsonl"
    samples.write_bytes(start + samples.read_bytes() if start.strip(b"\0") else start)
    (run / "report.html").touch()
    assert same_weights(kilnlm.resume(run).out, runs / "finished")
    assert (run / "report.html").stat().st_size


def test_weights_that_were_overwritten_in_place_are_exported_again(runs, tmp_path):
    run = shutil.copytree(runs / "finished", tmp_path / "run")
    weights = run / "model/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-64] + bytes(64))
    assert same_weights(kilnlm.resume(run).out, runs / "finished")


def remove(run, patterns):
    for path in [path for pattern in patterns.split() for path in run.glob(pattern)]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()


@pytest.mark.parametrize(
    "removed",
    [
        "checkpoints/*/optimizer-*",
        "checkpoints/*/optimizer-* model",
        "checkpoints/step-00000006",
        "checkpoints model/generation_config.json",
        "checkpoints events.jsonl",
        "events.jsonl",
    ],
)
def test_a_finished_run_never_trains_again(runs, tmp_path, removed):
    run = shutil.copytree(runs / "finished", tmp_path / "run")
    remove(run, removed)
    kilnlm.resume(run)
    assert (run / "metrics.jsonl").read_text() == (runs / "finished/metrics.jsonl").read_text()
    assert same_weights(run, runs / "finished") and not list(run.rglob("replaced-*"))


def test_a_finished_run_that_has_lost_everything_is_refused(runs, tmp_path):
    run = shutil.copytree(runs / "finished", tmp_path / "run")
    remove(run, "checkpoints model")
    with pytest.raises(UserError, match="has finished, but its checkpoints are gone"):
        kilnlm.resume(run)
