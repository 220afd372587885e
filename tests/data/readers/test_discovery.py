import gzip
import json
import os
import random

import pytest
from data.readers.reading import as_json_lines, as_parquet, inputs, read, rows, warnings, write

from kilnlm.data.readers.discovery import list_files
from kilnlm.data.readers.listing_scope import listing_scope
from kilnlm.data.readers.records import Skipped
from kilnlm.runtime.errors import UserError
from kilnlm.runtime.ownership import RUN_MARKER

NOISE = random.Random(0).randbytes(2000)


def fill(folder, files):
    for name, content in files.items():
        write(folder / name, content)
    return folder


def test_a_folder_is_read_in_order_without_hidden_and_binary_files(tmp_path, capsys):
    files = {"b.txt": "b", "a/z.py": "a", "c.jsonl.gz": gzip.compress(as_json_lines(rows(["c"])))}
    fill(tmp_path, files | {".git/HEAD": "x", "a/.env": "x", "logo.png": NOISE})
    (tmp_path / "a" / "loop").symlink_to(tmp_path)
    (tmp_path / "broken").symlink_to("nowhere")
    assert [path.name for path in list_files(str(tmp_path))] == ["z.py", "b.txt", "c.jsonl.gz", "logo.png"]
    assert read(tmp_path) == ["a", "b", "c"]
    notices = capsys.readouterr().err
    assert [notices.count(words) for words in ("2 hidden files", "1 binary file", "1 broken link")] == [1] * 3


def test_globs_and_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(fill(tmp_path, {"d/a.txt": "a", "d/e/b.txt": "b", "d/[c].md": "c"})))
    assert read("~/d/*.txt") == ["a"]
    assert read("~/d/**/*.txt") == ["a", "b"]
    assert read("~/d/**") == ["c", "a", "b"]
    assert read("~/d/[c].md") == ["c"]


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("constraints.md", r"constraints\.md\. Check the path"),
        ("trian.txt", r"no file or folder trian\.txt\. Did you mean train\.txt"),
        ("nowhere/train.jsonl", "no file or folder"),
        ("*.csv", "No file matches"),
        ("", "path is empty"),
        ("s3://bucket/key", "is a URL"),
        ("x" * 5000, "too long"),
        ("hollow", "no files to read"),
        ("pipe", "is a pipe"),
        ("empty.jsonl", r"empty\.jsonl is empty"),
        ("pictures", "only binary files"),
        ("pictures/a.png", r"a\.png is a binary file"),
        ("pointers", r"a\.parquet is a Git LFS pointer"),
        ("paper.pdf", "is a binary file"),
        ("packed.gz", "Decompress it"),
    ],
    ids=lambda value: value[:20],
)
def test_what_cannot_be_read_is_refused_at_once(tmp_path, monkeypatch, path, message):
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n"
    fill(tmp_path, {"train.txt": "a", "empty.jsonl": "", "paper.pdf": "%PDF-1.4\n", "pictures/a.png": NOISE})
    fill(tmp_path, {"pointers/a.parquet": pointer, "packed.gz": gzip.compress(as_parquet(rows(["a"])))})
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hollow").mkdir()
    os.mkfifo("pipe")
    with pytest.raises(UserError, match=message):
        inputs(path)


def test_every_file_of_a_source_tree_is_a_document(tmp_path):
    files = {
        "README.md": "# A, b\n",
        "index.js": "[a, b] = [b, a];\n",
        "package.json": '{"name": "thing"}\n',
        "tsconfig.json": '{\n  // a comment\n  "strict": true\n}\n',
    }
    assert read(fill(tmp_path, files)) == list(files.values())
    files |= {f"z{n}.py": f"x = {n}\n" for n in range(5)} | {"zz.csv": "a,b\n1,2\n"}
    assert read(fill(tmp_path, files)) == list(files.values())


def test_the_notes_of_a_data_set_are_not_data(tmp_path, capsys):
    fill(tmp_path, {"README.md": "# Card", "LICENSE": "MIT", "dataset_info.json": '{"description": "x"}'})
    assert read(fill(tmp_path, {"data/0.parquet": as_parquet(rows(["a", "b"]))})) == ["a", "b"]
    assert "Skipped 3 files of notes or settings" in capsys.readouterr().err


def test_records_with_an_unclear_field_are_not_read_as_text(tmp_path):
    fill(tmp_path, {"notes.txt": "x", "data.jsonl": as_json_lines([{"title": "a", "body": "b"}] * 2)})
    with pytest.raises(UserError, match="title, body"):
        inputs(tmp_path)


def test_one_file_in_another_encoding_is_skipped_and_many_are_refused(tmp_path):
    fill(tmp_path, {"a.txt": "a", "b.txt": b"caf\xe9 noir", "c.txt": ""})
    assert read(tmp_path) == [
        "a",
        Skipped("invalid Unicode", f"{tmp_path}/b.txt, line 1", bad=True),
        Skipped("empty", f"{tmp_path}/c.txt", bad=False),
    ]
    with pytest.raises(UserError, match=r"2 of the 4 files.*data\.encoding"):
        inputs(fill(tmp_path, {"d.txt": b"th\xe9"}))


