import re
from pathlib import Path

import numpy as np
import pytest

import kilnlm
from kilnlm import Config, UserError
from kilnlm.api.arguments import StoredKeys, merge_config, parse_config
from kilnlm.cli.main import run
from kilnlm.cli.options import parse_options
from kilnlm.config.yaml_files import as_yaml
from kilnlm.tokenizers import load_tokenizer


def test_the_published_flags_of_nanomind():
    words = (
        "--data_path d --out_dir o --seq_len 8 --num_workers 2 "
        "--tokenizer_name n --tokenizer_dir t --vocab_size_override 99 "
        "--hidden_size 40 --n_layers 3 --n_heads 4 --n_kv_heads 2 --rope_theta 5 --max_position_embeddings 16 "
        "--global_batch_size 6 --micro_batch_size 3 --lr 0.1 --weight_decay 0.2 --warmup_steps 7 --max_steps 9 "
        "--save_every 4 --clip_grad 2 --bf16 --seed 1"
    )
    config = merge_config("nanomind", parse_options(words.split()))
    model, train, optim = config.model.own, config.train, config.optim
    assert (config.data.train[0].path, config.out, config.tokenizer, config.data.workers, config.seed) == (
        "d",
        "o",
        "t",
        2,
        1,
    )
    assert [
        model[key] for key in ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads")
    ] == [99, 40, 3, 4]
    assert [model[key] for key in ("num_key_value_heads", "rope_theta", "max_position_embeddings")] == [
        2,
        5,
        16,
    ]
    assert (
        train.seq_len,
        train.batch_size,
        train.micro_batch_size,
        train.steps,
        config.checkpoint.every,
    ) == (8, 6, 3, 9, 4)
    assert (optim.lr, optim.weight_decay, optim.warmup_steps, optim.clip) == (0.1, 0.2, 7, 2)
    assert merge_config("nanomind", {"model_name": "a/b"}).model.model_dump(exclude_unset=True) == {
        "init_from": "a/b"
    }
    with pytest.raises(UserError, match="Unknown key"):
        merge_config("arc-100m", {"n_layers": 2})


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    "words",
    [
        ["train", "--data", "wiki", "--data", "books"],
        ["prepare", "--data", "wiki texts/*.txt", "old books/*.txt"],
        ["plan", "--data", "[wiki of ours, books of theirs]"],
        ["prepare", "--data", "a.txt", "--val", "wiki of ours", "books of theirs"],
        ["prepare", "nanomind", "--data_path", "wiki of ours", "--data_path", "books of theirs"],
        ["prepare", "--data", "wiki " * 45],
        ["train", "run.yaml"],
        ["train", "run.yaml", "--devices", "2"],
        ["eval", "RUN", "--data", "wiki of ours", "books of theirs"],
        ["resume", "RUN", "--data", "wiki of ours", "books of theirs"],
    ],
    ids=" ".join,
)
def test_a_string_on_the_command_line_or_in_yaml_is_a_path(words, here, request, capsys):
    Path("run.yaml").write_text("data:\n  train: [wiki of ours, books of theirs]\n")
    Path("a.txt").write_text("Some text.\n" * 100)
    if "RUN" in words:
        words = [words[0], str(request.getfixturevalue("trained")), *words[2:]]
    capsys.readouterr()
    assert run(words) == 2
    assert re.search(r"(no file or folder|No file matches|name too long).*wiki", capsys.readouterr().err)


def test_the_ranks_and_a_resume_get_the_sources_as_paths(here):
    given = parse_config(None, {"data": [Path("wiki of ours"), Path("books of theirs")]}).given()
    Path("for-ranks.yaml").write_text(as_yaml(given))
    assert parse_config("for-ranks.yaml", {}).given() == parse_config(StoredKeys(given), {}).given() == given


def test_texts_may_come_through_a_config():
    texts = ["the first text", "the second text"]
    assert parse_config(Config(data=texts), {}).data.train == parse_config(None, {"data": texts}).data.train


