import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from model_folders import CHAT, VARIATIONS, Variation, write_model_folder
from running import weights, without_shape
from safetensors.torch import load_file

import kilnlm
from kilnlm import UserError
from kilnlm.cli.main import run

TEXT = "the cat sees naïve 中文\n  x"
IN_VERSION_4 = """
import json, kilnlm, sys, torch, transformers
assert transformers.__version__.startswith("4.57")
found = []
for folder in sys.argv[3:]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer.encode(sys.argv[1])
    if tokenizer.chat_template:
        ids += tokenizer.encode(tokenizer.apply_chat_template(json.loads(sys.argv[2]), tokenize=False))
        ids += sorted(tokenizer.all_special_ids)
    logits = transformers.AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([ids])).logits
    if folder.endswith("-export"):  # under 4, kilnlm reads the source as 5 does
        ours = kilnlm.load(folder.removesuffix("-export"))(torch.tensor([ids])).logits
        torch.testing.assert_close(ours, logits, rtol=0, atol=1e-4)
    found.append([ids, logits.tolist()])
print(json.dumps(found))
"""
LINEAR_ROPE = {"rope_type": "linear", "rope_theta": 33.0, "factor": 2.0}
FOR_VERSION_5_ALONE = {
    "theta": VARIATIONS["qwen3"],
    "scaled": Variation(
        adds_bos=True,
        added_in="tokenizer",
        tokenizer_config={"additional_special_tokens": ["<|end|>"]},
        config={"rope_parameters": LINEAR_ROPE},
    ),
    "no_class": Variation(declared_in="config"),
    "gpt_neox": Variation(
        model_type="gpt_neox",
        tied_as="embedding",
        config={"rope_parameters": LINEAR_ROPE | {"partial_rotary_factor": 0.5}},
    ),
    "gemma3": Variation(
        model_type="gemma3_text",
        config={
            "head_dim": 8,
            "layer_types": ["sliding_attention", "full_attention"],
            "rope_parameters": {
                "sliding_attention": {"rope_type": "default", "rope_theta": 5.0},
                "full_attention": LINEAR_ROPE,
            },
        },
    ),
}


def test_transformers_4_and_5_load_alike(tiny, tmp_path):
    older = Path(sys.prefix) / "transformers4"
    if not older.is_dir():
        pytest.skip("`make setup` installs transformers 4.57 beside the current one")
    variants = [
        {"model.rope_theta": 1e6, "tokenizer": "bpe:300", "data.marks": "bos_eos"},
        {"model.rope_scaling": {"original_max_position_embeddings": 16}, "model.tie_word_embeddings": False},
        {"model.arch": "qwen3", "model.rope_theta": 50, "tokenizer": "byt5"},
    ]
    folders = [
        kilnlm.train(tiny | keys | {"out": str(tmp_path / str(n))}).model for n, keys in enumerate(variants)
    ]
    for name in ("llama3_instruct", "added_tokens_decoder", "sentencepiece"):
        source = write_model_folder(tmp_path / name, VARIATIONS[name])
        keys = {"model.init_from": str(source), "tokenizer": "auto", "train.steps": 1, "out": f"{source}-run"}
        folders.append(kilnlm.train(without_shape(tiny) | keys).model)
    for name, variation in FOR_VERSION_5_ALONE.items():
        source = write_model_folder(tmp_path / name, variation)
        if variation.declared_in != "config":
            transformers.AutoTokenizer.from_pretrained(source).save_pretrained(source)
        folders.append(kilnlm.export(source, f"{source}-export", verify=True))
    done = subprocess.run(
        [sys.executable, "-c", IN_VERSION_4, TEXT, json.dumps(CHAT), *folders],
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(older), str(Path(kilnlm.__file__).parents[1])])},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    for folder, (ids, logits) in zip(folders, json.loads(done.stdout), strict=True):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        expected = tokenizer.encode(TEXT)
        if tokenizer.chat_template:
            expected += tokenizer.encode(tokenizer.apply_chat_template(CHAT, tokenize=False))
            expected += sorted(tokenizer.all_special_ids)
        assert ids == expected
        for model in (kilnlm.load(folder), transformers.AutoModelForCausalLM.from_pretrained(folder)):
            torch.testing.assert_close(
                model(torch.tensor([ids])).logits, torch.tensor(logits), rtol=0, atol=1e-4
            )


