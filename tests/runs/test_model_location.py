import re
import shutil

import huggingface_hub
import pytest
from data.kit import SMOL, from_hub
from model_folders import write_json, write_model_folder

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


@pytest.mark.parametrize("file", ["run.json", "config.yaml"])
def test_a_run_that_has_lost_its_record_still_gives_its_model(trained, tmp_path, file):
    run = shutil.copytree(trained, tmp_path / "run")
    (run / file).unlink()
    assert locate_model(run, weights=True) == run / "model"
    shutil.rmtree(run / "model")
    assert locate_model(run, weights=True) == run / "checkpoints/step-00000080"


def test_an_adapters_config_that_was_left_beside_a_whole_model_is_ignored(tmp_path):
    folder = write_model_folder(tmp_path / "model")
    write_json(folder / "adapter_config.json", {"base_model_name_or_path": "base"})
    assert locate_model(folder, weights=True) == folder
    (folder / "adapter_model.safetensors").touch()
    with pytest.raises(UserError, match="holds a PEFT adapter"):
        locate_model(folder, weights=True)


def test_a_cached_model_opens_offline_without_the_files_that_it_can_spare(tmp_path, monkeypatch):
    from_hub(SMOL)  # skips where the Hub is away
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "home/hub"))
    snapshot = huggingface_hub.snapshot_download(SMOL, allow_patterns=["config.json"])  # with no model card
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert str(locate_model(SMOL, weights=False)) == snapshot
    with pytest.raises(UserError, match=r"could not be fetched|has no model\.safetensors"):
        kilnlm.load(SMOL)
    shutil.copy(write_model_folder(tmp_path / "model") / "model.safetensors", snapshot)
    assert str(locate_model(SMOL, weights=True)) == snapshot
