import gzip
import json
import shutil

import numpy as np
import pytest
from data.kit import (
    BYTES,
    EOS,
    digest_of,
    documents,
    epoch,
    from_hub,
    held_ids,
    llama_style,
    loaded,
    marked,
    opened,
    packed,
    prose,
    shrink,
    word_level,
    write_ids,
    write_jsonl,
)

from kilnlm.cli.data_summary import describe
from kilnlm.config.data import DataConfig
from kilnlm.data.bpe_training import training_sample
from kilnlm.data.corpus import resolve_tokenizer, survey
from kilnlm.data.readers import PIECE_CHARS
from kilnlm.data.sources import locate
from kilnlm.data.tokenize import duplicates
from kilnlm.data.tokenize.long_text import safe_pieces
from kilnlm.runtime.errors import UserError
from kilnlm.tokenizers import load_tokenizer
from kilnlm.tokenizers.byte_level import train_bpe


@pytest.fixture(autouse=True)
def _small_shards(monkeypatch):
    shrink(monkeypatch.setattr)


def texts_of(ids):
    return BYTES.decode(ids, special=True).removesuffix("<|endoftext|>").split("<|endoftext|>")


def test_documents_are_held_out_whole_and_the_digest_keeps_source_order(tmp_path):
    texts = documents(600)
    for number in range(6):
        write_jsonl(tmp_path / f"{number}.jsonl", texts[number * 100 :][:100])
    with opened(tmp_path, val_fraction=0.1) as corpus:
        held, check = texts_of(held_ids(corpus)), corpus.check(32)
        kept = [text for text in texts if text not in held]
        assert sorted(epoch(corpus, 32)) == sorted(packed(marked(kept), 32))
        assert corpus.train_tokens == len(marked(kept))
    assert 40 < len(held) == 600 - len(kept) < 80 and texts.index(held[0]) < 100
    assert check["digest"] == digest_of(marked(texts))
    assert (check["documents"], check["tokens"]) == (600, len(marked(texts)))
    assert check["bytes"] == len("".join(texts).encode()) and check["skipped"] == {}
    lengths = sorted(len(text.encode()) + 1 for text in texts)
    assert [check["lengths"][key] for key in ("min", "median", "max")] == [
        lengths[at] for at in (0, 299, 599)
    ]
    assert check["samples"][0]["text"] == BYTES.decode(marked(kept)[:33], special=True)


@pytest.mark.parametrize("seed", range(12))  # some of these texts have a hash that would hold them out
def test_a_single_text_holds_out_its_tail(seed, tmp_path):
    text = prose(400, seed).encode()
    (tmp_path / "a.txt").write_bytes(text)
    with opened(tmp_path / "a.txt", val_fraction=0.3) as corpus:
        assert held_ids(corpus) == [*text[-int(len(text) * 0.3) :], EOS]
        assert corpus.train_tokens == len(text) - int(len(text) * 0.3)


def test_the_tail_is_the_same_text_under_any_tokenizer(tmp_path):
    text = "ab" * 4500 + prose(400)[:1000].encode("ascii", "replace").decode()
    (tmp_path / "a.txt").write_text(text)
    tokenizer = train_bpe([text], 300)
    with opened(tmp_path / "a.txt", tokenizer, val_fraction=0.1) as corpus:
        held = tokenizer.decode(held_ids(corpus))
    assert text.endswith(held) and 990 <= len(held) <= 1000


def test_few_documents_are_split_between_two_where_possible(tmp_path, capsys):
    texts = [f"{n:03}" * 30 for n in range(10)]
    path = write_jsonl(tmp_path / "a.jsonl", texts)
    with opened(path, val_fraction=0.01, layout="rows") as corpus:
        assert texts_of(held_ids(corpus, 128)) == texts[-1:]
    with opened(write_jsonl(tmp_path / "b.jsonl", ["tiny"]), val_fraction=0.01) as corpus:
        assert corpus.validation_sets(8, None) == {} and corpus.train_tokens == 5
    assert "too small to hold anything out" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("marks", "before", "after"), [("eos", [], [2]), ("bos_eos", [1], [2]), ("none", [], [])]
)
def test_each_document_gets_its_marks_once(marks, before, after, tmp_path):
    tokenizer, texts = loaded(tmp_path / "llama", llama_style()), ["a </s> inside <s>", *documents(50)]
    with opened(val=[write_jsonl(tmp_path / "a.jsonl", texts)], tokenizer=tokenizer, marks=marks) as corpus:
        ids = held_ids(corpus)
    assert ids == [index for text in texts for index in (*before, *tokenizer.encode(text), *after)]
    assert (ids.count(1), ids.count(2)) == (51 * len(before), 51 * len(after))


