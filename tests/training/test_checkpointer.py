import shutil

import pytest
from running import rows, saved_steps

import kilnlm


@pytest.mark.parametrize(
    ("keys", "is_kept"),
    [({}, True), ({"keep_best": False}, False), ({"keep_best": False, "export": "best"}, True)],
    ids=["by default", "turned off", "to be exported"],
)
def test_the_best_checkpoint_is_kept_and_can_be_the_model(tiny, tmp_path, keys, is_kept):
    (other := tmp_path / "other.txt").write_text("the QUICK BROWN FOX " * 30)
    run = kilnlm.train(
        tiny | {"train.steps": 40, "eval.every": 1}, val=other, checkpoint={"every": 10, "keep": 2} | keys
    )
    log = rows(run.out / "metrics.jsonl")
    best, others = min(log, key=lambda row: row["val_loss"]), {8, 30, 40}  # the decay starts at 8
    assert best["step"] not in others
    assert set(saved_steps(run.out)) == (others | {best["step"]} if is_kept else others)
    exported = best if "export" in keys else log[-1]
    scored = kilnlm.evaluate(run.out, other, **{"eval.max_tokens": 512})
    assert scored["loss"] == pytest.approx(exported["val_loss"])


def test_checkpoints_hold_no_pickle_and_stand_alone(trained, tmp_path):
    alone = shutil.copytree(trained / "checkpoints/step-00000080", tmp_path / "alone")
    assert {path.suffix for path in alone.iterdir()} == {".json", ".safetensors", ".yaml"}
    assert kilnlm.generate(alone, "the cat") == kilnlm.generate(trained, "the cat")
