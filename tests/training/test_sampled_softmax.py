"""Whole runs with a sampled softmax and lazy AdamW. test_parallel.py has those on several ranks."""

import pytest
import torch
import transformers
from running import engine_for, losses, rows, same_weights, stopped, weights

import kilnlm

SAMPLED = {"train.sampled_softmax": 24, "optim.sparse_embedding": True, "train.context_warmup": 0}
EMBEDDING = "model.embed_tokens.weight"


def trained_with(keys, folder, name, **changes):
    return kilnlm.train(keys | changes | {"out": str(folder / name)}).out


def test_it_learns_as_the_full_softmax_does_and_is_scored_by_the_full_one(tiny, corpus, tmp_path):
    keys = tiny | {"train.steps": 40, "val": str(corpus), "eval.max_tokens": 10**6, "data.max_rows": 60}
    sampled = trained_with(keys | SAMPLED, tmp_path, "sampled")
    full = trained_with(keys, tmp_path, "full", **{"train.sampled_softmax": 0})
    ours, theirs = (rows(run / "metrics.jsonl") for run in (sampled, full))
    assert all(row["loss_is_estimate"] for row in ours) and "loss_is_estimate" not in theirs[0]
    assert ours[0]["loss"] != theirs[0]["loss"] == pytest.approx(ours[0]["loss"], rel=0.05)
    assert ours[-1]["val_loss"] == pytest.approx(theirs[-1]["val_loss"], abs=0.15)

    scored = kilnlm.evaluate(sampled, corpus, **{"data.max_rows": 60})
    assert scored["loss"] == pytest.approx(ours[-1]["val_loss"], rel=0.02)
    model = transformers.AutoModelForCausalLM.from_pretrained(sampled / "model")
    ids = torch.tensor([list(b"my owl sees a river")])
    torch.testing.assert_close(model(ids).logits, kilnlm.load(sampled)(ids).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "keys", [{}, {"train.seq_len": 64, "train.context_warmup": 0.5, "model.tie_word_embeddings": False}]
)
def test_neither_a_resume_nor_accumulation_nor_the_plain_path_changes_it(tiny, tmp_path, keys):
    keys = tiny | SAMPLED | {"optim.name": "adamw", "train.steps": 6} | keys
    whole = trained_with(keys, tmp_path, "whole")
    stopped(keys, 2)
    resumed = kilnlm.train(keys).out
    assert losses(resumed) == losses(whole) and same_weights(resumed, whole)
    other = trained_with(keys, tmp_path, "other", **{"train.micro_batch_size": 4, "train.kernels": False})
    assert losses(other) == pytest.approx(losses(whole), abs=1e-5)
    torch.testing.assert_close(weights(other), weights(whole), rtol=0, atol=1e-4)


def test_lazy_adamw_moves_the_rows_that_a_step_uses_as_adamw_does_and_no_others(tiny, tmp_path):
    keys = tiny | SAMPLED | {"optim.name": "adamw", "optim.lr": 0.01, "train.steps": 1, "train.batch_size": 1}
    start, lazy, dense = (
        weights(trained_with(keys, tmp_path, str(number), **changes))[EMBEDDING]
        for number, changes in enumerate([{"optim.lr": 1e-20}, {}, {"optim.sparse_embedding": False}])
    )
    has_moved = (lazy != start).any(1)
    assert 24 <= has_moved.sum() <= 24 + 33
    torch.testing.assert_close(lazy[has_moved], dense[has_moved])
    assert (dense != start).any(1).all()  # by weight decay


def test_a_branch_that_goes_on_with_the_full_softmax_updates_every_row(tiny, tmp_path):
    origin = kilnlm.train(tiny | SAMPLED | {"train.steps": 2}).out
    full = {"branch_from": origin, "train": {"steps": 3, "sampled_softmax": 0}}
    branch = kilnlm.train(**full, out=tmp_path / "full")
    dense = kilnlm.train(**full, out=tmp_path / "dense", optim={"sparse_embedding": False})
    assert weights(branch.out)[EMBEDDING].equal(weights(dense.out)[EMBEDDING])
    assert "loss_is_estimate" not in rows(branch.out / "metrics.jsonl")[-1]


def test_a_matrix_that_happens_to_have_a_row_for_each_id_is_not_lazy(tiny):
    shape = {"model.vocab_size": 320, "model.intermediate_size": 320}
    engine = engine_for(tiny | SAMPLED | shape | {"optim.name": "adamw"})
    gradients = engine.optimizer.gradients_for_step()  # all zero
    assert [name for name, gradient in gradients.items() if not len(gradient)] == [EMBEDDING]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"train.sampled_softmax": 5000}, "there are only"),
        (
            {"train.sampled_softmax": 8, "model.arch": "hf", "model.model_type": "mistral"},
            "llama, qwen3 and pmnet",
        ),
    ],
)
def test_it_is_refused_where_it_cannot_work(tiny, keys, message):
    with pytest.raises(kilnlm.UserError, match=message):
        kilnlm.train(tiny | keys)
