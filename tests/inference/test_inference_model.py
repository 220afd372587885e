import json
import shutil

import pytest
import transformers
from model_folders import Variation, write_model_folder

import kilnlm
from kilnlm import UserError
from kilnlm.inference import inference_model
from kilnlm.inference.inference_model import InferenceModel


@pytest.fixture
def folder(trained, tmp_path):
    return shutil.copytree(trained / "model", tmp_path / "model")


def test_eval_and_generate_apply_the_kernels(trained, corpus, monkeypatch):
    applied = []
    monkeypatch.setattr(inference_model, "apply_kernels", applied.append)
    kilnlm.generate(trained, "the", max_new_tokens=1)
    kilnlm.evaluate(trained, corpus, eval={"max_tokens": 64})
    assert len(applied) == 2


def test_generation_follows_the_context_length_and_the_bos_convention_of_training(folder):
    def text_generator():
        loaded = InferenceModel(folder, device="cpu", trusted=False)
        return loaded.text_generator(loaded.require_tokenizer(None))

    config = json.loads((folder / "config.json").read_text()) | {"max_position_embeddings": 500}
    config["kilnlm"]["marks"] = "bos_eos"
    (folder / "config.json").write_text(json.dumps(config))
    assert (text_generator().context_length, text_generator().marks) == (64, "bos_eos")

    del config["kilnlm"]  # as another program would save it
    (folder / "config.json").write_text(json.dumps(config))
    assert (text_generator().context_length, text_generator().marks) == (500, "eos")


def test_a_model_without_a_tokenizer_needs_one_that_fits(trained, folder, corpus):
    for path in folder.glob("tokenizer*.json"):
        path.unlink()
    with pytest.raises(UserError, match="has no tokenizer"):
        kilnlm.stream(folder, "the")
    with pytest.raises(UserError, match="has no tokenizer"):
        kilnlm.evaluate(folder, corpus)
    with pytest.raises(UserError, match="vocabulary size is 384, but the model's is 300"):
        kilnlm.stream(folder, "the", tokenizer="byt5")
    own = str(trained / "model")
    assert kilnlm.generate(folder, "the", tokenizer=own) == kilnlm.generate(trained, "the")


def test_a_prompts_special_tokens_stay_text_where_the_tokenizer_says_so(tmp_path):
    folder = write_model_folder(
        tmp_path / "model", Variation(tokenizer_config={"split_special_tokens": True})
    )
    loaded = InferenceModel(folder, device="cpu", trusted=False)
    ids = loaded.text_generator(loaded.require_tokenizer(None)).encode_prompt("a</s>b")
    assert ids == transformers.AutoTokenizer.from_pretrained(folder).encode("a</s>b") and len(ids) > 3
