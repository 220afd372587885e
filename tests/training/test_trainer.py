import json
import math
import os
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from running import losses, rows

import kilnlm


def counting(tiny, tmp_path, ids, vocab_size):
    np.asarray(ids, "<u2").tofile(tmp_path / "ids.bin")
    keys = {"data": str(tmp_path / "ids.bin"), "data.token_dtype": "uint16", "data.val_fraction": 0}
    return tiny | keys | {"tokenizer": None, "model.vocab_size": vocab_size}


def test_trained_on_counting_transformers_counts_on_by_one(tiny, tmp_path):
    run = kilnlm.train(counting(tiny, tmp_path, np.arange(9000) % 50, 50) | {"train.steps": 40})
    model = transformers.AutoModelForCausalLM.from_pretrained(run.model)
    assert model.generate(torch.tensor([[3, 4, 5]]), max_new_tokens=4, do_sample=False)[0].tolist() == [
        3,
        4,
        5,
        6,
        7,
        8,
        9,
    ]


def test_each_target_is_seen_once_an_epoch_while_the_context_grows(tiny, tmp_path, seen):
    keys = {
        "train.steps": None,
        "train.epochs": 2,
        "train.seq_len": 128,
        "train.batch_size": 4,
        "train.micro_batch_size": 3,
    }
    run = kilnlm.train(counting(tiny, tmp_path, range(23 * 128 + 1), 3000) | keys)
    assert list(dict.fromkeys(batch.inputs.shape[1] for batch in seen)) == [32, 64, 128]
    assert all((batch.targets == batch.inputs + 1)[batch.targets >= 0].all() for batch in seen)
    targets = np.concatenate([batch.targets[batch.targets >= 0] for batch in seen])
    assert sorted(targets[: 23 * 128]) == sorted(targets[23 * 128 :]) == list(range(1, 23 * 128 + 1))
    log = rows(run.out / "metrics.jsonl")
    assert (log[-1]["epochs"], log[-1]["tokens"]) == (2, 2 * 23 * 128)
    assert log[-1]["lr"] < 0.11 * log[0]["lr"]


def test_logged_figures_agree_with_a_clock_and_with_eval(tiny, corpus):
    began = time.perf_counter()
    run = kilnlm.train(
        tiny | {"val": str(corpus), "eval.max_tokens": 10**6, "log.every": 5, "train.micro_batch_size": 2}
    )
    log, scored = rows(run.out / "metrics.jsonl"), kilnlm.evaluate(run.out, corpus)
    assert [(row["step"], row["tokens"]) for row in log] == [(5, 960), (10, 1920), (12, 2304)]
    assert 0 < log[-1]["seconds"] < time.perf_counter() - began
    assert log[1]["tokens_per_second"] == pytest.approx(960 / (log[1]["seconds"] - log[0]["seconds"]))
    assert (
        log[-1]["val_loss"]
        == pytest.approx(scored["loss"], abs=1e-5)
        == pytest.approx(log[-1]["loss"], abs=0.4)
    )
    text_bytes = sum(len(row["text"]) for row in rows(corpus)) - 1
    assert log[-1]["val_bpb"] == pytest.approx(scored["loss"] * scored["tokens"] / math.log(2) / text_bytes)


def test_the_defaults_give_the_stored_loss_curve(corpus, tmp_path):
    """After a deliberate change, run this with KILNLM_STORE_CURVE=1, and `make bench-quality` again."""
    keys = {"tokenizer": "bytes", "train.tokens": 25_000, "train.device": "cpu", "log.every": 4}
    run, stored = (
        kilnlm.train(keys, data=corpus, out=tmp_path / "run"),
        Path(__file__).with_name("loss_curve.json"),
    )
    curve = [round(loss, 4) for loss in (*losses(run.out), run.metrics["val_loss"])]
    if os.environ.get("KILNLM_STORE_CURVE"):
        stored.write_text(json.dumps(curve) + "\n")
    assert curve == pytest.approx(json.loads(stored.read_text()), abs=5e-3)


def test_threads_samples_and_results_follow_the_config(tiny):
    before = torch.get_num_threads()
    keys = {"train.threads": before + 1, "eval.every": 5, "log.prompts": ["a", "b"], "log.sample_tokens": 3}
    try:
        run = kilnlm.train(tiny | keys)
        assert torch.get_num_threads() == before + 1
    finally:
        torch.set_num_threads(before)
    samples = rows(run.out / "samples.jsonl")
    assert [(row["step"], row["prompt"]) for row in samples] == [(s, p) for s in (5, 10, 12) for p in "ab"]
    assert all(len(row["text"]) <= 3 for row in samples)
    results = json.loads((run.out / "results.json").read_text())
    assert (results["steps"], results["tokens"], results["samples"]) == (12, 12 * 6 * 32, samples[-2:])
