import shutil
from pathlib import Path

import pytest
from running import events, losses, same_weights, stopped

import kilnlm
from kilnlm import UserError
from kilnlm.runs.folder import RunFolder


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"optim.name": "adamw", "train.precision": "fp16"},
        {"train.steps": None, "train.epochs": 2.5, "data.max_rows": 12},
        {
            "train.steps": None,
            "train.epochs": 1,
            "data.max_rows": 30,
            "data.stream": True,
            "data.shuffle_window": 300,
        },
        {"model.arch": "pmnet", "model.attention_dropout": 0.2, "model.memory_size": 8},
    ],
    ids=["muon", "adamw fp16", "epochs", "stream", "dropout"],
)
def test_a_run_in_three_parts_equals_an_unbroken_one(tiny, tmp_path, keys):
    whole = kilnlm.train(tiny | keys | {"out": str(tmp_path / "whole")})
    stopped(tiny | keys, 4)
    stopped(tiny | keys, 8)
    run = kilnlm.resume(tiny["out"])
    assert same_weights(run.out, whole.out) and losses(run.out) == losses(whole.out)
    assert [event["step"] for event in events(run.out, "resume")] == [4, 8]


def test_a_run_and_its_data_may_move_and_outlive_the_cache(tiny, corpus, tmp_path):
    keys = tiny | {"tokenizer": "bpe:280", "data.cache_dir": str(tmp_path / "cache")}
    whole = kilnlm.train(keys | {"out": str(tmp_path / "whole")})
    stopped(keys, 5)
    shutil.rmtree(tmp_path / "cache")
    moved = Path(keys["out"]).rename(tmp_path / "moved")
    assert same_weights(
        kilnlm.resume(moved, data=shutil.copy(corpus, tmp_path / "renamed.jsonl")).out, whole.out
    )


def test_two_jobs_cannot_share_a_run_and_a_strangers_folder_is_safe(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("kilnlm.runs.folder._LOCK_WAIT_SECONDS", 0)
    with RunFolder(tiny["out"]).locked(), pytest.raises(UserError, match="Another job"):
        kilnlm.train(tiny)
    (tmp_path / "project/model").mkdir(parents=True)
    with pytest.raises(UserError, match="not a kilnlm run"):
        kilnlm.train(tiny | {"out": str(tmp_path / "project")})


def test_repeating_a_finished_run_leaves_its_model_as_it_is(tiny, tmp_path):
    (tmp_path / "other.txt").write_text("the QUICK BROWN FOX " * 30)
    run = kilnlm.train(tiny | {"train.steps": 40, "eval.every": 2}, val=tmp_path / "other.txt")
    kilnlm.resume(run.out, checkpoint={"export": "best"})
    assert [event["step"] for event in events(run.out, "export")] == [40]


def test_a_resume_never_starts_afresh_in_another_folder(tiny, tmp_path):
    stopped(tiny, 4)
    with pytest.raises(UserError, match="--from"):
        kilnlm.resume(tiny["out"], out=str(tmp_path / "other"))
