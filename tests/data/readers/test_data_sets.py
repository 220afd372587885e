"""Saved data sets, and rows that are tokenised already."""

import pytest
from data.readers.reading import FORMATS, inputs, read, write
from datasets import Dataset, DatasetDict, load_from_disk

from kilnlm.runtime.errors import UserError


def listed(rows):
    return [(row.ids.tolist(), None if row.counted is None else row.counted.tolist()) for row in rows]


def test_a_saved_data_set_is_read_by_shard_without_its_caches(tmp_path):
    texts = [f"text {number}" for number in range(9)]
    Dataset.from_dict({"text": texts}).save_to_disk(tmp_path, num_shards=3)
    load_from_disk(tmp_path).map(lambda row: {"text": "changed"})
    assert list(tmp_path.glob("cache-*"))
    assert (len(inputs(tmp_path)), read(tmp_path)) == (3, texts)
    next(tmp_path.glob("data-00001*")).unlink()
    with pytest.raises(UserError, match="data-00001"):
        inputs(tmp_path)


def test_splits_of_a_saved_dictionary(tmp_path):
    splits = {name: Dataset.from_dict({"text": [name]}) for name in ("test", "train", "val")}
    DatasetDict(splits).save_to_disk(tmp_path)
    assert read(tmp_path) + read(tmp_path, validation=True) + read(tmp_path, split="test") == [
        "train",
        "val",
        "test",
    ]
    with pytest.raises(UserError, match=r"no split 'dev'. Its splits are: test, train, val"):
        read(tmp_path, split="dev")


@pytest.fixture(params=["saved", "parquet", "arrow file", "jsonl"])
def read_rows(request, tmp_path):
    def read_rows(records, **options):
        if request.param == "saved":
            Dataset.from_list(records).save_to_disk(tmp_path / "data")
        else:
            write(tmp_path / "data", FORMATS[request.param](records))
        return read(tmp_path / "data", **options)

    return read_rows


def test_labels_are_honoured_and_padding_is_removed_by_position(read_rows):
    rows = [
        {"input_ids": [5, 0, 70_000, 0], "labels": [-100, 0, 70_000, -100], "attention_mask": [1, 1, 1, 0]},
        {"input_ids": [0, 0, 8, 9], "labels": [0, 0, 8, -100], "attention_mask": [0, 0, 1, 1]},
    ]
    assert listed(read_rows(rows)) == [([5, 0, 70_000], [False, True, True]), ([8, 9], [True, False])]


def test_ids_are_preferred_to_text_unless_the_field_is_named(read_rows, capsys):
    rows = [{"text": "words", "input_ids": [1, 2], "labels": 1}]
    assert listed(read_rows(rows)) == [([1, 2], None)]
    assert "set data.text_field to text" in capsys.readouterr().err
    assert read_rows(rows, text_field="text") == ["words"]


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([2, 3, 4, 5], "already shifted"),
        ([-100, 3, 4, -100], "already shifted"),
        ([2, 3, 4], "already shifted"),
        ([9, 9, 9, 9], "differ from the input_ids"),
    ],
)
def test_labels_that_are_not_the_ids_are_refused(read_rows, labels, message):
    with pytest.raises(UserError, match=f"(row|line) 1 .*{message}"):
        read_rows([{"input_ids": [1, 2, 3, 4], "labels": labels}])


def test_unusable_rows_of_ids_are_skipped(read_rows):
    rows = [{"input_ids": ids} for ids in ([1, 2], [1, None], None, [-1, 2], [])]
    good, *skipped = read_rows(rows, max_bad_fraction=1)
    assert listed([good]) == [([1, 2], None)]
    assert [one.bad for one in skipped] == [True, True, True, False]
