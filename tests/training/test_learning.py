"""What a run learns, sees and logs."""

import json
import math
import os
import time
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from running import TINY, losses, rows, same_weights, saved_steps, weights

import kilnlm
from kilnlm import UserError
from kilnlm.config.schema import OptimConfig
from kilnlm.training.engine import Engine
from kilnlm.training.optim.muon import orthogonalise
from kilnlm.training.optim.schedules import lr_factor

ADAMW = {"optim.name": "adamw"}


@pytest.fixture
def seen(monkeypatch):
    """The batches of the training steps."""
    batches, measure = [], Engine.measure

    def noting(self, pieces, *rest):
        batches.extend(batch for _, batch in pieces)
        return measure(self, pieces, *rest)

    monkeypatch.setattr(Engine, "measure", noting)
    return batches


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


@pytest.mark.parametrize("micro", [1, 4])
def test_adamw_steps_equal_a_plain_transformers_loop(tiny, tmp_path, seen, micro):
    """On rows of unequal lengths, where a mean of means would differ."""
    keys = (
        tiny
        | ADAMW
        | {"data.layout": "rows", "train.seq_len": 100, "optim.schedule": "constant", "optim.warmup_steps": 0}
    )
    start = kilnlm.train(keys | {"out": str(tmp_path / "start"), "train.steps": 2}).model
    seen.clear()
    keys |= {
        "model.init_from": str(start),
        "train.steps": 5,
        "train.micro_batch_size": micro,
        "optim.lr": 0.01,
        "optim.clip": 0.5,
    }
    run, model = kilnlm.train(keys), transformers.AutoModelForCausalLM.from_pretrained(start)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == ndim], "weight_decay": decay}
        for ndim, decay in ((2, 0.1), (1, 0))
    ]
    optimiser = torch.optim.AdamW(groups, lr=0.01, betas=(0.9, 0.95))
    inputs, targets = (
        torch.tensor(np.concatenate([getattr(batch, part) for batch in seen]))
        for part in ("inputs", "targets")
    )
    for row, x, y in zip(rows(run.out / "metrics.jsonl"), inputs.chunk(5), targets.chunk(5), strict=True):
        loss = torch.nn.functional.cross_entropy(model(x).logits.mT, y)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimiser.step()
        optimiser.zero_grad()
        assert (row["loss"], row["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
    for name, tensor in weights(run.out).items():
        torch.testing.assert_close(tensor, model.get_parameter(name).data, rtol=0, atol=5e-4)


def test_muon_steps_equal_torchs_own(tiny, tmp_path, seen):
    keys = tiny | {
        "optim.schedule": "constant",
        "optim.warmup_steps": 0,
        "optim.ns_steps": 5,
        "optim.clip": 0,
    }
    start = kilnlm.train(keys | {"out": str(tmp_path / "start")}).model
    seen.clear()
    settings = {"optim.lr": 0.01, "optim.momentum": 0.9, "optim.weight_decay": 0.5, "optim.adam_lr": 1e-9}
    run, model = (
        kilnlm.train(keys | settings | {"model.init_from": str(start), "train.steps": 3}),
        kilnlm.load(start),
    )
    matrices = {name: parameter for name, parameter in model.named_parameters() if "_proj" in name}
    optimiser = torch.optim.Muon(matrices.values(), lr=0.01, momentum=0.9, weight_decay=0.5)
    for batch in seen:
        model.zero_grad()
        model(torch.tensor(batch.inputs), targets=torch.tensor(batch.targets)).loss.backward()
        optimiser.step()
    before, ours = weights(start.parent), weights(run.out)
    for name, theirs in matrices.items():  # torch iterates in bf16
        assert (ours[name] - theirs).norm() < 0.15 * (theirs - before[name]).norm(), name


def test_newton_schulz_brings_singular_values_near_one():
    for shape in ((3, 20, 50), (3, 50, 20)):
        values = torch.linalg.svdvals(orthogonalise(1e-6 * torch.randn(shape), torch.float32, 5))
        assert values.min() > 0.6 and values.max() < 1.25
    assert not orthogonalise(torch.zeros(1, 4, 4), torch.float32, 5).any()


def test_words_with_like_neighbours_start_close_together(tiny):
    run = kilnlm.train(
        tiny
        | {"tokenizer": "bpe:330", "train.counted_tokens": 10**6, "train.steps": 1, "optim.adam_lr": 1e-9}
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.model)
    ids = [tokenizer.encode(word) for word in (" sees", " likes", " finds", " cat", " hill", " food")]
    vectors = torch.nn.functional.normalize(
        weights(run.out)["model.embed_tokens.weight"][torch.tensor(ids)[:, 0]]
    )
    alike = vectors @ vectors.T
    assert alike[:3, :3].min() > 0.8 > 0.5 > alike[:3, 3:].max()
    assert losses(run.out)[0] == pytest.approx(math.log(len(tokenizer)), rel=0.15)


def test_the_finished_weights_are_the_stated_average(tiny, tmp_path):
    keys = tiny | {"optim.schedule": "constant", "checkpoint.every": 1, "checkpoint.keep": "all"}
    plain = kilnlm.train(keys | {"out": str(tmp_path / "plain")}).out
    steps = [kilnlm.load(plain / f"checkpoints/step-{step:08}").lm_head.weight for step in range(1, 13)]
    average = steps[0]
    for weight in steps[1:]:
        average = average.lerp(weight, 1 - math.exp(-1 / 12 / 0.25))
    torch.testing.assert_close(
        kilnlm.load(kilnlm.train(keys | {"optim.average": 0.25}).out).lm_head.weight, average
    )


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_low_precision_computes_alike_and_moves_float32_weights(tiny, tmp_path, precision):
    keys = tiny | ADAMW | {"optim.lr": 3e-4}
    run = kilnlm.train(keys | {"train.precision": precision})
    assert losses(run.out) == pytest.approx(
        losses(kilnlm.train(keys | {"out": str(tmp_path / "full")}).out), abs=0.02
    )
    assert all(
        tensor.dtype == torch.float32 and len(tensor.unique()) > 8 for tensor in weights(run.out).values()
    )


def test_fp16_halves_its_loss_scale_until_nothing_overflows(tiny, monkeypatch):
    monkeypatch.setattr("kilnlm.training.engine._FIRST_LOSS_SCALE", 2.0**24)
    run = kilnlm.train(tiny | {"train.precision": "fp16", "train.steps": 25})
    skipped = [row["step"] for row in rows(run.out / "events.jsonl") if "overflowed" in row.get("reason", "")]
    assert skipped[:2] == [1, 2] and len(skipped) < 12
    assert losses(run.out)[-1] < losses(run.out)[0] - 1


def factors(steps, **keys):
    return [lr_factor(OptimConfig(**keys), step, step / steps, (step + 1) / steps) for step in range(steps)]


def test_schedules():
    assert factors(10, warmup_steps=2, decay_fraction=0.5) == pytest.approx(
        [0.5, 1, 1, 1, 1, 1, 0.8, 0.6, 0.4, 0.2]
    )
    assert factors(5, schedule="linear", warmup_steps=1) == pytest.approx([1, 1, 0.75, 0.5, 0.25])
    assert factors(4, schedule="constant", warmup_fraction=0.5) == [0.5, 1, 1, 1]
    cosine = [(1 + math.cos(math.pi * step / 90)) / 2 for step in range(90)]
    assert factors(100, schedule="cosine", warmup_steps=10)[10:] == pytest.approx(cosine)
    optimiser = torch.optim.SGD([torch.zeros(1, requires_grad=True)], momentum=0.9)
    theirs = torch.optim.lr_scheduler.OneCycleLR(optimiser, 1.0, total_steps=100, pct_start=0.1)
    for ours in factors(100, schedule="onecycle", warmup_steps=10, final_lr_fraction=1 / 250_000):
        assert ours == pytest.approx(theirs.get_last_lr()[0])
        optimiser.step()
        theirs.step()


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


def test_the_best_checkpoint_is_kept_and_can_be_the_model(tiny, tmp_path):
    (tmp_path / "other.txt").write_text("the QUICK BROWN FOX " * 30)
    keys = {
        "train.steps": 40,
        "eval.every": 2,
        "checkpoint.every": 10,
        "checkpoint.keep": 2,
        "checkpoint.export": "best",
    }
    run = kilnlm.train(tiny | keys | {"val": str(tmp_path / "other.txt")})
    best = min(
        (row for row in rows(run.out / "metrics.jsonl") if "val_loss" in row), key=lambda row: row["val_loss"]
    )
    assert best["step"] < 30 and saved_steps(run.out) == sorted({best["step"], 8, 30, 40})
    assert kilnlm.evaluate(run.out, tmp_path / "other.txt", **{"eval.max_tokens": 512})[
        "loss"
    ] == pytest.approx(best["val_loss"])


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model.vocab_size": 100}, "the tokenizer has 257"),
        ({"train.batch_size": 10**5}, "less than one batch"),
        ({"data.text_field": "body"}, "text"),
        ({"checkpoint.export": "best", "data.val_fraction": 0}, "nothing is held out"),
    ],
)
def test_the_impossible_is_refused_and_leaves_nothing(tiny, keys, message):
    with pytest.raises(UserError, match=message):
        kilnlm.train(tiny | keys)
    assert not Path(tiny["out"]).exists()


def test_a_list_of_strings_and_a_dataset_train_as_their_file_does(tiny, corpus, tmp_path):
    import datasets

    texts, from_file = [row["text"] for row in rows(corpus)], kilnlm.train(tiny)
    for name, data in (("list", texts), ("dataset", datasets.Dataset.from_dict({"text": texts}))):
        run = kilnlm.train(TINY, data=data, out=tmp_path / name)
        assert same_weights(run.out, from_file.out)
        assert kilnlm.train(TINY, data=data, out=tmp_path / name).metrics == run.metrics
    assert kilnlm.evaluate(run.out, texts)["loss"] == kilnlm.evaluate(run.out, corpus)["loss"]
    with pytest.raises(UserError, match=r"absent\.txt"):
        kilnlm.train(TINY, data=[str(corpus), "absent.txt"], out=tmp_path / "paths")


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