def test_an_empty_path_is_not_the_working_folder(here):
    Path("a.txt").write_text("Some text.\n" * 100)
    with pytest.raises(UserError, match="path is empty"):
        kilnlm.prepare(data="")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"budget": "100M"}, "Write 100m for minutes, or --train.tokens 100M"),
        ({"eval.every": "1M"}, "Write 1m for minutes, or 1e6 for steps"),
        ({"model.arch": "mine.py:Net", "model.widths": "128,256"}, r"Write 128256 or \[128,256\]"),
    ],
)
def test_a_value_with_two_readings_is_refused_unless_a_run_has_stored_it(keys, message, here):
    Path("run.yaml").write_text(as_yaml(keys))
    for arguments in ((None, keys), (keys, {}), ("run.yaml", {})):
        with pytest.raises(UserError, match=message):
            parse_config(*arguments)
    resumed = parse_config(StoredKeys(keys), {}).given()
    Path("for-ranks.yaml").write_text(as_yaml(resumed))
    assert parse_config("for-ranks.yaml", {}).given() == resumed


def test_a_local_folder_with_a_built_in_name(here):
    keys = {"tokenizer": "bytes", "data": "copy-paste"}
    Path("bytes").mkdir()  # as after --out bytes
    stored = parse_config(None, keys).given()
    assert (stored["tokenizer"], stored["data.train"]) == ("bytes", [{"path": "copy-paste"}])

    load_tokenizer("byt5").save(Path("bytes"))
    Path("copy-paste").mkdir()
    for key, name in keys.items():
        with pytest.raises(UserError, match=rf"is both .*\./{name} for"):
            parse_config(None, {key: name})
        assert str(here / name) in str(parse_config(None, {key: f"./{name}"}).given())
    assert parse_config(None, {"data": "copy-paste:"}).data.train[0].path == "copy-paste:"
    assert parse_config(StoredKeys(stored), {}).given() == stored


def test_a_file_in_place_of_a_recipe_is_announced(here, capsys):
    Path("nanomind").write_text("seed: 1\n")
    assert parse_config("nanomind", {}).given() == {"seed": 1}
    assert "not the built-in recipe" in capsys.readouterr().err


def test_an_option_replaces_the_keys_below_it_in_a_file(here):
    Path("run.yaml").write_text("data:\n  train: {path: a.txt}\nmodel:\n  rope_scaling: {factor: 4}\n")
    config = merge_config("run.yaml", parse_options(["--model.rope_scaling", "null", "--data", "b.txt"]))
    assert (config.model.own, config.data.train[0].path) == ({"rope_scaling": None}, "b.txt")
    assert merge_config("run.yaml", {"model": None}).model.own == {"rope_scaling": {"factor": 4}}


def holds_itself():
    tree = {}
    tree["model"] = tree
    return tree


@pytest.mark.parametrize("verb", ["train", "plan", "prepare"])
@pytest.mark.parametrize(
    ("first", "keys", "named"),
    [
        (["a text", "another"], {}, "first argument"),
        (np.zeros(3), {}, "first argument"),
        ({1: 2}, {}, "Unknown key 1"),
        (holds_itself(), {}, "nests deeper"),
        (None, {"data": 5}, "data.train"),
        (None, {"data": iter([5])}, "data.train"),
        (None, {"data": np.zeros((2, 2))}, "data.train"),
        (None, {"data": [b"a text", b"another"]}, "data.train"),
        (None, {"data": ["a text", "another"], "data.cache_dir": ["x"]}, "data.cache_dir"),
        (None, {"train": {"steps": np.arange(3)}}, "train.steps"),
        (None, {"model": {"arch": "mine.py:Net", "activation": print}}, "model.activation"),
        (None, {"gpu": 8}, "gpu"),
    ],
)
def test_a_wrong_type_from_python_gets_one_message(verb, first, keys, named, here):
    with pytest.raises(UserError, match=named):
        getattr(kilnlm, verb)(first, **keys)
