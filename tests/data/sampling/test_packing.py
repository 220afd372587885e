import numpy as np
import pytest
from data.kit import EOS, documents, epoch, opened, packed, sequences_of, with_eos, write_ids, write_jsonl

from kilnlm.config.data import DataConfig
from kilnlm.data.corpus import open_corpus
from kilnlm.data.sampling.batch import IGNORE_INDEX
from kilnlm.runtime.errors import UserError
from kilnlm.tokenizers import bits, load_tokenizer


def test_targets_are_shifted_once_and_each_sequence_comes_once_per_epoch(counting_files, capsys):
    with opened(counting_files, None) as corpus:
        sampler = corpus.sampler(16, seed=0)
        size = sampler.sequences_per_epoch
        first, second = (sampler.batch(range(at * size, (at + 1) * size)) for at in (0, 1))
        assert epoch(corpus, 16, seed=1) != sequences_of(first)
    assert (first.targets == first.inputs + 1).all() and (first.lengths == 16).all()
    assert sorted(sequences_of(first)) == sorted(sequences_of(second)) == packed(list(range(1, 5001)), 16)
    assert sequences_of(first) not in (sequences_of(second), sorted(sequences_of(first)))
    assert "The last 7 tokens" in capsys.readouterr().err
    assert sampler.epochs_at(size * 5 // 2) == 2.5 == sampler.source_epochs_at(size * 5 // 2)["ids"]


def test_less_than_one_sequence_is_refused(tmp_path):
    with opened(write_jsonl(tmp_path / "a.jsonl", ["sixteen bytes ok"])) as corpus:
        assert corpus.sampler(16, 0).sequences_per_epoch == 1
        with pytest.raises(UserError, match=r"17 training tokens.*takes 18.*--train.seq_len"):
            corpus.sampler(17, 0)


@pytest.mark.parametrize("form", ["text", "raw", "llm.c"])
def test_a_masked_sequence_counts_what_its_documents_would_alone(form, small_shards, tmp_path):
    texts = documents(150, words=6)
    alone = [with_eos([text]) if form != "llm.c" else [EOS, *text.encode()] for text in texts]
    ids = np.concatenate(alone)
    if form == "text":
        path = write_jsonl(tmp_path / "a.jsonl", texts)
    else:
        header = np.array([20240520, 1, len(ids)] + [0] * 253, "<i4").view("<u2")
        path = write_ids(tmp_path / "a.bin", ids if form == "raw" else np.concatenate([header, ids]))
    with opened(val=[path], mask_documents=True) as corpus:
        (val,) = corpus.validation_sets(48, None).values()
        batch = val.batch(range(len(val)))
    real = np.arange(48) < batch.lengths[:, None]
    assert batch.targets[real].tolist() == [index for one in alone for index in (*one[1:], IGNORE_INDEX)][:-1]
    numbers = np.repeat(np.arange(len(alone)), [len(one) for one in alone])[:-1]
    assert (batch.documents[real] == numbers - np.repeat(numbers[::48], 48)[: len(numbers)]).all()


def test_masking_stops_at_a_source_whose_tail_is_for_validation(tmp_path):
    paths = [write_jsonl(tmp_path / f"{letter}.jsonl", [letter * 99]) for letter in "ab"]
    with opened(paths, val_fraction=0.1, mask_documents=True) as corpus:
        batch = corpus.sampler(160, 0).batch(range(1))
    assert (batch.documents == (batch.inputs == ord("b"))).all()
    assert (batch.targets == IGNORE_INDEX).sum() == 1


def test_documents_are_truncated_or_padded_and_masked_by_position(tmp_path, capsys):
    rows = [{"input_ids": ids} for ids in ([0, 0, 5], [1, 2, 3, 4, 5, 6, 7], [9])]
    with opened(write_jsonl(tmp_path / "a.jsonl", rows), None, layout="rows") as corpus:
        batch = corpus.sampler(4, 0).batch(range(3))
        assert corpus.longest_sequence == 7
    order = np.argsort(batch.lengths)
    assert batch.lengths[order].tolist() == [0, 2, 4]
    assert batch.inputs[order].tolist() == [[0, 0, 0, 0], [0, 0, 0, 0], [1, 2, 3, 4]]
    assert batch.targets[order].tolist() == [
        [IGNORE_INDEX] * 4,
        [0, 5, IGNORE_INDEX, IGNORE_INDEX],
        [2, 3, 4, 5],
    ]
    assert (
        "1 of the 3 documents of a.jsonl are truncated to 4 tokens, which leaves out 2"
        in capsys.readouterr().err
    )


def test_labels_choose_the_rows_layout_and_are_shifted_once(tmp_path):
    rows = [
        {"input_ids": [n, n + 1, n + 2, n + 3], "labels": [IGNORE_INDEX, IGNORE_INDEX, n + 2, n + 3]}
        for n in range(200)
    ]
    with opened(write_jsonl(tmp_path / "a.jsonl", rows), None, val_fraction=0.1) as corpus:
        sampler, (val,) = corpus.sampler(3, 0), corpus.validation_sets(3, None).values()
        batches = sampler.batch(range(sampler.sequences_per_epoch)), val.batch(range(len(val)))
        assert corpus.layout == "rows" and val.text_bytes() is None
    assert sorted(n for batch in batches for n in batch.inputs[:, 0]) == list(range(200))
    for batch in batches:
        assert (batch.targets[:, 0] == IGNORE_INDEX).all() and (
            batch.targets[:, 1:] == batch.inputs[:, 1:] + 1
        ).all()


def test_packed_bits_start_each_sequence_on_a_byte(tmp_path):
    (tmp_path / "a.txt").write_text(text := "".join(f"{n} é " for n in range(400)), "utf-8")
    with open_corpus(
        DataConfig(train=tmp_path / "a.txt", val_fraction=0.1), load_tokenizer("bits"), vocab_size=2
    ) as data:
        sampler, (val,) = data.sampler(64, 0), data.validation_sets(64, None).values()
        for batch in (sampler.batch(range(sampler.sequences_per_epoch)), val.batch(range(len(val) - 1))):
            assert set(batch.lengths) == {63}
            assert all(bits.decode_strict(row[:63]) in text.encode() for row in batch.inputs)
        assert val.text_bytes() == pytest.approx(0.1 * len(text.encode()), abs=2)
