import re
import shutil

import pytest

import kilnlm
from kilnlm import UserError
from kilnlm.runs.model_location import locate_model
from kilnlm.runs.saved_model import find_model


def flip_last_bit(file):
    content = file.read_bytes()
    file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def test_an_unfinished_run_gives_its_newest_checkpoint_with_intact_weights(trained, tmp_path, capsys):
    run = shutil.copytree(trained, tmp_path / "run")
    assert locate_model(run, weights=True) == run / "model"

    shutil.rmtree(run / "model")
    *_, previous, newest = sorted(run.glob("checkpoints/step-*"))
    (newest / "optimizer-00000.safetensors").unlink()  # inference does not need it
    assert locate_model(run, weights=True) == newest

    flip_last_bit(newest / "weights-00000.safetensors")
    assert locate_model(run, weights=True) == previous
    assert f"{newest} is damaged" in capsys.readouterr().err
    with pytest.raises(UserError, match="is damaged: weights-00000"):
        kilnlm.load(newest)

    shutil.rmtree(run / "checkpoints")
    with pytest.raises(UserError, match=r"no complete checkpoint yet.*kilnlm resume"):
        kilnlm.load(run)


@pytest.mark.parametrize("file", ["model.safetensors", "config.json", "tokenizer.json"])
@pytest.mark.parametrize("content", [None, b"{"])
def test_a_run_with_a_damaged_model_gives_its_last_checkpoint(trained, tmp_path, capsys, file, content):
    run = shutil.copytree(trained, tmp_path / "run")
    (run / "model" / file).unlink()
    if content:
        (run / "model" / file).write_bytes(content)
    assert find_model(run).folder == run / "checkpoints/step-00000080"
    assert re.search(f"{file}.*To export it again: kilnlm resume", capsys.readouterr().err)
