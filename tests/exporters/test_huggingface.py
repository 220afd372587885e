import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from running import rows, weights
from safetensors.torch import load_file

import kilnlm
from kilnlm import UserError

TEXT = "the cat sees naïve 中文\n  x"
IN_VERSION_4 = """
import json, sys, torch, transformers
assert transformers.__version__.startswith("4.57")
found = []
for folder in sys.argv[2:]:
    ids = transformers.AutoTokenizer.from_pretrained(folder).encode(sys.argv[1])
    found.append([ids, transformers.AutoModelForCausalLM.from_pretrained(folder)(torch.tensor([ids])).logits.tolist()])
print(json.dumps(found))
"""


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
    done = subprocess.run(
        [sys.executable, "-c", IN_VERSION_4, TEXT, *folders],
        env=os.environ | {"PYTHONPATH": str(older)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    for folder, (ids, logits) in zip(folders, json.loads(done.stdout), strict=True):
        assert transformers.AutoTokenizer.from_pretrained(folder).encode(TEXT) == ids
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
        pytest.skip(str(error))
    config = json.loads((folder / "config.json").read_text())
    assert config["eos_token_id"] == config["bos_token_id"] == 50256
    (folder / "config.json").write_text(json.dumps(config | {"eos_token_id": 0}))
    mended = kilnlm.export(folder, tmp_path / "mended")
    assert "gives eos_token_id as 0" in capsys.readouterr().err
    assert transformers.GenerationConfig.from_pretrained(mended).eos_token_id == 50256


def test_generation_in_transformers_stops_at_the_end_of_a_document(tiny, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "one two"}\n' * 200)
    folder = kilnlm.train(tiny | {"data": str(tmp_path / "a.jsonl"), "train.steps": 30}).model
    ids = transformers.AutoModelForCausalLM.from_pretrained(folder).generate(
        torch.tensor([list(b"one")]), max_new_tokens=50
    )
    assert ids[0].tolist() == [*b"one two", 256]
    assert kilnlm.generate(folder, "one", temperature=0) == "one two"


def test_a_dtype_shards_and_the_card(trained, tmp_path, capsys):
    folder = kilnlm.export(trained, tmp_path / "out", dtype="bf16", shard_size=30_000, verify=True)
    assert "loads the export" in capsys.readouterr().err
    shards = [load_file(path) for path in folder.glob("model-*.safetensors")]
    assert len(shards) > 2
    expected = {name: tensor.bfloat16() for name, tensor in weights(trained).items()}
    torch.testing.assert_close(
        {name: tensor for shard in shards for name, tensor in shard.items()}, expected, rtol=0, atol=0
    )
    card, last = (folder / "README.md").read_text(), rows(trained / "metrics.jsonl")[-1]
    assert all(
        fact in card
        for fact in (
            "corpus.jsonl",
            "30,720 in 80 steps",
            "| Hardware | 1 x ",
            "Training time",
            f"{last['val_bpb']:.4f}",
        )
    )
    with pytest.raises(UserError, match="exists already"):
        kilnlm.export(trained, folder)


def test_pickled_weights_are_not_read(trained, tmp_path):
    folder = shutil.copytree(trained / "model", tmp_path / "model")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(UserError, match="Pickled weights"):
        kilnlm.load(folder)
