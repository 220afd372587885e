import random
import shutil

import pytest
from data.kit import BYTES, TEXTS, documents, in_bulk, opened, prose, validation_ids, write_ids, write_jsonl

import kilnlm
from kilnlm.config.data import DataConfig
from kilnlm.data.corpus import resolve_tokenizer
from kilnlm.data.source_files import find_source_files
from kilnlm.data.tokenize import bpe_training
from kilnlm.data.tokenize.bpe_training import sample_training_text
from kilnlm.runtime import notices
from kilnlm.runtime.errors import UserError
from kilnlm.tokenizers.byte_level import train_bpe

pytestmark = pytest.mark.usefixtures("small_shards")


def test_a_bpe_is_trained_once_and_the_same_anywhere(tmp_path, capsys):
    path = write_jsonl(tmp_path / "a.jsonl", documents(200))
    first = resolve_tokenizer("bpe:400", DataConfig(train=path))
    assert first.vocab_size == 400 and "Training a BPE" in capsys.readouterr().err
    assert resolve_tokenizer("bpe:400", DataConfig(train=path)).fingerprint == first.fingerprint
    assert not capsys.readouterr().err
    copy = shutil.copy(path, tmp_path / "copy.jsonl")
    assert resolve_tokenizer("bpe:400", DataConfig(train=copy)).fingerprint == first.fingerprint
    few = resolve_tokenizer("bpe:1B", DataConfig(train=path))
    assert f"the vocabulary size is {few.vocab_size:,}." in capsys.readouterr().err
    for spec in ("bpe:256", "bpe", "bpe:many"):
        with pytest.raises(UserError, match="at least 257"):
            resolve_tokenizer(spec, DataConfig(train=path))
    with pytest.raises(UserError, match="holds token ids"):
        resolve_tokenizer("bpe:400", DataConfig(train=write_ids(tmp_path / "a.bin", range(99))))


@pytest.mark.parametrize("layout", ["packed", "rows"])
@pytest.mark.parametrize(
    ("count", "fraction"), [(1, 0.5), (2, 0.1), (3, 0.3), (7, 0.1), (12, 0.05), (300, 0.1)]
)
def test_a_bpe_never_learns_from_validation_data(count, fraction, layout, tmp_path):
    words = iter(range(10**6))  # each occurs once
    texts = [" ".join(f"{next(words):05}" for _ in range(30 + n % 7 * 9)) + " " for n in range(count)]
    path = write_jsonl(tmp_path / "a.jsonl", texts)
    data = DataConfig(train=path, val_fraction=fraction, layout=layout)
    learned = set(
        " ".join(sample_training_text(find_source_files(data, validation=False)[0], data, 10**6)).split()
    )
    with opened(path, val_fraction=fraction, layout=layout) as corpus:
        sets = corpus.validation_sets(1024, None).values()
        val = {
            word
            for one in sets
            for row in one.batch(range(len(one))).inputs
            for word in BYTES.decode(row).split()
        }
    everything = set(" ".join(texts).split())
    assert not learned & val
    assert len(learned) > 0.9 * len(everything - val) or (count, layout) == (1, "rows")


def test_the_sample_for_a_bpe_is_bounded_and_spread(tmp_path):
    data = DataConfig(train=write_jsonl(tmp_path / "a.jsonl", documents(2000)), val_fraction=0)
    sample = sample_training_text(find_source_files(data, validation=False)[0], data, 20_000)
    assert 10_000 < sum(map(len, sample)) < 27_000 and int(sample[-1].split()[0][1:]) > 1900


def test_a_sample_that_stops_early_has_no_validation_document_either(tmp_path, monkeypatch):
    monkeypatch.setattr(bpe_training, "_MIN_SAMPLE_BYTES", 30_000)
    monkeypatch.setattr(bpe_training, "_BYTES_READ_PER_BYTE_SAMPLED", 1)
    path = write_jsonl(tmp_path / "a.jsonl", TEXTS)
    data = DataConfig(train=path, val_fraction=0.2)
    sample = sample_training_text(find_source_files(data, validation=False)[0], data, 30_000)
    with opened(path, val_fraction=0.2) as corpus:
        validation_texts = BYTES.decode(validation_ids(corpus), special=True).split("<|endoftext|>")[:-1]
    assert 100 < len(sample) < 400
    assert len(validation_texts) > 200 and set(sample).isdisjoint(validation_texts)


def test_the_sample_follows_the_weights_of_the_sources(tmp_path, monkeypatch):
    monkeypatch.setattr(bpe_training, "_MAX_SAMPLE_BYTES", 4000)
    words = ("abcdefgh", "stuvwxyz")
    paths = [write_jsonl(tmp_path / f"{word}.jsonl", [word] * 2000) for word in words]
    for weights, expected in (([9, 1], [1, 8]), ([1, 9], [8, 1])):
        # Beside the two chat markers there are 7 merges, which make one word.
        tokenizer = resolve_tokenizer("bpe:266", DataConfig(train=paths, weights=weights))
        assert [len(tokenizer.encode(word)) for word in words] == expected


def test_another_validation_split_gets_another_tokenizer(tmp_path):
    (tmp_path / "a.txt").write_text("ab " * 200 + "xyz " * 100)
    with_tail, without_tail = (
        resolve_tokenizer("bpe:300", DataConfig(train=tmp_path / "a.txt", val_fraction=fraction))
        for fraction in (0, 0.5)
    )
    assert (len(with_tail.encode(" xyz")), len(without_tail.encode(" xyz"))) == (1, 4)


