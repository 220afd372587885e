import math

import pytest
import torch
import transformers
from data.kit import write_jsonl
from model_folders import EOS, TEXTS, VARIATIONS, write_model_folder
from running import rows, write_corpus

import kilnlm
from kilnlm import UserError
from kilnlm.runtime import notices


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


@pytest.mark.parametrize("stride", [1, 24, 64])
def test_sliding_windows_score_each_token_once_as_transformers_does(trained, tmp_path, stride):
    text = write_corpus(tmp_path / "text.jsonl", documents=4)
    tokenizer = transformers.AutoTokenizer.from_pretrained(trained / "model")
    model = transformers.AutoModelForCausalLM.from_pretrained(trained / "model")
    ids = torch.tensor(
        [one for row in rows(text) for one in (*tokenizer.encode(row["text"]), tokenizer.eos_token_id)]
    )
    assert len(ids) > 64 + stride
    nats, scored_up_to = 0, 1
    for start in range(0, len(ids), stride):
        window = ids[None, start : start + 65]
        new = start + window.numel() - scored_up_to
        if new:
            labels = window.clone()
            labels[:, :-new] = -100
            nats += model(window, labels=labels).loss.item() * new
            scored_up_to += new
    scored, plain = kilnlm.evaluate(trained, text, stride=stride), kilnlm.evaluate(trained, text)
    assert (scored["tokens"], scored["stride"]) == (len(ids) - 1, stride)
    assert scored["loss"] == pytest.approx(nats / (len(ids) - 1), abs=1e-5)
    assert scored["bits_per_byte"] / scored["loss"] == pytest.approx(plain["bits_per_byte"] / plain["loss"])


def test_a_text_shorter_than_the_window_needs_no_stride(trained, tmp_path):
    (tmp_path / "short.txt").write_text("A few words.")
    scores = [kilnlm.evaluate(trained, tmp_path / "short.txt", stride=stride) for stride in (None, 3)]
    assert scores[0]["sources"] == scores[1]["sources"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"stride": 65}, "at most 64 tokens"),
        ({"stride": 0}, "1 or more"),
        ({"stride": "8"}, "a whole number"),
        ({"stride": 8, "data.layout": "rows"}, "--data.layout packed"),
        ({"stride": 8, "eval.by_distance": True}, "windows that do not overlap"),
    ],
)
def test_a_stride_that_would_give_a_wrong_score_is_refused(trained, corpus, keys, message):
    with pytest.raises(UserError, match=message):
        kilnlm.evaluate(trained, corpus, **keys)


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


@pytest.mark.parametrize("variation", VARIATIONS.values(), ids=VARIATIONS)
def test_eval_of_any_folder_equals_transformers_with_its_bos(tmp_path, variation):
    folder = write_model_folder(tmp_path / "model", variation)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    ids = torch.tensor([[one for text in TEXTS for one in (*tokenizer.encode(text), EOS)]])
    scored = kilnlm.evaluate(folder, write_jsonl(tmp_path / "text.jsonl", TEXTS))
    assert scored["tokens"] == ids.numel() - 1
    assert scored["loss"] == pytest.approx(model(ids, labels=ids).loss.item(), abs=1e-4)


def warnings():
    return [notice.text for notice in notices.collected() if notice.level == "warning"]


def test_what_eval_infers_is_said_and_a_plain_eval_gets_no_warning(trained, corpus, capsys):
    kilnlm.evaluate(trained, corpus, tokenizer=str(trained / "model"), eval={"max_tokens": 64})
    assert "Scoring with --seq-len 64 --data.layout packed --data.marks eos." in capsys.readouterr().err
    assert not warnings()


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"tokenizer": "bytes"}, "is not the tokenizer of"),
        ({"data.val_fraction": 0.1}, "ignores data.val_fraction"),
        ({"data.weights": [2]}, "ignores data.weights"),
    ],
)
def test_a_key_that_does_not_do_what_it_seems_to_gets_a_warning(trained, corpus, keys, message):
    kilnlm.evaluate(trained, corpus, eval={"max_tokens": 64}, **keys)
    assert [message in warning for warning in warnings()] == [True]


def test_an_inherited_layout_that_leaves_text_out_gets_a_warning(tiny, tmp_path):
    run = kilnlm.train(tiny | {"train.steps": 1, "data.layout": "rows"}).out
    for length, is_cut in ((32, False), (33, True)):
        scored = kilnlm.evaluate(run, write_jsonl(tmp_path / f"{length}.jsonl", ["a" * length]))
        assert (scored["tokens"] < length) == is_cut
        assert any("--data.layout packed" in warning for warning in warnings()) == is_cut
