import json
import shutil

import pytest
import torch
from model_folders import VARIATIONS, edit_json, write_model_folder
from safetensors.torch import load_file, save_file

import kilnlm
from kilnlm import UserError
from kilnlm.runs.saved_model import find_model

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


def use(folder):
    saved = find_model(folder)
    return saved.tokenizer, saved.stop_ids, saved.context_length, saved.load()


@pytest.mark.parametrize("name", ["llama2", "vocab_merges", "sentencepiece", "added_tokens_decoder"])
def test_a_damaged_file_is_named(tmp_path, name):
    folder = write_model_folder(tmp_path / "model", VARIATIONS[name])
    optional = {
        "tokenizer_config.json",
        "special_tokens_map.json",
        "added_tokens.json",
        "generation_config.json",
    }
    for file in sorted(path for path in folder.glob("*.*") if path.suffix != ".jinja"):
        whole = file.read_bytes()
        for content in (b"", whole[: len(whole) // 2], b"[]"):
            file.write_bytes(content)
            with pytest.raises(UserError, match=file.name):
                use(folder)
        if file.name not in optional:
            file.unlink()
            with pytest.raises(UserError, match="SentencePiece" if file.suffix == ".model" else file.name):
                use(folder)
        file.write_bytes(whole)
    use(folder)


@pytest.mark.parametrize("wrong", ["x", [{}], {"a": 1}])
def test_a_value_of_the_wrong_type_is_refused_with_the_name_of_its_file(folder, wrong):
    config = json.loads((folder / "config.json").read_text())
    keys = ("hidden_size", "num_attention_heads", "vocab_size", "rms_norm_eps", "eos_token_id", "kilnlm")
    changes = [{key: wrong} for key in (*keys, "model_type", "rope_theta", "max_position_embeddings")]
    changes += [{"kilnlm": config["kilnlm"] | {key: wrong}} for key in ("seq_len", "marks", "mask_documents")]
    for change in changes:
        (folder / "config.json").write_text(json.dumps(config | {"rope_parameters": None} | change))
        with pytest.raises(UserError, match=r"config\.json"):
            use(folder)
    (folder / "config.json").write_text(json.dumps(config))

    for file, key in (
        ("generation_config.json", "eos_token_id"),
        ("model.safetensors.index.json", "weight_map"),
    ):
        (folder / file).write_text(json.dumps({key: wrong}))
        with pytest.raises(UserError, match=file):
            use(folder)
        (folder / file).unlink()
        (folder / "model.safetensors").unlink(missing_ok=True)


def test_a_size_that_the_weights_lack_is_refused_before_memory_is_taken(folder):
    edit_json(folder / "config.json", vocab_size=10**12)
    with pytest.raises(UserError, match="do not belong together"):
        kilnlm.load(folder)


def test_a_decoder_that_was_saved_without_its_head_loads(folder):
    expected = kilnlm.load(folder).state_dict()
    weights = {
        name.removeprefix("model."): tensor.clone()
        for name, tensor in load_file(folder / "model.safetensors").items()
    }
    save_file(weights, folder / "model.safetensors")
    torch.testing.assert_close(kilnlm.load(folder).state_dict(), expected, rtol=0, atol=0)