def test_the_stamp_sees_an_edit_that_keeps_size_and_date(tmp_path):
    path = write(tmp_path / "a.txt", "one")
    stamp, stat = inputs(path)[0].stamp, path.stat()
    assert inputs(path)[0].stamp == stamp
    while path.stat().st_ctime_ns == stat.st_ctime_ns:  # the clock ticks coarsely
        os.utime(write(path, "two"), ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert inputs(path)[0].stamp != stamp


def test_names_sizes_and_stamps_are_those_that_stored_cache_keys_hash(tmp_path):
    fill(tmp_path, {"a.py": "x = 1", "package.json": '{"name": "a"}'})
    for file, suffix in zip(inputs(tmp_path), ["", ":as text"], strict=True):
        stat = (tmp_path / file.name).stat()
        assert file.size == stat.st_size
        assert file.stamp == f"{file.name}:{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}{suffix}"


def test_no_bad_text_is_forgiven_in_a_folder_at_a_fraction_of_zero(tmp_path):
    fill(tmp_path, {"a.txt": "a", "b.txt": b"b" * 100_000 + b"caf\xe9"})  # past what detection looks at
    assert read(tmp_path)[1].bad
    with pytest.raises(UserError, match=r"b\.txt.*invalid Unicode"):
        read(tmp_path, max_bad_fraction=0)


def test_a_table_without_the_named_field_is_not_taken_for_a_fixture(tmp_path):
    fill(tmp_path, {"a.txt": "a", "b.txt": "b", "c.csv": "id,body\n1,c d\n"})
    with pytest.raises(UserError, match="no field 'story'"):
        inputs(tmp_path, text_field="story")


def test_a_folder_of_single_records_is_data_and_not_settings(tmp_path):
    fill(tmp_path, {"README.md": "# Card", "0.json": '{"body": "a"}', "1.json": '{"body": "b"}'})
    assert read(tmp_path) == ["a", "b"]


def test_files_come_in_the_order_of_their_paths(tmp_path):
    names = ["a/b.txt", "a-b/c.txt", "a.txt", "a b/x/y.txt", "B.txt", "a/b/c.txt"]
    assert list_files(str(fill(tmp_path, dict.fromkeys(names, "x")))) == sorted(
        tmp_path / name for name in names
    )


OUTPUT = {
    f"run/{RUN_MARKER}": "",
    "run/metrics.jsonl": '{"step": 1}\n{"step": 2}\n',
    "run/checkpoints/step-1/config.json": "{}",
    f"runs/starting/{RUN_MARKER}": "",
    "runs/starting/.lock": "",
    "exported/config.json": json.dumps({"model_type": "llama"}),
    "exported/model.safetensors": NOISE,
    "exported/README.md": "# A model",
    "model.gguf": b"GGUF" + NOISE,
    "cache/.kilnlm.lock": "",
    f"cache/given-{'0' * 20}/texts.jsonl": '{"text": "other"}\n',
}


@pytest.mark.parametrize("pattern", [".", "*", "**", "**/*.json*"])
def test_own_output_is_never_data_and_changes_nothing_else(tmp_path, monkeypatch, capsys, pattern):
    monkeypatch.chdir(fill(tmp_path, {"README.md": "# Card", "d/a.jsonl": as_json_lines(rows(["a", "b"]))}))
    before = [(file.name, file.stamp) for file in inputs(pattern)]
    capsys.readouterr()
    fill(tmp_path, OUTPUT)
    assert [(file.name, file.stamp) for file in inputs(pattern)] == before
    (note,) = capsys.readouterr().err.splitlines()
    assert "outputs of kilnlm: " in note


def test_a_file_of_a_run_can_be_named_but_the_run_is_no_data(tmp_path):
    fill(tmp_path, OUTPUT | {"run/samples.jsonl": as_json_lines(rows(["a"]))})
    assert read(tmp_path / "run/samples.jsonl") == ["a"]
    with pytest.raises(UserError, match="no files to read"):
        inputs(tmp_path / "run")


@pytest.mark.parametrize("pattern", [".", "*/*.txt"])
def test_a_users_data_in_a_run_or_a_model_folder_is_read(tmp_path, pattern):
    fill(
        tmp_path, {f"run/{RUN_MARKER}": "", "run/config.yaml": "x", "run/log.txt": "x", "run/texts.txt": "b"}
    )
    fill(
        tmp_path, {"hf/config.json": '{"model_type": "x"}', "hf/model.safetensors": "", "hf/merges.txt": "x"}
    )
    fill(tmp_path, {"hf/corpus.txt": "a"})
    assert read(tmp_path / pattern) == ["a", "b"]


def test_a_run_of_the_first_version_leaves_out_only_its_own_folder(tmp_path):
    fill(tmp_path, {"a.txt": "a", f"mine/{RUN_MARKER}": "", "mine/config.yaml": "mine"})
    fill(tmp_path, {f"other/{RUN_MARKER}": "", "other/config.yaml": "other"})
    with listing_scope([tmp_path / "mine"]):
        assert (read(tmp_path, pipeline_version=1), read(tmp_path)) == (["a", "other"], ["a"])


@pytest.mark.parametrize(
    ("files", "warning"),
    [
        ({"book.pdf": b"%PDF-" + NOISE * 50, "logo.png": NOISE * 99}, "is left out: 100 kB in"),
        ({"all.json": json.dumps({"data": rows(["word"] * 5000)})}, "is left out"),
        ({"all.json": json.dumps({"data": rows(["word"] * 5000)}), "notes.txt": "x"}, "read as plain text"),
        ({"train.jsonl": '"a"', "test.jsonl": '"b"', "valid.txt": "c"}, "named like validation or test data"),
        ({"logo.png": NOISE * 99, "train.py": "a", "test_train.py": "b", "contest.txt": "c"}, None),
    ],
)
def test_a_folder_that_is_mostly_not_read_as_meant_is_warned_of(tmp_path, files, warning):
    inputs(fill(tmp_path, files | {f"{n}.jsonl": as_json_lines(rows(["a", "b"])) for n in range(2)}))
    assert [warning in text for text in warnings()] == [True] * bool(warning)