WORDS = {"hindi": "हिन्दी किताब पानी", "tamil": "தமிழ் புத்தகம் தண்ணீர்", "thai": "ที่นี่ หนังสือ น้ำดื่ม"}


def trained_on(path, size=400, **options):
    return resolve_tokenizer(f"bpe:{size}", DataConfig(train=path, **options))


@pytest.mark.parametrize("words", WORDS.values(), ids=list(WORDS))
def test_combining_marks_stay_with_their_letters_except_in_a_stored_run(words, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [f"{number} {words}" for number in range(50)])
    assert len(trained_on(path, pipeline_version=1).encode(f" {words}")) > 9
    assert len(trained_on(path).encode(f" {words}")) == 3  # and not the tokenizer that has just been cached


def test_the_fast_encoder_agrees_on_combining_marks(tmp_path):
    text = " ".join([*WORDS.values(), "it's 12\r\n\n  cafe\u0301 ❤️"])
    tokenizer = trained_on(write_jsonl(tmp_path / "a.jsonl", [text] * 9))
    notices.start()
    assert in_bulk(tokenizer.bulk_encoder(), [text] * 4000) == [tokenizer.encode(text)] * 4000
    assert not notices.collected()


def test_english_gets_the_tokenizer_of_release_0_1_0(tmp_path):
    """Since chat, with two markers after it."""
    path = write_jsonl(tmp_path / "a.jsonl", TEXTS)
    with_markers, released = trained_on(path, 402), trained_on(path, pipeline_version=2)
    assert released.fingerprint.startswith("cf8e74a9fc166698")
    assert all(with_markers.encode(text) == released.encode(text) for text in TEXTS)


def test_a_stored_run_trains_the_tokenizer_of_release_0_1_0_again(tmp_path):
    texts = [f"{prose(3000, seed)} {WORDS['hindi'] * 40} {'ACGGT' * 300}" for seed in range(3)]
    path = write_jsonl(tmp_path / "a.jsonl", texts)
    assert trained_on(path, pipeline_version=1, val_fraction=0.05).fingerprint.startswith("beca680dd714b70f")


@pytest.mark.parametrize("alphabet", ["ACGT", "的一是不了人", "a", " ", "=-", "Ab9+/"])
def test_the_trainer_gets_no_long_word(alphabet, tmp_path, monkeypatch):
    """Its time is quadratic in the length of a word."""
    text = "x" + "".join(random.Random(0).choices(alphabet, k=40_000)) + "x"
    given = []
    monkeypatch.setattr(
        bpe_training,
        "train_bpe",
        lambda texts, *args, **keys: given.extend(texts) or train_bpe(texts, *args, **keys),
    )
    tokenizer = trained_on(write_jsonl(tmp_path / "a.jsonl", [text]), val_fraction=0)
    assert "".join(given) == text and max(map(len, given)) <= 512
    assert len(tokenizer.encode(text)) < len(text.encode()) / 1.4


@pytest.fixture
def numbered_words(tmp_path):
    """Three documents of 0.8 MB, which is more than the head of a stream with a small window."""
    texts = [
        " ".join(f"{word:07}" for word in range(start, start + 100_000)) for start in (0, 10**5, 2 * 10**5)
    ]
    return write_jsonl(tmp_path / "a.jsonl", texts)


def test_a_stream_uses_the_tokenizer_and_the_tokens_that_prepare_has_cached(numbered_words, cache_dir):
    kilnlm.prepare(data=numbered_words, tokenizer="bpe:260")
    prepared = set(cache_dir.iterdir())
    options = {"stream": True, "shuffle_window": 1000, "val_fraction": 0.01}
    with opened(numbered_words, trained_on(numbered_words, 260, **options), **options):
        assert set(cache_dir.iterdir()) == prepared


@pytest.mark.parametrize("stream", [False, True])
def test_a_sample_of_part_of_a_source_has_no_stretch_of_it(stream, numbered_words, monkeypatch):
    monkeypatch.setattr(bpe_training, "_MIN_SAMPLE_BYTES", 1)
    monkeypatch.setattr(bpe_training, "_BYTES_READ_PER_BYTE_SAMPLED", 0.5)
    options = {"stream": stream, "shuffle_window": 1000, "val_fraction": 0.01}
    numbered_words.write_text(numbered_words.read_text() + '{"text": "the end"}')
    data = DataConfig(train=numbered_words, **options)
    sample = sample_training_text(find_source_files(data, validation=False)[0], data, 3_000_000)
    with opened(numbered_words, **options) as corpus:
        val = {word for word in BYTES.decode(validation_ids(corpus)).split() if len(word) == 7}
    learned = set(" ".join(sample).split())
    # Where two stretches meet in the validation data, they may spell another word.
    assert len(val) > 2000 and 150_000 < len(learned) < 250_000 and len(learned & val) < 10


def test_other_sampling_constants_get_another_tokenizer(tmp_path, monkeypatch):
    path = write_jsonl(tmp_path / "a.jsonl", TEXTS)
    first = trained_on(path)
    monkeypatch.setattr(bpe_training, "_MAX_SAMPLE_BYTES", 4000)
    assert trained_on(path).fingerprint != first.fingerprint
