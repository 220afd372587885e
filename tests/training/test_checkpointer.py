import shutil

import pytest
from running import rows, saved_steps

import kilnlm


def test_the_best_checkpoint_is_kept_and_can_be_the_model(tiny, tmp_path):
    (tmp_path / "other.txt").write_text("the QUICK BROWN FOX " * 30)
    keys = {
        "train.steps": 40,
        "eval.every": 2,
        "checkpoint.every": 10,
        "checkpoint.keep": 2,
        "checkpoint.export": "best",
    }
    run = kilnlm.train(tiny | keys | {"val": str(tmp_path / "other.txt")})
    best = min(
        (row for row in rows(run.out / "metrics.jsonl") if "val_loss" in row), key=lambda row: row["val_loss"]
    )
    assert best["step"] < 30 and saved_steps(run.out) == sorted({best["step"], 8, 30, 40})
    assert kilnlm.evaluate(run.out, tmp_path / "other.txt", **{"eval.max_tokens": 512})[
        "loss"
    ] == pytest.approx(best["val_loss"])


def test_checkpoints_hold_no_pickle_and_stand_alone(trained, tmp_path):
    alone = shutil.copytree(trained / "checkpoints/step-00000080", tmp_path / "alone")
    assert {path.suffix for path in alone.iterdir()} == {".json", ".safetensors", ".yaml"}
    assert kilnlm.generate(alone, "the cat") == kilnlm.generate(trained, "the cat")
