import hashlib
import random
import re
from contextlib import suppress

import pytest
from data.kit import checked, documents, loaded, opened, validation_ids, word_level, write_jsonl

from kilnlm.data.sampling.batch import IGNORE_INDEX
from kilnlm.runtime.errors import UserError

pytestmark = pytest.mark.usefixtures("small_shards")


def test_ids_beyond_16_bits_come_back_unchanged(tmp_path):
    names = {f"w{index}": index for index in range(70_001)}
    tokenizer = loaded(tmp_path / "wide", word_level(names), tokenizer_config={"eos_token": "w1"})
    texts = ["w7 " * 400, "w65535 w65536 w70000", "w8 " * 4000]
    with opened(val=[write_jsonl(tmp_path / "a.jsonl", texts)], tokenizer=tokenizer) as corpus:
        assert validation_ids(corpus) == [7] * 400 + [1, 65_535, 65_536, 70_000, 1] + [8] * 4000 + [1]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([*documents(12), "", "é"], "222f2f6b29d2e9b5"),
        (
            [{"input_ids": [n, 70_000], "labels": [IGNORE_INDEX, 70_000]} for n in range(12)],
            "cb8b197ea52b463c",
        ),
    ],
)
def test_shards_have_the_bytes_of_the_released_format(rows, expected, cache_dir, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # the header names the file of a skipped record
    write_jsonl(tmp_path / "a.jsonl", rows)
    with opened("a.jsonl", val_fraction=0.3, vocab_size=2**17):
        (shard,) = cache_dir.rglob("*.shard")
    assert hashlib.sha256(shard.read_bytes()).hexdigest()[:16] == expected


def test_a_shard_may_hold_documents_with_and_without_labels(tmp_path):
    unlabelled = [{"input_ids": [n, n, n]} for n in range(100)]  # more than one chunk
    path = write_jsonl(
        tmp_path / "a.jsonl", [*unlabelled, {"input_ids": [7, 8, 9], "labels": [7, IGNORE_INDEX, 9]}]
    )
    with opened(val=[path], tokenizer=None) as corpus:
        (val,) = corpus.validation_sets(2, None).values()
        targets = val.batch(range(len(val))).targets
    assert targets.tolist() == [[n, n] for n in range(100)] + [[IGNORE_INDEX, 9]]


def test_a_header_with_any_wrong_value_is_refused_or_harmless(cache_dir, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [*documents(12), ""])
    whole = checked(path, val_fraction=0.3)
    (shard,) = cache_dir.rglob("*.shard")
    line, arrays = shard.read_bytes().split(b"\n", 1)
    values = re.compile(rb'(?<=[:,\[])(-?[\d.]+|"[^"]*"(?!:)|true|\[[^\[\]]*\]|\{[^{}]*\})')
    wrong = [
        b"-1",
        b"0",
        b"7",
        b"1e30",
        b"9" * 19,
        b"9" * 30,
        b'"x"',
        b'"O"',
        b'"<u4"',
        b"null",
        b"[]",
        b"{}",
    ]
    rng = random.Random(0)
    for _ in range(100):
        value = values.search(line, rng.randrange(len(line) - 6))
        shard.write_bytes(line[: value.start()] + rng.choice(wrong) + line[value.end() :] + b"\n" + arrays)
        shard.with_suffix(".kilnlm").unlink(missing_ok=True)  # as release 0.1.0 wrote it
        with suppress(UserError):
            assert checked(path, val_fraction=0.3)["digest"] == whole["digest"]
