import shutil

import numpy as np
import pytest
from data.kit import TEXTS, documents, opened, prose, warned, with_eos, write_ids, write_jsonl

from kilnlm.data import contamination

pytestmark = pytest.mark.usefixtures("small_shards")


def as_one_text(path, texts):
    path.write_text(" ".join(texts))
    return path


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("val", ["the folder", "its last file", "a copy"])
def test_the_same_files_get_a_warning(val, stream, four_files, tmp_path):
    path = {
        "the folder": four_files,
        "its last file": four_files / ".." / "data" / "3.jsonl",
        "a copy": shutil.copytree(four_files, tmp_path / "copy"),
    }[val]
    with opened(f"{four_files}/*.jsonl", val=[path], stream=stream):
        assert "is also training data" in warned()


@pytest.mark.parametrize(
    ("texts", "is_trained_on"),
    [
        (TEXTS[::-7], True),
        (TEXTS[::10] + documents(30, tag="v"), True),
        (TEXTS[:30] + documents(120, tag="v"), False),
    ],
)
def test_most_of_the_documents_in_any_order_get_a_warning(texts, is_trained_on, four_files, tmp_path):
    with opened(four_files, val=[write_jsonl(tmp_path / "val.jsonl", texts)]):
        assert bool(warned()) == is_trained_on


@pytest.mark.parametrize(("seeds", "is_trained_on"), [([7, 2], True), ([20, 21], False)])
def test_the_same_text_cut_into_other_documents_gets_a_warning(seeds, is_trained_on, tmp_path):
    train = write_jsonl(tmp_path / "train.jsonl", [prose(500, seed) for seed in range(9)])
    with opened(train, val=[as_one_text(tmp_path / "val.txt", [prose(500, seed) for seed in seeds])]):
        assert bool(warned()) == is_trained_on


@pytest.mark.parametrize(
    ("val", "is_trained_on"), [("ids/1.bin", True), ("copy.bin", True), ("other.bin", False)]
)
def test_token_files_too_large_to_search_get_a_warning(val, is_trained_on, tmp_path, monkeypatch):
    monkeypatch.setattr(contamination, "_MAX_SEARCHED_TOKENS", 0)
    (tmp_path / "ids").mkdir()
    for name, ids in zip(("ids/0", "ids/1", "other"), np.array_split(with_eos(TEXTS[:60]), 3), strict=True):
        write_ids(tmp_path / f"{name}.bin", ids)
    shutil.copy(tmp_path / "ids/0.bin", tmp_path / "copy.bin")
    with opened(tmp_path / "ids", val=[tmp_path / val]):
        assert bool(warned()) == is_trained_on


def test_training_on_the_first_few_documents_is_not_most_of_them(tmp_path):
    val = write_jsonl(tmp_path / "val.jsonl", TEXTS)
    with opened(write_jsonl(tmp_path / "train.jsonl", TEXTS[:30]), val=[val]):
        assert not warned()
