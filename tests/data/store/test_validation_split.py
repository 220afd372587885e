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
    validation_ids,
    with_eos,
    write_jsonl,
)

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
