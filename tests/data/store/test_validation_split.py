import random
from difflib import SequenceMatcher

import numpy as np
import pytest
from data.kit import (
    BYTES,
    EOS,
    digest_of,
    documents,
    epoch,
    opened,
    packed,
    prose,
    sequences_of,
    validation_ids,
    with_eos,
    write_ids,
    write_jsonl,
)
from xxhash import xxh3_64_intdigest

from kilnlm.config.data import DataConfig
from kilnlm.data.corpus import open_corpus
from kilnlm.tokenizers import load_tokenizer
from kilnlm.tokenizers.byte_level import train_bpe

pytestmark = pytest.mark.usefixtures("small_shards")


def texts_of(ids):
    return BYTES.decode(ids, special=True).removesuffix("<|endoftext|>").split("<|endoftext|>")


def test_validation_documents_are_whole_and_the_digest_keeps_source_order(tmp_path):
    texts = documents(600)
    for number in range(6):
        write_jsonl(tmp_path / f"{number}.jsonl", texts[number * 100 :][:100])
    with opened(tmp_path, val_fraction=0.1) as corpus:
        val, check = texts_of(validation_ids(corpus)), corpus.check(32)
        kept = [text for text in texts if text not in val]
        assert sorted(epoch(corpus, 32)) == sorted(packed(with_eos(kept), 32))
        assert corpus.train_tokens == len(with_eos(kept))
    assert 40 < len(val) == 600 - len(kept) < 80 and texts.index(val[0]) < 100
    assert check["digest"] == digest_of(with_eos(texts))
    assert (check["documents"], check["tokens"]) == (600, len(with_eos(texts)))
    assert check["bytes"] == len("".join(texts).encode()) and check["skipped"] == {}
    lengths = sorted(len(text.encode()) + 1 for text in texts)
    assert [check["lengths"][key] for key in ("min", "median", "max")] == [
        lengths[at] for at in (0, 299, 599)
    ]
    assert check["samples"][0]["text"] == BYTES.decode(with_eos(kept)[:33], special=True)


@pytest.mark.parametrize(
    "seed", range(12)
)  # some of these texts have a hash that selects them for validation
def test_a_single_text_is_validated_on_its_tail(seed, tmp_path):
    text = prose(400, seed).encode()
    (tmp_path / "a.txt").write_bytes(text)
    with opened(tmp_path / "a.txt", val_fraction=0.3) as corpus:
        assert validation_ids(corpus) == [*text[-int(len(text) * 0.3) :], EOS]
        assert corpus.train_tokens == len(text) - int(len(text) * 0.3)


def test_the_tail_is_the_same_text_under_any_tokenizer(tmp_path):
    text = "ab" * 4500 + prose(400)[:1000].encode("ascii", "replace").decode()
    (tmp_path / "a.txt").write_text(text)
    tokenizer = train_bpe([text], 300)
    with opened(tmp_path / "a.txt", tokenizer, val_fraction=0.1) as corpus:
        val = tokenizer.decode(validation_ids(corpus))
    assert text.endswith(val) and 990 <= len(val) <= 1000


def test_few_documents_are_split_between_two_where_possible(tmp_path, capsys):
    texts = [f"{n:03}" * 30 for n in range(10)]
    path = write_jsonl(tmp_path / "a.jsonl", texts)
    with opened(path, val_fraction=0.01, layout="rows") as corpus:
        assert texts_of(validation_ids(corpus, 128)) == texts[-1:]
    with opened(write_jsonl(tmp_path / "b.jsonl", ["tiny"]), val_fraction=0.01) as corpus:
        assert corpus.validation_sets(8, None) == {} and corpus.train_tokens == 5
    assert "too small for a validation split" in capsys.readouterr().err


def test_a_tail_starts_at_the_next_document_if_enough_of_it_is_left(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["a" * 920, "b" * 80])
    with opened(path, val_fraction=0.1) as corpus:
        assert texts_of(validation_ids(corpus)) == ["b" * 80]
    with opened(write_jsonl(path, ["a" * 990, "b" * 10]), val_fraction=0.1) as corpus:
        assert texts_of(validation_ids(corpus)) == ["a" * 90, "b" * 10]


@pytest.mark.parametrize("size", [10, 110, 1010])
def test_a_tail_of_bits_starts_on_a_byte(size, tmp_path):
    # Each bit stands for 1/9 of a byte, and a sum of ninths can round either way.
    (tmp_path / "a.txt").write_text("x" * size)
    with opened(tmp_path / "a.txt", load_tokenizer("bits"), val_fraction=0.3) as corpus:
        assert 0 < corpus.train_tokens < 9 * size and corpus.train_tokens % 9 == 0


LANGUAGES = ["abcd", "efgh", "ijkl", "mnop", "qrst", "uvwx"]


def in_language(letters, size, seed):
    return "".join(random.Random(seed).choices(letters + " ", k=size))


def language_shares(ids):
    text = BYTES.decode(ids).replace(" ", "")
    return [sum(map(text.count, letters)) / len(text) for letters in LANGUAGES]


