import json
import math

import numpy as np
import pytest
import torch
import transformers
from running import losses, rows, weights

import kilnlm
from kilnlm.training.engine import Engine

ADAMW = {"optim.name": "adamw"}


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
    optimizer = torch.optim.AdamW(groups, lr=0.01, betas=(0.9, 0.95))
    inputs, targets = (
        torch.tensor(np.concatenate([getattr(batch, part) for batch in seen]))
        for part in ("inputs", "targets")
    )
    for row, x, y in zip(rows(run.out / "metrics.jsonl")[1:], inputs.chunk(5), targets.chunk(5), strict=True):
        loss = torch.nn.functional.cross_entropy(model(x).logits.mT, y)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
        assert (row["loss"], row["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
    for name, tensor in weights(run.out).items():
        torch.testing.assert_close(tensor, model.get_parameter(name).data, rtol=0, atol=5e-4)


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
    monkeypatch.setattr("kilnlm.training.optim.loss_scaling._INITIAL_SCALE", 2.0**24)
    run = kilnlm.train(tiny | {"train.precision": "fp16", "train.steps": 25})
    skipped = [row["step"] for row in rows(run.out / "events.jsonl") if "overflowed" in row.get("reason", "")]
    assert skipped[:2] == [1, 2] and len(skipped) < 12
    assert losses(run.out)[-1] < losses(run.out)[0] - 1


def test_fp16_doubles_its_loss_scale_after_a_steady_stretch(tiny, monkeypatch):
    monkeypatch.setattr("kilnlm.training.optim.loss_scaling._INITIAL_SCALE", 4.0)
    monkeypatch.setattr("kilnlm.training.optim.loss_scaling._GROWTH_INTERVAL", 5)
    run = kilnlm.train(tiny | {"train.precision": "fp16"})
    assert json.loads((run.out / "checkpoints/step-00000012/state.json").read_text())["loss_scale"] == 16


def test_the_seed_decides_the_weights_and_the_order_of_the_data(tiny, tmp_path, seen):
    keys = tiny | {"train.steps": 1, "optim.lr": 1e-9, "train.counted_tokens": 0}
    runs = [kilnlm.train(keys | {"seed": seed, "out": str(tmp_path / str(seed))}) for seed in (0, 1)]
    first, second = (weights(run.out)["model.layers.0.mlp.up_proj.weight"] for run in runs)
    assert (first - second).abs().mean() > first.abs().mean()
    assert not np.array_equal(seen[0].inputs, seen[1].inputs)


def test_each_step_draws_new_dropout_masks(tiny, monkeypatch):
    draws, backward = [], Engine.backward_micro_batch

    def recording(*args):
        draws.append(torch.rand(()).item())
        return backward(*args)

    monkeypatch.setattr(Engine, "backward_micro_batch", recording)
    kilnlm.train(tiny | {"train.steps": 3, "train.micro_batch_size": 3})
    assert len(set(draws)) == len(draws) == 6
