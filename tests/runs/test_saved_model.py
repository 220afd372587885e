import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

import kilnlm
from kilnlm import UserError

EMBEDDING = "model.embed_tokens.weight"


@pytest.fixture
def folder(trained, tmp_path):
    return shutil.copytree(trained / "model", tmp_path / "model")


def update_config(folder, **changes):
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))


def test_a_loaded_model_is_in_eval_mode(folder):
    assert not any(module.training for module in kilnlm.load(folder).modules())


def test_pickled_weights_are_not_read(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(UserError, match="Pickled weights"):
        kilnlm.load(folder)


def test_a_later_format_is_refused(folder):
    update_config(folder, kilnlm={"format_version": 2})
    with pytest.raises(UserError, match="format version 2"):
        kilnlm.load(folder)


def test_weights_that_the_config_does_not_explain_are_refused(folder):
    update_config(folder, num_hidden_layers=1)
    with pytest.raises(UserError, match=r"model\.layers\.1\..* leaves no place"):
        kilnlm.load(folder)
    update_config(folder, num_hidden_layers=3)
    with pytest.raises(UserError, match=r"model\.layers\.2\..* is missing"):
        kilnlm.load(folder)
    update_config(folder, num_hidden_layers=2, vocab_size=301)
    with pytest.raises(UserError, match=r"has the shape \(300, 32\), but the model needs \(301, 32\)"):
        kilnlm.load(folder)


def test_a_tied_head_may_be_saved_twice_but_must_equal_the_embedding(folder):
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    assert "lm_head.weight" not in weights
    save_file(weights | {"lm_head.weight": weights[EMBEDDING].clone()}, folder / "model.safetensors")
    assert torch.equal(kilnlm.load(folder).state_dict()[EMBEDDING], weights[EMBEDDING])
    save_file(weights | {"lm_head.weight": weights[EMBEDDING] + 1}, folder / "model.safetensors")
    with pytest.raises(UserError, match=r"lm_head\.weight.* leaves no place"):
        kilnlm.load(folder)
