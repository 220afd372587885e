import shutil

import pytest
from running import rows, stopped

import kilnlm


def test_the_card_describes_the_run_up_to_the_exported_checkpoint(trained, tmp_path):
    metrics = {row["step"]: row for row in rows(trained / "metrics.jsonl")}
    halfway = kilnlm.export(trained / "checkpoints/step-00000040", tmp_path / "halfway")
    for folder, step in ((trained / "model", 80), (halfway, 40)):
        card = (folder / "README.md").read_text()
        facts = (
            "library_name: transformers",
            "| Data | corpus.jsonl, ",
            f"{metrics[step]['tokens']:,} in {step} steps",
            "| Hardware | 1 x ",
            "Training time",
            f"{metrics[step]['val_loss']:.4f} nats per token, at step {step}",
            f"{metrics[step]['val_bpb']:.4f}",
        )
        assert [fact for fact in facts if fact not in card] == []


def test_the_name_of_a_file_stays_text(tiny, corpus, tmp_path):
    data = shutil.copy(corpus, tmp_path / "<b>a|b.jsonl")
    stopped(tiny | {"data": str(data)}, 1)
    card = (kilnlm.export(tiny["out"], tmp_path / "out") / "README.md").read_text()
    assert "| Data | &#60;b&#62;a&#124;b.jsonl, " in card


@pytest.mark.parametrize("file", ["run.json", "config.yaml", "metrics.jsonl"])
def test_a_damaged_file_of_the_run_does_not_block_the_export_of_a_checkpoint(trained, tmp_path, file):
    run = shutil.copytree(trained, tmp_path / "run")
    (run / file).write_text("{")
    card = (kilnlm.export(run / "checkpoints/step-00000040", tmp_path / "out") / "README.md").read_text()
    assert "| Context length | 64 tokens |" in card
