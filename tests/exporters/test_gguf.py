"""Against the real llama.cpp, where it is on the PATH."""

import json
import shutil

import gguf
import pytest
import tokenizers
import torch
import transformers
from exporters import llama_cpp
from exporters.llama_cpp import needs_llama_cpp
from model_folders import (
    EOS,
    TEMPLATE,
    TOOL_TEMPLATE,
    VARIATIONS,
    Variation,
    edit_json,
    random_variation,
    write_model_folder,
)
from running import rows

import kilnlm
from kilnlm import UserError
from kilnlm.runtime import notices
from kilnlm.tokenizers import load_tokenizer

TEXT = "the cat's  naïve 中文 🙂\n\n  x = 12345;\tIt'LL do"


def assert_same_ids(file, run):
    assert llama_cpp.tokenize(file, TEXT, "--no-bos") == load_tokenizer(str(run / "model")).encode(TEXT)


def assert_same_text(file, run, prompt="5: the cat sees a river. my"):
    ours = kilnlm.generate(run, prompt, temperature=0, max_new_tokens=14)
    theirs = llama_cpp.complete(file, prompt, 14)
    assert theirs.removeprefix("<s>").strip() == ours.strip() != prompt


@needs_llama_cpp
@pytest.mark.parametrize("dtype", ["f32", "f16", "q8_0"])
def test_llama_cpp_gives_our_ids_and_text(trained, tmp_path, dtype):
    file = kilnlm.export(trained, tmp_path / "model.gguf", format="gguf", dtype=dtype)
    assert {tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors} == {"F32", dtype.upper()}
    assert_same_ids(file, trained)
    assert_same_text(file, trained)


