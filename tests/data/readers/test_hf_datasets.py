"""The Hub, through the real clients and a mock server; and `save_to_disk` folders."""

import gzip
import random

import pytest
from data.readers.reading import as_json_lines, as_parquet, inputs, read, rows
from datasets import Dataset, DatasetDict, load_from_disk

from kilnlm.data.readers.hf_datasets import is_hub_source
from kilnlm.runtime.errors import KilnError, UserError

CARD = b"""---
configs:
- config_name: small
  data_files: [{split: train, path: small/a*}, {split: validation, path: small/b*}]
- config_name: large
  data_files: [{split: train, path: large/*}]
---
"""


def shard(*texts):
    return as_parquet(rows(texts))


def test_which_paths_name_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "here").mkdir()
    remote_paths = ["hf:here/name", "hf://datasets/org/name", "org/name-v1.5"]
    local_paths = [
        "here/name",
        "org/train.jsonl",
        "./org/name",
        "../name",
        "a/b/c",
        "org/*",
        "name",
        "~/name",
    ]
    assert list(filter(is_hub_source, remote_paths + local_paths)) == remote_paths


@pytest.mark.parametrize("path", ["org/set", "hf:org/set", "hf://datasets/org/set"])
def test_each_file_of_the_split_is_an_input_read_on_its_own(hub, path):
    files = {"data/train-0.parquet": shard("a", "b"), "data/train-1.parquet": shard("c")}
    hub.add("org/set", files | {"data/test-0.parquet": shard("held out")})
    first, second = inputs(path)
    assert [first.size, second.size] == [len(data) for data in files.values()]
    assert list(second.records()) == ["c"]
    assert {name for name, _ in hub.served} == {"data/train-1.parquet"}
    assert list(first.records()) == ["a", "b"]
    assert read(path, validation=True) == ["held out"]


def test_a_local_folder_does_not_hide_an_explicit_hub_name(hub, tmp_path):
    hub.add("org/set", {"train.parquet": shard("remote")})
    (tmp_path / "org/set").mkdir(parents=True)
    (tmp_path / "org/set/train.parquet").write_bytes(shard("local"))
    assert read("hf:org/set") + read("org/set") == ["remote", "local"]


def test_configurations_splits_and_patterns(hub):
    files = {"small/a.parquet": shard("a"), "small/b.parquet": shard("b"), "large/c.parquet": shard("c")}
    hub.add("org/set", files | {"README.md": CARD})
    assert read("org/set", hub_config="large") == ["c"]
    assert read("org/set", hub_config="small", split="validation") == ["b"]
    assert read("hf:org/set/small/*.parquet") == ["a", "b"]
    for options, message in [
        ({}, r"several configurations.*data\.hub_config to one of: small, large"),
        ({"hub_config": "tiny"}, "no configuration 'tiny'.*small, large"),
        ({"hub_config": "small", "split": "train[:1%]"}, r"are: train, validation.*data\.max_rows"),
    ]:
        with pytest.raises(UserError, match=message):
            inputs("org/set", **options)


def test_inputs_stay_on_the_commit_that_they_were_listed_at(hub):
    commit = hub.add("org/set", {"train.parquet": shard("old")})
    hub.add("org/set", {"train.parquet": shard("tagged")}, revision="v1")
    (listed,) = inputs("org/set")
    assert listed.name == "hf:org/set/train.parquet"  # stored cache keys hash these two
    assert listed.stamp == f"hf://datasets/org/set@{commit}/train.parquet"
    hub.add("org/set", {"train.parquet": shard("new")})
    assert list(listed.records()) + read("org/set") == ["old", "new"]
    assert inputs("org/set", revision=commit)[0].stamp == listed.stamp != inputs("org/set")[0].stamp
    assert read("org/set", revision="v1") == read("hf:org/set@v1") == ["tagged"]
    with pytest.raises(UserError, match="no revision 'v2'"):
        inputs("org/set", revision="v2")


@pytest.mark.parametrize("name", ["train.jsonl.gz", "train.parquet"])
def test_faults_in_the_middle_of_a_file_lose_and_repeat_nothing(hub, name, capsys):
    texts = [random.Random(seed).randbytes(1000).hex() for seed in range(3000)]
    data = gzip.compress(as_json_lines(rows(texts)), 1) if "json" in name else shard(*texts)
    hub.add("org/set", {name: data})
    hub.fail("/api/datasets/org/set", "drop", 429)
    records = inputs("org/set")[0].records()
    hub.served.clear()
    first = next(records)
    assert name == "train.parquet" or sum(size for _, size in hub.served) < len(data) / 2
    hub.fail(name, "drop", 503, "drop", *[429] * 9)  # more than huggingface_hub itself sits out
    assert [first, *records] == texts
    assert not any(hub.faults.values())
    assert "HTTP 429" in capsys.readouterr().err


def test_a_long_file_takes_few_requests_and_each_byte_is_downloaded_once(hub):
    data = as_json_lines(rows(["word " * 1000] * 3000))
    hub.add("org/set", {"train.jsonl": data})
    assert len(read("org/set")) == 3000
    assert len(hub.served) <= 6
    assert sum(size for _, size in hub.served) == len(data)


def test_a_mirror_may_ignore_ranges(hub):
    texts = [f"{number} " * 200 for number in range(3000)]
    hub.add("org/set", {"train.jsonl": as_json_lines(rows(texts))})
    records = inputs("org/set")[0].records()
    first = next(records)
    hub.honours_ranges = False
    assert [first, *records] == texts


def test_faults_while_listing_are_outlasted(hub):
    hub.add("org/set", {"train.parquet": shard("a")})
    hub.fail("/tree/", 429, "drop")
    assert read("org/set") == ["a"]
    assert not any(hub.faults.values())


@pytest.mark.parametrize("name", ["train.jsonl", "train.parquet"])
def test_a_lasting_fault_is_not_blamed_on_the_data(hub, name):
    hub.add("org/set", {name: as_json_lines(rows(["a"])) if "json" in name else shard("a")})
    (file,) = inputs("org/set")
    hub.fail(name, *["drop"] * 99)
    with pytest.raises(KilnError, match=r"from the Hub.*same command again") as caught:
        list(file.records())
    assert not isinstance(caught.value, UserError)
    assert sum(hub.waits) >= 300


def test_a_gated_data_set_needs_its_token(hub, monkeypatch):
    hub.add("org/set", {"README.md": b"# Card", "train.parquet": shard("a")}, token="hf_right")
    for token in ("", "hf_wrong"):
        monkeypatch.setenv("HF_TOKEN", token)
        with pytest.raises(UserError, match=r"is gated.*HF_TOKEN"):
            read("hf:org/set")
    monkeypatch.setenv("HF_TOKEN", "hf_right")
    (file,) = inputs("hf:org/set")
    assert list(file.records()) == ["a"]
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(UserError, match=r"refuses.*HF_TOKEN"):
        list(file.records())


def test_an_unknown_name_is_explained_both_ways(hub):
    with pytest.raises(UserError, match=r"no file or folder org/set.*no data set org/set"):
        inputs("org/set")


def test_an_absent_hub_is_given_up_promptly(hub):
    hub.fail("/api/", *[502] * 4)
    with pytest.raises(UserError, match=r"Cannot reach the Hub.*HTTP 502"):
        inputs("hf:org/set")
    assert hub.faults["/api/"] == [502]
    hub.stop()
    hub.waits.clear()
    with pytest.raises(UserError, match=r"Cannot reach the Hub.*--data"):
        inputs("hf:org/set")
    assert 0 < sum(hub.waits) < 5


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
