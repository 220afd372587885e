"""Each recipe, shrunk, on its own kind of source, through a resume to generation."""

import gzip
import json

import datasets
import numpy as np
import pytest
from running import losses, rows, same_weights, stopped

import kilnlm
from kilnlm import UserError
from kilnlm.api.arguments import merge_config

SHORT = {
    "train.batch_size": 4,
    "train.seq_len": 32,
    "optim.warmup_steps": 2,
    "optim.lr": 0.01,
    "log.every": 1,
    "train.device": "cpu",
}
LLAMA = SHORT | {"model.hidden_size": 48, "model.num_hidden_layers": 2, "tokenizer": "bytes"}


def trained_in_two_parts(name, keys, folder):
    whole = kilnlm.train(name, **keys, out=folder / "whole")
    stopped(merge_config(name, keys | {"out": folder / "parts"}).given(), 3)
    run = kilnlm.resume(folder / "parts")
    assert same_weights(run.out, whole.out)
    assert min(losses(run.out)[-3:]) < losses(run.out)[0]
    assert rows(run.out / "metrics.jsonl")[-1]["lr"] < 0.001
    return run


def test_apex_on_raw_uint32(corpus, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=r"train\.bin.*--data"):
        kilnlm.train("apex-350m")
    for name in ("train.bin", "val.bin"):
        np.frombuffer(corpus.read_bytes()[: 9000 if name == "train.bin" else 500], np.uint8).astype(
            "<u4"
        ).tofile(name)
    sizes = {
        "model.hidden_size": 32,
        "model.intermediate_size": 64,
        "model.vocab_size": 320,
        "train.steps": 10,
    }
    run = trained_in_two_parts("apex-350m", LLAMA | sizes, tmp_path)
    assert run.metrics["val_loss"] < 5 and len(kilnlm.generate(run.out, "the", max_new_tokens=5)) > 3


def test_arc_streamed_from_the_hub(corpus, tmp_path, hub):
    hub.add("ThomasTheMaker/Arc-Corpus", {"data/train-00000.jsonl": corpus.read_bytes()})
    run = trained_in_two_parts(
        "arc-100m", LLAMA | {"model.intermediate_size": 64, "data.max_rows": 25}, tmp_path
    )
    assert run.metrics["epochs"] == 1 and len(kilnlm.generate(run.out, "the", max_new_tokens=5)) > 3


def test_nanomind_on_gzipped_lines(corpus, tmp_path, capsys):
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(corpus.read_bytes() + b'{"text": "short"}\n'))
    run = trained_in_two_parts(
        "nanomind", LLAMA | {"data_path": str(tmp_path / "a.jsonl.gz"), "max_steps": 10}, tmp_path
    )
    assert "skipped 1 (too short)" in capsys.readouterr().err
    assert kilnlm.load(run.out).shape.intermediate_size == int(2.2 * 48) and run.metrics["perplexity"] < 100
    assert len(kilnlm.generate(run.out, "the", max_new_tokens=5)) > 3


@pytest.mark.parametrize("name", ["pmnet-copy", "pmnet-copy-no-memory"])
def test_pmnet_on_saved_data_sets_with_labels(name, tmp_path):
    for split, count in (("train", 8), ("val", 5)):
        halves = np.random.RandomState(count).randint(3, 9, (count, 5)).tolist()
        columns = {
            "input_ids": [[*half, 2, *half, 0] for half in halves],
            "attention_mask": [[1] * 11 + [0]] * count,
            "labels": [[-100] * 6 + half + [-100] for half in halves],
        }
        datasets.Dataset.from_dict(columns).save_to_disk(tmp_path / split)
    sizes = {
        "hidden_size": 16,
        "intermediate_size": 32,
        "num_hidden_layers": 4,
        "head_dim": 4,
        "memory_size": 8,
    }
    keys = SHORT | {
        "data": tmp_path / "train",
        "val": tmp_path / "val",
        "model": sizes,
        "eval.every": 5,
        "log.trackers": [],
    }
    run = trained_in_two_parts(name, keys, tmp_path)
    assert (run.metrics["step"], list(run.metrics["val_by_distance"])) == (20, ["5"])
    exported = kilnlm.export(run.out, tmp_path / "exported")
    assert kilnlm.generate(exported, "ab", max_new_tokens=5, temperature=0) == kilnlm.generate(
        run.out, "ab", max_new_tokens=5, temperature=0
    )


def test_bit_on_rows_of_wikitext(corpus, tmp_path, hub):
    card = "---\nconfigs: [{config_name: wikitext-103-raw-v1, data_files: raw/train*}]\n---\n"
    hub.add("Salesforce/wikitext", {"README.md": card.encode(), "raw/train.jsonl": corpus.read_bytes()})
    sizes = {"d_model": 16, "nhead": 2, "num_layers": 2, "dim_feedforward": 32, "chunk_size": 16}
    keys = SHORT | {"model": sizes, "train.seq_len": 63, "train.steps": 20, "log.sample_tokens": 2}
    run = trained_in_two_parts("bit-1b", keys, tmp_path)
    results = json.loads((run.out / "results.json").read_text())
    assert (results["parameters"], results["steps"], results["final_loss"]) == (4514, 20, losses(run.out)[-1])
    assert [sample["prompt"] for sample in results["samples"]][:2] == ["Hello world", "The quick brown fox"]
    assert (
        results["samples"][4]["telemetry"].keys()
        == {"negentropy", "lz_complexity", "symbiosis"}
        < run.metrics.keys()
    )
    exported = kilnlm.export(run.out, tmp_path / "exported")
    assert (
        kilnlm.generate(exported, "Hello world", max_new_tokens=18, temperature=0)
        == "Hello world" + results["samples"][0]["text"]
    )
