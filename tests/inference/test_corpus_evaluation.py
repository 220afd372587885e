import math

import pytest
import torch
import transformers
from running import rows, write_corpus

import kilnlm
from kilnlm import UserError


def test_eval_equals_transformers_in_windows_of_the_trained_length(trained, corpus):
    tokenizer = transformers.AutoTokenizer.from_pretrained(trained / "model")
    model, texts = (
        transformers.AutoModelForCausalLM.from_pretrained(trained / "model"),
        [row["text"] for row in rows(corpus)],
    )
    ids = torch.tensor([one for text in texts for one in (*tokenizer.encode(text), tokenizer.eos_token_id)])
    windows = [ids[None, start : start + 65] for start in range(0, len(ids) - 1, 64)]
    nats = sum(model(window, labels=window).loss.item() * (window.numel() - 1) for window in windows)
    scored = kilnlm.evaluate(trained, corpus)
    assert (scored["tokens"], scored["loss"]) == (
        len(ids) - 1,
        pytest.approx(nats / (len(ids) - 1), abs=1e-5),
    )
    assert scored["bits_per_byte"] == pytest.approx(nats / math.log(2) / sum(map(len, texts)), rel=1e-3)


def test_sources_are_scored_apart_and_weighted_by_their_tokens(trained, corpus, tmp_path):
    (tmp_path / "other.txt").write_text("Quite unlike what was trained on.")
    scored = kilnlm.evaluate(trained, [str(corpus), str(tmp_path / "other.txt")])
    familiar, other = scored["sources"]["corpus.jsonl"], scored["sources"]["other.txt"]
    assert other["loss"] > 2 * familiar["loss"]
    assert scored["tokens"] == familiar["tokens"] + other["tokens"]
    nats = familiar["loss"] * familiar["tokens"] + other["loss"] * other["tokens"]
    assert scored["loss"] == pytest.approx(nats / scored["tokens"])


def test_the_window_and_the_number_of_tokens_can_be_set(trained, corpus):
    whole = kilnlm.evaluate(trained, corpus)
    short = kilnlm.evaluate(trained, corpus, train={"seq_len": 2})
    assert (whole["seq_len"], short["seq_len"], short["tokens"]) == (64, 2, whole["tokens"])
    assert short["loss"] > whole["loss"] + 0.05
    assert kilnlm.evaluate(trained, corpus, eval={"max_tokens": 128})["tokens"] <= 128
    with pytest.raises(UserError, match=r"no use for optim\.lr"):
        kilnlm.evaluate(trained, corpus, optim={"lr": 0.1})


@pytest.mark.parametrize(
    ("key", "as_trained", "default"),
    [("marks", "none", "eos"), ("mask_documents", True, False), ("layout", "rows", "packed")],
)
def test_data_is_read_as_in_training_unless_a_key_says_otherwise(tiny, tmp_path, key, as_trained, default):
    run = kilnlm.train(tiny | {"train.steps": 2, f"data.{key}": as_trained}).out
    text = write_corpus(tmp_path / "text.jsonl", documents=10)
    loss = kilnlm.evaluate(run, text)["loss"]
    assert loss == kilnlm.evaluate(run, text, **{f"data.{key}": as_trained})["loss"]
    assert loss != kilnlm.evaluate(run, text, **{f"data.{key}": default})["loss"]
