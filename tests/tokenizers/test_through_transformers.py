import subprocess
import sys

import pytest
import transformers
from data.kit import GPT2, SMOL, from_hub
from model_folders import CHAT, TEXTS, VARIATIONS, Variation, edit_json, write_model_folder

from kilnlm.tokenizers import load_tokenizer
from kilnlm.tokenizers.loading import is_source_of

WITHOUT_TRANSFORMERS = """
import sys
sys.modules["transformers"] = None
from kilnlm import UserError
from kilnlm.tokenizers import load_tokenizer
for folder in sys.argv[1:]:
    try:
        tokenizer = load_tokenizer(folder)
        print(tokenizer.vocab_size, tokenizer.adds_bos, len(tokenizer.chat_templates))
    except UserError as error:
        print(str(error).rpartition(": ")[2])
"""


@pytest.mark.parametrize("name", [GPT2, SMOL, f"{SMOL}-Instruct"])
def test_a_hub_tokenizer_and_its_saved_copy_behave_as_in_transformers(name, tmp_path):
    ours, theirs = from_hub(name), transformers.AutoTokenizer.from_pretrained(name)
    ours.save(tmp_path)
    copy = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert [ours.encode(text) for text in TEXTS] == theirs(TEXTS).input_ids == copy(TEXTS).input_ids
    assert set(copy.all_special_tokens) == set(theirs.all_special_tokens)
    if name.endswith("Instruct"):
        assert copy.apply_chat_template(CHAT) == theirs.apply_chat_template(CHAT)


def test_without_transformers_only_what_needs_it_is_refused(tmp_path):
    names = ("llama3_instruct", "llama2", "vocab_merges", "sentencepiece", "added_tokens_decoder")
    folders = [write_model_folder(tmp_path / name, VARIATIONS[name]) for name in names]
    load_tokenizer(str(folders[-1])).save(tmp_path / "ours", add_bos=True)
    command = [sys.executable, "-c", WITHOUT_TRANSFORMERS, *folders, tmp_path / "ours"]
    done = subprocess.run(command, capture_output=True, text=True)
    expected = ["402 True 1", "560 True 0", *["pip install transformers"] * 3, "402 True 2"]
    assert done.stdout.splitlines() == expected, done.stderr


def test_a_file_is_read_as_it_is_written_and_a_run_that_did_so_still_finds_its_source(tmp_path):
    """transformers 5 rebuilds a LlamaTokenizer, which then puts no second space before a space."""
    folder = write_model_folder(tmp_path / "model", VARIATIONS["llama2"])
    written, rebuilt = load_tokenizer(str(folder / "tokenizer.json")), load_tokenizer(str(folder))
    assert written.fingerprint.startswith("e0bb11b1d221")  # stored runs hold this
    assert rebuilt.encode(" a") == transformers.AutoTokenizer.from_pretrained(folder).encode(" a")[1:]
    assert rebuilt.departs_from_file == (written.encode(" a") != rebuilt.encode(" a"))
    assert is_source_of(folder, written) and is_source_of(folder, rebuilt)
    assert not is_source_of(write_model_folder(tmp_path / "other"), written)


def test_a_flag_that_disagrees_with_the_post_processor_is_reported(tmp_path, capsys):
    folder = write_model_folder(tmp_path / "model", Variation(tokenizer_config={"add_bos_token": True}))
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    assert load_tokenizer(str(folder)).adds_bos == (theirs.encode("a")[0] == theirs.bos_token_id)
    assert "add_bos_token in tokenizer_config.json disagrees" in capsys.readouterr().err


def test_a_default_id_in_the_models_config_takes_no_character_away(tmp_path):
    folder = write_model_folder(tmp_path / "model")
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    edit_json(folder / "config.json", pad_token_id=theirs.encode("!")[0])
    assert load_tokenizer(str(folder)).encode("oh!") == theirs.encode("oh!")


def test_a_family_whose_class_transformers_imposes_gets_its_ids_unless_kilnlm_trained_it(tmp_path):
    folder = write_model_folder(tmp_path / "model", Variation(model_type="qwen2"))
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    text = "the.\n\nthe 12345,the cafe\u0301"
    assert load_tokenizer(str(folder)).encode(text) == theirs.encode(text)
    edit_json(folder / "config.json", kilnlm={"format_version": 1})
    assert (
        load_tokenizer(str(folder)).fingerprint == load_tokenizer(str(folder / "tokenizer.json")).fingerprint
    )


def test_a_run_finds_its_source_though_that_needs_transformers(tmp_path, monkeypatch):
    folder = write_model_folder(tmp_path / "model", Variation(tokenizer_config={"mask_token": "[MASK]"}))
    older = write_model_folder(tmp_path / "older", VARIATIONS["vocab_merges"])
    written, converted = load_tokenizer(str(folder / "tokenizer.json")), load_tokenizer(str(older))
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert is_source_of(folder, written) and is_source_of(older, converted)
    assert not is_source_of(folder, load_tokenizer("bytes"))