def sentencepiece_like(corpus, path):
    model = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    model.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    special = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    model.train_from_iterator(
        [row["text"] for row in rows(corpus)],
        tokenizers.trainers.BpeTrainer(vocab_size=330, special_tokens=special),
    )
    spec, space = json.loads(model.to_str()), {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    spec["added_tokens"], spec["pre_tokenizer"] = spec["added_tokens"][:3], None
    spec["normalizer"] = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, space]}
    back = [space | {"pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}, {"type": "Fuse"}]
    spec["decoder"] = {"type": "Sequence", "decoders": back}
    path.write_text(json.dumps(spec))
    return str(path)


@needs_llama_cpp
@pytest.mark.parametrize(
    "keys",
    [
        {
            "model.arch": "qwen3",
            "model.head_dim": 16,
            "model.tie_word_embeddings": False,
            "model.vocab_size": 320,
        },
        {"model.rope_scaling": {"original_max_position_embeddings": 16}, "tokenizer": "byt5"},
        {"tokenizer": sentencepiece_like, "data.marks": "bos_eos"},
    ],
    ids=["qwen3, bytes, padded", "scaled rope, byt5", "sentencepiece"],
)
def test_other_models_and_tokenizers(tiny, corpus, tmp_path, keys):
    if callable(keys.get("tokenizer")):
        keys = keys | {"tokenizer": keys["tokenizer"](corpus, tmp_path / "tokenizer.json")}
    run = kilnlm.train(tiny | {"train.steps": 50, "train.seq_len": 64} | keys).out
    file = kilnlm.export(run, tmp_path / "model.gguf", format="gguf")
    assert_same_ids(file, run)
    assert_same_text(file, run)


def test_what_llama_cpp_would_get_wrong_is_refused(tiny, trained, tmp_path):
    folder = shutil.copytree(trained / "model", tmp_path / "model")
    spec = json.loads((folder / "tokenizer.json").read_text())
    (folder / "tokenizer.json").write_text(json.dumps(spec | {"normalizer": {"type": "Lowercase"}}))
    with pytest.raises(UserError, match="would give other ids"):
        kilnlm.export(folder, tmp_path / "a.gguf", format="gguf")
    with pytest.raises(UserError, match="Llama and Qwen3"):
        kilnlm.export(
            kilnlm.train(tiny | {"model.arch": "pmnet", "train.steps": 1}).out,
            tmp_path / "a.gguf",
            format="gguf",
        )
    assert not list(tmp_path.glob("*gguf*"))


FOLDERS = VARIATIONS | {f"random {seed}": random_variation(seed) for seed in range(12)}


def needs_transformers(variation):
    has_linear_rope = (variation.config.get("rope_scaling") or {}).get("type") == "linear"
    return variation.model_type == "mistral" or has_linear_rope or variation.config.get("attention_bias")


@needs_llama_cpp
@pytest.mark.parametrize("variation", FOLDERS.values(), ids=FOLDERS)
def test_a_folder_runs_in_llama_cpp_as_in_transformers_or_is_refused(tmp_path, variation):
    folder = write_model_folder(tmp_path / "model", variation)
    file = tmp_path / "model.gguf"
    try:
        kilnlm.export(folder, file, format="gguf")
    except UserError as error:
        assert "llama.cpp" in str(error) and not file.exists()
        has_scaled_qwen3 = variation.model_type == "qwen3" and "llama3" in str(variation.config)
        assert (
            needs_transformers(variation)
            or has_scaled_qwen3
            or variation.tokenizer_config.get("add_prefix_space")
        )
        return
    prompt = "the tea is hot, and 12 é中 🙂\n of the kiln. " * 2
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    expected_ids = transformers.AutoTokenizer.from_pretrained(folder).encode(prompt)
    ids, logits = llama_cpp.ids_and_last_logits(file, prompt)
    warned_of_eos = any("appends EOS" in notice.text for notice in notices.collected())
    assert ids + [EOS] * warned_of_eos == expected_ids
    torch.testing.assert_close(
        torch.tensor(logits), model(torch.tensor([ids])).logits[0, -1], rtol=0, atol=2e-3
    )
    assert llama_cpp.stop_ids(file) >= set(
        torch.tensor(model.generation_config.eos_token_id).flatten().tolist()
    )


@needs_llama_cpp
def test_llama_cpp_stops_at_six_ids_and_more_get_a_warning(tmp_path):
    stop_ids = [2, 300, 301, 302, 303, 304, 305]
    folder = write_model_folder(tmp_path / "model", Variation(generation_config={"eos_token_id": stop_ids}))
    file = kilnlm.export(folder, tmp_path / "model.gguf", format="gguf")
    assert llama_cpp.stop_ids(file) == set(stop_ids[:6])
    assert ["llama.cpp may run on past [305]" in notice.text for notice in notices.collected()] == [True]


@pytest.mark.parametrize("template_in", [None, "tokenizer_config", "named_files"])
def test_the_chat_templates_are_kept(tmp_path, template_in):
    folder = write_model_folder(tmp_path / "model", Variation(template_in=template_in))
    fields = gguf.GGUFReader(kilnlm.export(folder, tmp_path / "model.gguf", format="gguf")).fields
    found = {key: fields[key].contents() for key in fields if key.startswith("tokenizer.chat_template")}
    expected = {"tokenizer.chat_template": TEMPLATE} if template_in else {}
    if template_in == "named_files":
        expected |= {
            "tokenizer.chat_template.tool_use": TOOL_TEMPLATE,
            "tokenizer.chat_templates": ["tool_use"],
        }
    assert found == expected


@needs_llama_cpp
def test_the_name_of_the_file_does_not_change_the_ids(trained, tmp_path):
    assert_same_ids(kilnlm.export(trained, tmp_path / "delphi3.gguf", format="gguf"), trained)


@pytest.mark.parametrize("change", [{"vocab_size": 300}, {"intermediate_size": 48}, {"num_hidden_layers": 3}])
def test_parts_that_do_not_belong_together_are_refused(tmp_path, change):
    folder = write_model_folder(tmp_path / "model")
    edit_json(folder / "config.json", **change)
    with pytest.raises(UserError, match="do not belong together"):
        kilnlm.export(folder, tmp_path / "model.gguf", format="gguf")
