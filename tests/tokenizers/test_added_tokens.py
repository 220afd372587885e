import json

import pytest
import tokenizers
import transformers
from data.kit import warned
from model_folders import Variation, edit_json, write_json, write_model_folder
from running import without_shape

import kilnlm
from kilnlm import UserError
from kilnlm.tokenizers import load_tokenizer

TEXT = "oh! the tea!! is\nhot"


def mark_as_special(folder, token):
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_special_tokens([token])
    backend.save(str(folder / "tokenizer.json"))


@pytest.mark.parametrize("is_marked_in_the_file", [False, True])
@pytest.mark.parametrize(
    ("role", "token"), [("pad_token", "!"), ("eos_token", "Ċ"), ("bos_token", "Ġt"), ("sep_token", "!")]
)
def test_an_ordinary_token_with_a_role_is_still_text(tmp_path, role, token, is_marked_in_the_file):
    folder = write_model_folder(tmp_path / "model", Variation(tokenizer_config={role: token}))
    if is_marked_in_the_file:
        mark_as_special(folder, token)
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    ours = load_tokenizer(str(folder))
    ours.save(tmp_path / "saved")
    again = load_tokenizer(str(tmp_path / "saved"))
    ids = theirs.encode(TEXT)
    assert theirs.convert_tokens_to_ids(token) in ids
    assert (
        ours.encode(TEXT)
        == ids
        == transformers.AutoTokenizer.from_pretrained(tmp_path / "saved").encode(TEXT)
    )
    assert ours.decode(ids) == TEXT and ours.byte_lengths()[ids].sum() == len(TEXT)
    for name in ("fingerprint", "bos_id", "eos_id", "pad_id"):
        assert getattr(again, name) == getattr(ours, name)
    assert load_tokenizer(str(folder / "tokenizer.json")).decode(ids) == TEXT


def test_a_released_runs_copy_keeps_the_ids_of_its_training(tmp_path):
    folder = write_model_folder(tmp_path / "model")
    mark_as_special(folder, "!")
    (folder / "config.json").unlink()
    roles = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "!"}
    fixed = {"model_input_names": ["input_ids", "attention_mask"], "clean_up_tokenization_spaces": False}
    write_json(
        folder / "tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast"} | roles | fixed
    )
    load_tokenizer(str(folder)).save(tmp_path / "checkpoint")
    for copy in (load_tokenizer(str(folder)), load_tokenizer(str(tmp_path / "checkpoint"))):
        assert copy.fingerprint.startswith("da17fd45e24a")  # as release 0.1.0 gives it
        assert copy.encode("oh!") == copy.encode("oh")


@pytest.mark.parametrize("settings", [{"tokenizer_class": "GPTNeoXTokenizer"}, {"pad_token": "[PAD]"}])
def test_what_transformers_appends_beyond_the_embedding_is_left_out(tiny, tmp_path, settings):
    folder = write_model_folder(tmp_path / "model", Variation(tokenizer_config=settings))
    assert len(transformers.AutoTokenizer.from_pretrained(folder)) > 400
    assert kilnlm.generate(folder, "the [PAD]<|padding|>", max_new_tokens=2) and not warned()
    kilnlm.export(folder, tmp_path / "model.gguf")
    keys = {"model.init_from": str(folder), "tokenizer": "auto", "train.steps": 1}
    model = kilnlm.train(without_shape(tiny) | keys).model
    assert json.loads((model / "config.json").read_text())["vocab_size"] == 400


def test_a_special_token_in_the_file_may_lie_beyond_the_embedding_and_an_ordinary_one_may_not(tmp_path):
    folder = write_model_folder(tmp_path / "model")
    expected = kilnlm.generate(folder, "the [PAD]", max_new_tokens=4)
    mark_as_special(folder, "[PAD]")
    edit_json(folder / "tokenizer_config.json", pad_token="[PAD]")
    assert kilnlm.generate(folder, "the [PAD]", max_new_tokens=4) == expected
    assert load_tokenizer(str(folder)).vocab_size == 401  # training gives it a row

    write_json(folder / "added_tokens.json", {"teapot": 401})
    with pytest.raises(UserError, match="do not belong together"):
        kilnlm.generate(folder, "the")