def test_bos_and_eos_that_are_both_id_0_give_one_mark(tmp_path):
    tokenizer, texts = from_hub("HuggingFaceTB/SmolLM2-135M"), ["one <|endoftext|>", "two"]
    with opened(
        val=[write_jsonl(tmp_path / "a.jsonl", texts)], tokenizer=tokenizer, marks="bos_eos"
    ) as corpus:
        assert held_ids(corpus) == [*tokenizer.encode(texts[0]), 0, *tokenizer.encode(texts[1]), 0]


def test_ids_beyond_16_bits_come_back_unchanged(tmp_path):
    names = {f"w{index}": index for index in range(70_001)}
    tokenizer = loaded(tmp_path / "wide", word_level(names), config={"eos_token_id": 1})
    texts = ["w7 " * 400, "w65535 w65536 w70000", "w8 " * 4000]
    with opened(val=[write_jsonl(tmp_path / "a.jsonl", texts)], tokenizer=tokenizer) as corpus:
        assert held_ids(corpus) == [7] * 400 + [1, 65_535, 65_536, 70_000, 1] + [8] * 4000 + [1]


@pytest.mark.parametrize("kind", ["bpe", "llama", "metaspace", "threes", "google-t5/t5-small"])
def test_a_long_text_is_cut_only_where_the_ids_stay_the_same(kind, tmp_path):
    text = prose(3000) + "7" * 5000 + " " * 3000 + "t" * 5001 + "中文，" * 2000 + prose(2000, 1)  # noqa: RUF001
    tokenizer = train_bpe([text], 500)
    if kind == "threes":  # as Llama 3 splits digits
        tokenizer.save(tmp_path)
        spec = json.loads((tmp_path / "tokenizer.json").read_text())
        threes = {"type": "Split", "pattern": {"Regex": r"\d{1,3}"}, "behavior": "Isolated", "invert": False}
        spec["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [threes, spec["pre_tokenizer"]]}
        tokenizer = loaded(tmp_path, json.dumps(spec))
    elif kind != "bpe":
        tokenizer = from_hub(kind) if "/" in kind else loaded(tmp_path, llama_style(kind == "metaspace"))
    pieces = list(safe_pieces((text[at : at + 2500] for at in range(0, len(text), 2500)), tokenizer))
    ids = [
        i
        for context, one in pieces
        for i in tokenizer.encode(context + one)[len(tokenizer.encode(context)) :]
    ]
    assert ids == tokenizer.encode(text) and len(pieces) > 10


def test_long_documents_span_shards_and_are_dropped_as_duplicates(tmp_path):
    long = (prose(2000) * 300)[: 2 * PIECE_CHARS + 5000]
    texts = ["before", long, "between", long, "after"]
    path = write_jsonl(tmp_path / "a.jsonl", texts)
    with opened(path, drop_duplicates=True, layout="rows") as corpus:
        check = corpus.check(8)
        assert corpus.longest_sequence == len(long.encode()) + 1
        assert sorted(epoch(corpus, 8)) == sorted(tuple(marked([text[:9]])[:9]) for text in set(texts))
    del texts[3]
    assert check["digest"] == digest_of(np.concatenate([[*text.encode(), EOS] for text in texts]))
    assert (check["documents"], check["skipped"], check["cut_rows"]) == (4, {"duplicate": 1}, 1)


def test_duplicates_and_leaks_are_counted_or_dropped(tmp_path, monkeypatch):
    monkeypatch.setattr(duplicates, "_BUCKET_HASHES", 50)
    texts = documents(300)
    write_jsonl(tmp_path / "train/a.jsonl", texts)
    write_jsonl(tmp_path / "train/b.jsonl", texts[:20] + texts[:5])
    val = write_jsonl(tmp_path / "val.jsonl", [*texts[10:13], "fresh"])
    with opened(tmp_path / "train", val=[val]) as corpus:
        check = corpus.check(32)
    assert (check["duplicates"], check["validation_in_training"], check["documents"]) == (25, 3, 329)
    assert "25 (drop them" in describe(json.loads(json.dumps(check)))
    with opened(tmp_path / "train", drop_duplicates=True) as corpus:
        check = corpus.check(32)
    assert (check["duplicates"], check["skipped"], check["digest"]) == (
        0,
        {"duplicate": 25},
        digest_of(marked(texts)),
    )


def test_skips_are_counted_and_shown_on_a_cache_hit_too(tmp_path, capsys):
    texts = documents(100)
    path = write_jsonl(tmp_path / "a.jsonl", [*texts[:50], "", {"text": None}, "x", *texts[50:]])
    for _ in range(2):
        with opened(path, min_chars=2, max_rows=70) as corpus:
            check = corpus.check(32)
        assert sum(check["skipped"].values()) == 3 and check["digest"] == digest_of(marked(texts[:70]))
        said = capsys.readouterr().err
        assert "1 (too short)" in said and "line 53" in said
    assert "Tokenising" not in said


def test_max_rows_counts_across_files(tmp_path):
    texts = documents(900)
    for number in range(3):
        write_jsonl(tmp_path / f"{number}.jsonl", texts[number * 300 :][:300])
    for most in (300, 450):
        with opened(tmp_path, max_rows=most) as corpus:
            assert corpus.check(32)["digest"] == digest_of(marked(texts[:most]))


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([], {}, "empty"),
        (["short"], {"min_chars": 10}, "gives no tokens.*too short"),
        (["text"], {"text_field": "body"}, "no field 'body'.*text"),
        (["text"], {"tokenizer": None}, "--tokenizer"),
        ([{"input_ids": [1, 300]}], {}, "id 300, outside the vocabulary of 257"),
        ([{"input_ids": [1, 2**40]}], {}, "as a token id"),
        (["text"], {"cache_dir": "a.jsonl/cache"}, "--data.cache_dir"),
    ],
)
def test_data_that_cannot_be_used_is_refused_on_opening(rows, options, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UserError, match=message), opened(write_jsonl(tmp_path / "a.jsonl", rows), **options):
        pass