def test_special_ids_are_the_tokenizers_and_a_conflict_is_reported(tiny, tmp_path, capsys):
    try:
        folder = kilnlm.train(
            tiny | {"tokenizer": "openai-community/gpt2", "train.steps": 2, "log.prompts": []}
        ).model
    except UserError as error:
        if "openai-community/gpt2" not in str(error) or "Hub" not in str(error):
            raise
        pytest.skip("GPT-2's tokenizer cannot be downloaded")
    config = json.loads((folder / "config.json").read_text())
    assert config["eos_token_id"] == config["bos_token_id"] == 50256
    (folder / "config.json").write_text(json.dumps(config | {"eos_token_id": 0}))
    fixed = kilnlm.export(folder, tmp_path / "fixed")
    assert "gives eos_token_id as 0" in capsys.readouterr().err
    assert transformers.GenerationConfig.from_pretrained(fixed).eos_token_id == 50256


def test_generation_in_transformers_stops_at_the_end_of_a_document(tiny, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "one two"}\n' * 200)
    folder = kilnlm.train(tiny | {"data": str(tmp_path / "a.jsonl"), "train.steps": 30}).model
    ids = transformers.AutoModelForCausalLM.from_pretrained(folder).generate(
        torch.tensor([list(b"one")]), max_new_tokens=50
    )
    assert ids[0].tolist() == [*b"one two", 256]
    assert kilnlm.generate(folder, "one", temperature=0) == "one two"


def export_from_python(model, to, shard_size):
    kilnlm.export(model, to, shard_size=shard_size)


def export_from_the_command_line(model, to, shard_size):
    assert run(["export", str(model), "--to", str(to), "--shard-size", f"{shard_size // 1000}k"]) == 0


@pytest.mark.parametrize("export", [export_from_python, export_from_the_command_line])
@pytest.mark.parametrize("shard_size", [20_000, 50_000])
def test_shards_are_filled_up_to_their_size_and_transformers_loads_them(
    trained, tmp_path, export, shard_size
):
    folder = tmp_path / "out"
    export(trained, folder, shard_size)
    shards = {path.name: load_file(path) for path in sorted(folder.glob("*.safetensors"))}
    sizes = [sum(tensor.nbytes for tensor in shard.values()) for shard in shards.values()]
    assert len(shards) > 1
    for shard, size in zip(shards.values(), sizes, strict=True):
        assert size <= shard_size or len(shard) == 1
    assert all(size + following > shard_size for size, following in itertools.pairwise(sizes))

    index = json.loads((folder / "model.safetensors.index.json").read_text())
    assert index["weight_map"] == {name: file for file, shard in shards.items() for name in shard}
    assert index["metadata"]["total_size"] == sum(sizes)
    ids = torch.arange(20)[None]
    expected = kilnlm.load(trained)(ids).logits
    for model in (kilnlm.load(folder), transformers.AutoModelForCausalLM.from_pretrained(folder)):
        torch.testing.assert_close(model(ids).logits, expected, rtol=0, atol=1e-4)


def test_the_dtype_is_that_of_the_weights_and_of_the_config(trained, tmp_path, capsys):
    folder = kilnlm.export(trained, tmp_path / "out", dtype="bf16", verify=True)
    assert "loads the export" in capsys.readouterr().err
    expected = {name: tensor.bfloat16() for name, tensor in weights(trained).items()}
    torch.testing.assert_close(load_file(folder / "model.safetensors"), expected, rtol=0, atol=0)
    config = json.loads((folder / "config.json").read_text())
    assert config["dtype"] == config["torch_dtype"] == "bfloat16"


def test_the_exported_tokenizer_adds_bos_where_training_did(tiny, trained):
    with_bos = kilnlm.train(tiny | {"tokenizer": "bpe:300", "data.marks": "bos_eos", "train.steps": 1}).model
    for folder, adds_bos in ((with_bos, True), (trained / "model", False)):
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        assert (tokenizer.encode("the")[0] == tokenizer.bos_token_id) == adds_bos


def test_only_a_new_or_empty_folder_is_written(trained, tmp_path):
    kilnlm.export(trained, tmp_path)
    written = sorted(tmp_path.iterdir())
    for keys in ({"to": tmp_path}, {"to": tmp_path / "config.json", "format": "gguf"}):
        with pytest.raises(UserError, match="exists already"):
            kilnlm.export(trained, **keys)
    assert sorted(tmp_path.iterdir()) == written
