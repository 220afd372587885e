"""Each folder `version-N` is a run that was stopped halfway by the release that introduced that format."""

import shutil
from pathlib import Path

import pytest
from running import losses, rows

import kilnlm


@pytest.mark.parametrize(
    "stored", sorted(Path(__file__).parent.glob("version-*")), ids=lambda path: path.name
)
def test_a_stored_run_finishes_as_it_would_have(stored, corpus, tmp_path):
    run = shutil.copytree(stored, tmp_path / "run")
    assert kilnlm.generate(run, "the", max_new_tokens=3).startswith("the")
    finished = kilnlm.resume(run, data=corpus)
    unbroken = rows(run / "unbroken.jsonl")
    assert losses(run) == pytest.approx([row["loss"] for row in unbroken], abs=1e-3)
    assert finished.metrics["val_loss"] == pytest.approx(unbroken[-1]["val_loss"], abs=1e-3)
    assert kilnlm.report(run).exists()