def test_the_survey_sizes_the_data_and_finds_what_is_missing(tmp_path):
    text, ids = (
        write_jsonl(tmp_path / "a.jsonl", documents(50)),
        write_jsonl(tmp_path / "b.jsonl", [{"input_ids": [1]}]),
    )
    found = survey(DataConfig(train=text))
    assert found.needs_tokenizer and found.text_bytes == text.stat().st_size
    assert not survey(DataConfig(train=ids)).needs_tokenizer
    with pytest.raises(UserError, match="no file or folder"):
        survey(DataConfig(train=text, val=tmp_path / "missing.txt"))


def identity(path, **options):
    with opened(path, **{"val_fraction": 0.1, **options}) as corpus:
        return corpus.identity()


def test_identity_follows_the_content_alone(tmp_path):
    texts = documents(4000)
    path = write_jsonl(tmp_path / "a.jsonl", texts)
    first = identity(path)
    assert first["training source 1"].startswith("af362a66e4a3")  # stored runs hold this
    for number in range(4):
        write_jsonl(tmp_path / f"moved/{number}.jsonl", texts[number * 1000 :][:1000])
    assert identity(tmp_path / "moved", workers=1, cache_dir=str(tmp_path / "other")) == first
    texts[2222] = texts[2222].replace("d", "D", 1)
    assert identity(write_jsonl(path, texts)) != first


@pytest.mark.parametrize("stream", [False, True])
def test_the_identity_of_files_that_are_only_sampled(stream, tmp_path):
    def write(name, last):
        if stream:
            return write_jsonl(tmp_path / f"{name}.jsonl", [*documents(50), str(last)])
        return write_ids(tmp_path / f"{name}.bin", [*range(2000), last])

    first, moved, changed = (
        identity(write(*one), stream=stream, vocab_size=2000) for one in zip("abc", (1, 1, 2), strict=True)
    )
    assert first == moved != changed


