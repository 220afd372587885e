"""What earlier releases have left on users' disks still opens.

Each folder `version-N` is a run that was stopped halfway by the release that introduced that format.
Each folder `release-X.Y.Z` holds finished models and cache entries; `store_release.py` makes one.
"""

import hashlib
import json
import shutil
from pathlib import Path

import gguf
import pytest
import torch
from running import losses, rows, without_shape
from safetensors.torch import load_file

import kilnlm
from kilnlm.api.arguments import merge_config

HERE = Path(__file__).parent
RELEASE = HERE / "release-0.1.0"
ARCHITECTURES = ["llama", "qwen3", "pmnet", "bit"]


@pytest.mark.parametrize("version", ["version-1"])
def test_a_stored_run_finishes_as_it_would_have(version, corpus, tmp_path):
    run = shutil.copytree(HERE / version, tmp_path / "run")
    assert kilnlm.generate(run, "the", max_new_tokens=3).startswith("the")
    finished = kilnlm.resume(run, data=corpus)
    unbroken = rows(run / "unbroken.jsonl")
    assert losses(run) == pytest.approx([row["loss"] for row in unbroken], abs=1e-3)
    assert finished.metrics["val_loss"] == pytest.approx(unbroken[-1]["val_loss"], abs=1e-3)
    assert kilnlm.report(run).exists()


def expected_of(arch):
    return json.loads((RELEASE / "expected" / f"{arch}.json").read_text())


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_a_stored_model_gives_the_same_logits_text_and_loss(arch):
    folder = RELEASE / "models" / arch
    expected = expected_of(arch)
    logits = kilnlm.load(folder)(torch.tensor([expected["ids"]])).logits
    torch.testing.assert_close(logits[0, -1], torch.tensor(expected["last_logits"]), rtol=0, atol=1e-4)
    assert kilnlm.generate(folder, expected["prompt"], temperature=0, max_new_tokens=18) == expected["greedy"]
    evaluation = kilnlm.evaluate(folder, RELEASE / "corpus.jsonl")
    assert evaluation.keys() == expected["evaluation"].keys()
    for key in ("loss", "perplexity", "bits_per_byte", "tokens", "seq_len"):
        assert evaluation[key] == pytest.approx(expected["evaluation"][key], abs=1e-4)


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_a_stored_model_exports_as_it_was(arch, tmp_path):
    folder = RELEASE / "models" / arch
    exported = kilnlm.export(folder, tmp_path / "hf", verify=arch in ("llama", "qwen3"))
    assert {path.name for path in exported.iterdir()} == {path.name for path in folder.iterdir()}
    torch.testing.assert_close(
        load_file(exported / "model.safetensors"), load_file(folder / "model.safetensors"), rtol=0, atol=0
    )
    for path in folder.glob("*config.json"):
        assert json.loads((exported / path.name).read_text()) == json.loads(path.read_text())
    assert (exported / "README.md").read_text() == (folder / "README.md").read_text()


@pytest.mark.parametrize("arch", ["llama", "qwen3"])
def test_a_stored_model_exports_to_gguf(arch, tmp_path):
    folder = RELEASE / "models" / arch
    reader = gguf.GGUFReader(kilnlm.export(folder, tmp_path / "model.gguf", format="gguf"))
    tensors = {tensor.name: tensor.data for tensor in reader.tensors}
    weights = load_file(folder / "model.safetensors")
    assert reader.fields["general.architecture"].contents() == arch
    assert len(tensors) == len(weights)
    assert (tensors["token_embd.weight"] == weights["model.embed_tokens.weight"].numpy()).all()


def install_cache_entries(cache, corpus):
    """Under the names that the release would have given them for this copy of the corpus."""
    stat = corpus.stat()
    stamp = f"{corpus}:{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}"
    for kind in ("tokenizer", "tokens"):
        recipe = (RELEASE / "cache" / f"{kind}.json").read_text()
        recipe = recipe.replace('"PATH"', json.dumps(str(corpus))).replace('"STAMP"', json.dumps(stamp))
        digest = hashlib.sha256(recipe.encode()).hexdigest()
        shutil.copytree(RELEASE / "cache" / kind, cache / f"{kind}-{digest[:20]}")


def modification_times(cache):
    files = [path for path in cache.rglob("*") if path.is_file() and not path.name.endswith("lock")]
    return {path: path.stat().st_mtime_ns for path in files}


def test_a_stored_token_cache_is_used_as_it_is(tiny, tmp_path):
    corpus = Path(shutil.copy(RELEASE / "corpus.jsonl", tmp_path)).resolve()
    cache = tmp_path / "stored"
    install_cache_entries(cache, corpus)
    installed = modification_times(cache)
    keys = tiny | {"data": str(corpus), "tokenizer": "bpe:280", "train.steps": 4}

    from_stored = kilnlm.train(keys | {"data.cache_dir": str(cache)})
    assert modification_times(cache) == installed
    keys["data.pipeline_version"] = 2  # a new BPE of a later one gives two of its ids to the chat markers
    afresh = kilnlm.train(keys | {"data.cache_dir": str(tmp_path / "new"), "out": str(tmp_path / "afresh")})
    assert losses(from_stored.out) == losses(afresh.out)
    assert from_stored.metrics["val_loss"] == afresh.metrics["val_loss"]


def test_a_branch_onto_a_copy_of_the_data_keeps_the_rules_of_its_origin(corpus, tmp_path, capsys):
    run = shutil.copytree(HERE / "version-1", tmp_path / "run")
    branch = kilnlm.train(branch_from=str(run), data=str(corpus), out=str(tmp_path / "branch"))
    assert "on the same data" in capsys.readouterr().err
    assert "pipeline_version: 1" in (branch.out / "config.yaml").read_text()


def test_a_stored_config_as_a_recipe_keeps_its_rules_unless_it_gets_other_data(corpus):
    recipe = HERE / "version-1/config.yaml"
    assert merge_config(recipe, {}).data.pipeline_version == 1
    assert merge_config(recipe, {"data": str(corpus)}).data.pipeline_version == 3


def test_a_fine_tune_is_told_that_an_earlier_split_was_another(tiny, tmp_path, capsys):
    (text := tmp_path / "one.txt").write_text(" ".join(f"word{number}" for number in range(3000)))
    keys = tiny | {"data": str(text), "train.steps": 2, "data.pipeline_version": 1}
    base = kilnlm.train(keys).out
    for version, is_told in ((1, False), (2, True)):
        tuned = {"model.init_from": str(base), "data.pipeline_version": version, "out": f"{base}-{version}"}
        kilnlm.train(without_shape(keys) | tuned)
        assert ("--data.pipeline_version 1" in capsys.readouterr().err) == is_told