def write_languages(folder, files, size):
    for number in range(files):
        letters = LANGUAGES[number * len(LANGUAGES) // files]
        (folder / f"{number:03}.txt").write_text(in_language(letters, size, number))
    return folder


@pytest.mark.parametrize(
    ("files", "size", "options"),
    [
        (114, 2000, {"val_fraction": 0.01}),
        (114, 2001, {"val_fraction": 0.01}),
        (114, 2000, {"val_fraction": 0.01, "stream": True}),
        (6, 40_000, {"val_fraction": 0.01}),
        (6, 40_000, {"val_fraction": 0.3}),
    ],
)
def test_few_documents_are_validated_on_stretches_from_all_over(files, size, options, tmp_path):
    with opened(write_languages(tmp_path, files, size), **options) as corpus:
        val, summary = validation_ids(corpus), corpus.summary()
    assert min(language_shares(val)) > 0.05
    assert len(val) == pytest.approx(options["val_fraction"] * files * size, rel=0.05)
    assert summary["train_tokens"] + len(val) == files * (size + 1)
    assert summary["sources"][0]["held_out_by"] == "stretches"


@pytest.mark.parametrize("kind", ["text", "token file", "token files"])
def test_a_long_text_and_token_files_are_validated_on_stretches(kind, tmp_path):
    texts = [in_language(letters, 1000, 0) * (20 if kind == "token files" else 400) for letters in LANGUAGES]
    if kind == "text":
        (tmp_path / "a.txt").write_text("".join(texts))
    for number, text in enumerate({"token files": texts, "token file": ["".join(texts)]}.get(kind, [])):
        write_ids(tmp_path / f"{number}.bin", np.frombuffer(text.encode(), "u1"))
    with opened(tmp_path, val_fraction=0.01) as corpus:
        assert min(language_shares(validation_ids(corpus))) > 0.05


def test_stretches_and_training_data_share_no_token_and_lose_none(counting_files):
    with opened(counting_files, None, val_fraction=0.2) as corpus:
        val = validation_ids(corpus)
        trained = {token for sequence in epoch(corpus, 1) for token in sequence}
    assert sorted([*val, *trained]) == list(range(1, 5001)) and val[0] < 700 and len(val) == 1000


def test_stretches_are_the_same_text_under_any_tokenizer(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [prose(4000, seed) for seed in range(3)])
    texts = []
    for tokenizer in (BYTES, train_bpe([prose(3000)], 400), load_tokenizer("bits")):
        with opened(path, tokenizer, val_fraction=0.05) as corpus:
            texts.append(tokenizer.decode(validation_ids(corpus, 63)))
    for text in texts[1:]:  # a token that straddles the edge of a stretch is trained on
        assert SequenceMatcher(None, texts[0], text, autojunk=False).ratio() > 0.95


def test_stretches_of_rows_are_whole_documents(tmp_path):
    texts = [
        text for text in documents(300) if xxh3_64_intdigest(text.encode()) > 2**63
    ]  # the hash selects none
    with opened(write_jsonl(tmp_path / "a.jsonl", texts), val_fraction=0.05, layout="rows") as corpus:
        (val,) = corpus.validation_sets(400, None).values()
        validated, trained = sequences_of(val.batch(range(len(val)))), epoch(corpus, 400)
    rows = [tuple(with_eos([text])) for text in texts]
    assert validated[:7] == rows[19:140:20] and sorted(validated + trained) == sorted(rows)


def test_a_stored_run_keeps_the_split_of_release_0_1_0(tmp_path):
    with opened(write_languages(tmp_path, 6, 40_000), val_fraction=0.01, pipeline_version=1) as corpus:
        assert corpus.identity()["training source 1"].startswith("b8f5caa0f73a5cd2")


@pytest.fixture
def labelled_and_text(tmp_path):
    labelled = [{"input_ids": [n, 1, 2, 3], "labels": [-100, 1, 2, 3]} for n in range(200)]
    return [write_jsonl(tmp_path / "a.jsonl", labelled), write_jsonl(tmp_path / "b.jsonl", documents(10, 40))]


@pytest.mark.parametrize("stream", [False, True])
def test_the_split_is_the_same_once_the_layout_is_stored(stream, labelled_and_text):
    seen = []
    for layout in (None, "rows"):
        with opened(labelled_and_text, val_fraction=0.01, layout=layout, stream=stream) as corpus:
            val = corpus.validation_sets(400, None)["b.jsonl"]
            seen.append((corpus.identity(), sequences_of(val.batch(range(len(val))))))
    assert seen[0] == seen[1] and seen[0][1] == [tuple(with_eos(documents(10, 40)[-1:]))]


@pytest.mark.parametrize(
    "digest",  # of release 0.1.0: with the layout left to the labels, and with it given
    [
        "b3be61b21fee05775a8e377d0e1c3857ba2ab8e043f10bd9d13a8cacdcdfe612",
        "97590ded79fd4b6d0dc87d7a618625e1f8b06e221ff6bccc1bfe0c6fb11555a5",
    ],
)
def test_a_stored_mixture_with_labels_finds_its_own_split(digest, labelled_and_text):
    data = DataConfig(train=labelled_and_text, layout="rows", pipeline_version=1)
    with open_corpus(data, BYTES, vocab_size=257, stored_digests={"training source 2": digest}) as corpus:
        assert corpus.identity()["training source 2"] == digest