def test_identity_names_what_changed(tmp_path):
    a, b, c = (write_jsonl(tmp_path / f"{tag}.jsonl", documents(20, tag=tag)) for tag in "abc")
    first = identity([a, b], val=[c], weights=[1, 1])
    for options, label in [
        ({"val": [a], "weights": [2, 2]}, "validation source 1"),
        ({"val": [c], "weights": [1, 2]}, "weights of the sources"),
    ]:
        assert [key for key, value in identity([a, b], **options).items() if value != first[key]] == [label]


def test_a_bpe_is_trained_once_and_the_same_anywhere(tmp_path, capsys):
    path = write_jsonl(tmp_path / "a.jsonl", documents(200))
    first = resolve_tokenizer("bpe:400", DataConfig(train=path))
    assert first.vocab_size == 400 and "Training a BPE" in capsys.readouterr().err
    assert resolve_tokenizer("bpe:400", DataConfig(train=path)).fingerprint == first.fingerprint
    assert not capsys.readouterr().err
    copy = shutil.copy(path, tmp_path / "copy.jsonl")
    assert resolve_tokenizer("bpe:400", DataConfig(train=copy)).fingerprint == first.fingerprint
    few = resolve_tokenizer("bpe:1B", DataConfig(train=path))
    assert f"it gives {few.vocab_size:,} ids" in capsys.readouterr().err
    for spec in ("bpe:256", "bpe", "bpe:many"):
        with pytest.raises(UserError, match="at least 257"):
            resolve_tokenizer(spec, DataConfig(train=path))
    with pytest.raises(UserError, match="holds token ids"):
        resolve_tokenizer("bpe:400", DataConfig(train=write_ids(tmp_path / "a.bin", range(99))))


@pytest.mark.parametrize("layout", ["packed", "rows"])
@pytest.mark.parametrize(
    ("count", "fraction"), [(1, 0.5), (2, 0.1), (3, 0.3), (7, 0.1), (12, 0.05), (300, 0.1)]
)
def test_a_bpe_never_learns_from_what_is_held_out(count, fraction, layout, tmp_path):
    words = iter(range(10**6))  # each occurs once
    texts = [" ".join(f"{next(words):05}" for _ in range(30 + n % 7 * 9)) + " " for n in range(count)]
    path = write_jsonl(tmp_path / "a.jsonl", texts)
    data = DataConfig(train=path, val_fraction=fraction, layout=layout)
    learned = set(" ".join(training_sample(locate(data, validation=False)[0], data, 10**6)).split())
    with opened(path, val_fraction=fraction, layout=layout) as corpus:
        sets = corpus.validation_sets(1024, None).values()
        held = {
            word
            for one in sets
            for row in one.batch(range(len(one))).inputs
            for word in BYTES.decode(row).split()
        }
    everything = set(" ".join(texts).split())
    assert not learned & held
    assert len(learned) > 0.9 * len(everything - held) or (count, layout) == (1, "rows")


def test_the_sample_for_a_bpe_is_bounded_and_spread(tmp_path):
    data = DataConfig(train=write_jsonl(tmp_path / "a.jsonl", documents(2000)), val_fraction=0)
    sample = training_sample(locate(data, validation=False)[0], data, 20_000)
    assert 10_000 < sum(map(len, sample)) < 27_000 and int(sample[-1].split()[0][1:]) > 1900


def test_real_text_gives_the_published_counts(real_data, monkeypatch):
    monkeypatch.undo()
    folder = real_data / "pydocs"
    tokenizer = load_tokenizer(str(folder / "tokenizer.json"))
    with opened(folder / "train.jsonl.gz", tokenizer, val=[folder / "val.jsonl.gz"]) as corpus:
        summary, ids = corpus.summary(), held_ids(corpus, 1024)
    assert (summary["train_tokens"], summary["validation_tokens"]) == (2_869_008, 232_371)
    assert (summary["documents"], summary["bytes"]) == (497, 10_228_433 + 819_842)
    with gzip.open(folder / "val.jsonl.gz") as file:
        assert ids == marked([json.loads(line)["text"] for line in file], tokenizer)
