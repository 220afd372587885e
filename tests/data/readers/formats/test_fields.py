"""The text field, and pre-tokenized rows."""

import pytest
from data.readers.reading import FORMATS, read, write
from datasets import Dataset

from kilnlm.runtime.errors import UserError


def listed(rows):
    return [(row.ids.tolist(), None if row.loss_mask is None else row.loss_mask.tolist()) for row in rows]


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


@pytest.mark.parametrize("form", [form for form in FORMATS if form != "separated"])
def test_the_text_field_is_found_or_the_fields_are_listed(tmp_path, form):
    def read_columns(names, **options):
        records = [{"n": n} | {name: f"{name} {n}" for name in names} for n in range(2)]
        suffix = "csv" if form in ("csv", "tsv", "semicolons") else "json"
        return read(write(tmp_path / f"data.{suffix}", FORMATS[form](records)), **options)

    assert read_columns(["url", "Raw_Content"]) == ["Raw_Content 0", "Raw_Content 1"]
    assert read_columns(["story"]) == ["story 0", "story 1"]
    assert read_columns(["text", "Body"], text_field="body") == ["Body 0", "Body 1"]
    for names in (["title", "body"], ["text", "content"], ["url"]):
        with pytest.raises(UserError, match=rf"fields are: n, {', '.join(names)}\..*data\.text_field"):
            read_columns(names)
    with pytest.raises(UserError, match=r"no field 'txet'.*n, text.*Did you mean text"):
        read_columns(["text"], text_field="txet")


def test_a_tokenizers_batch_of_one_is_a_row(read_rows):
    assert listed(read_rows([{"input_ids": [[1, 2]], "attention_mask": [[1, 0]]}])) == [([1], None)]


def test_a_mask_of_another_length_is_a_bad_row(read_rows):
    _, skipped = read_rows([{"input_ids": [1, 2], "attention_mask": mask} for mask in ([1, 1], [1])])
    assert skipped.reason == "labels or mask not as long as the ids"
