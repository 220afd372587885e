from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kilnlm import Config, UserError
from kilnlm.api.inputs import as_config
from kilnlm.cli.options import parse_options
from kilnlm.config.reference import reference
from kilnlm.config.values import parse_count, seconds
from kilnlm.config.yaml_files import read_keys, write_config

YAML = "seed: 7\ndata:\n  train: café.txt\ntrain:\n  tokens: 1e6  # 1M\noptim:\n  lr: 3e-4\n  betas: [0.9, 0.95]\n"


@pytest.mark.parametrize(
    ("text", "value"),
    [("1e6", 10**6), ("20B", 2 * 10**10), ("152_587", 152587), ("1.5k", 1500), ("1,000", 1000)],
)
def test_sizes_as_people_type_them(text, value):
    assert Config(train={"tokens": text}).train.tokens == value


@given(st.integers(0, 10**18))
def test_counts_are_exact(number):
    assert parse_count(str(number)) == parse_count(f"{number:_}") == parse_count(f"{number:,}") == number


def test_durations():
    assert [seconds(text) for text in ("90s", "10m", "1h30m", "2d")] == [90, 600, 5400, 172800]


@pytest.mark.parametrize(
    "saved",
    [
        YAML.encode("utf-8-sig"),
        YAML.encode("utf-16"),
        YAML.replace("\n", "\r\n").encode(),
        f"---\n{YAML}\n\n".replace("  ", "\xa0\xa0").encode(),
        YAML.replace("café.txt", "\u201ccafé.txt\u201d").encode(),
    ],
)
def test_yaml_as_people_save_it(tmp_path, saved):
    (tmp_path / "clean.yaml").write_text(YAML, "utf-8")
    (tmp_path / "saved.yaml").write_bytes(saved)
    assert as_config(tmp_path / "saved.yaml", {}) == as_config(tmp_path / "clean.yaml", {})


def test_options_beat_the_file_and_a_new_length_replaces_the_old(tmp_path):
    (tmp_path / "a.yaml").write_text(YAML, "utf-8")
    words = [
        "--train.steps",
        "5",
        "--optim.lr=0.1",
        "--data",
        "a.txt",
        "--data",
        "b.txt",
        "--data.mask-documents",
    ]
    config = as_config(tmp_path / "a.yaml", parse_options(words))
    assert (config.seed, config.train.steps, config.train.tokens, config.optim.lr) == (7, 5, None, 0.1)
    assert [one.path for one in config.data.train] == ["a.txt", "b.txt"]
    assert config.data.mask_documents


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"train.seq_lne": 1}, "Did you mean train.seq_len"),
        ({"lr": 1}, "Did you mean optim.lr"),
        ({"model.hiden_size": 1}, "Did you mean model.hidden_size"),
        ({"model.arch": "lama"}, "Did you mean llama"),
        ({"train.steps": "1.5"}, "whole number"),
        ({"train.steps": 0}, "train.steps is '0'"),
        ({"optim.lr": "nan"}, "optim.lr"),
        ({"budget": "10"}, "duration with its unit"),
        ({"train.steps": 1, "train.tokens": 5}, "Give only one"),
        ({"model.hidden_size": 100, "model.num_attention_heads": 3}, "does not divide"),
        ({"model.num_attention_heads": 4, "model.num_key_value_heads": 3}, "does not divide"),
        ({"model.config": "x"}, "model.arch hf"),
        ({"train": 3}, "is a section"),
        ({"format_version": 99}, "Upgrade kilnlm"),
    ],
)
def test_mistakes_get_one_message(keys, message):
    with pytest.raises(UserError, match=message):
        Config(**keys)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nseed: 2\n", "line 2: seed is set twice"),
        ("train:\n\tsteps: 1\n", "not tabs"),
        ("a: " + "[" * 5000, "nests deeper|Mend the YAML"),
        (
            "a: &a [x, x]\n"
            + "".join(f"{chr(n + 1)}: &{chr(n + 1)} [{f'*{chr(n)},' * 9}]\n" for n in range(97, 110)),
            "Shorten",
        ),
        ("just words", "holds no keys"),
    ],
    ids=["twice", "tab", "deep", "aliases", "prose"],
)
def test_bad_files_are_named(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        read_keys(tmp_path / "a.yaml")


@given(st.text(st.characters(exclude_categories=["Cs"]), min_size=1, max_size=30))
def test_any_text_survives_being_stored(tmp_path_factory, text):
    config, path = (
        Config(log={"prompts": [text]}, data={"separator": text}),
        tmp_path_factory.mktemp("c") / "c.yaml",
    )
    write_config(path, config)
    assert Config(**read_keys(path)).values() == config.values()


def test_the_reference_is_current_and_describes_every_key():
    assert "|  |\n" not in reference()
    assert (Path(__file__).parents[2] / "docs/config.md").read_text("utf-8") == reference(), "run: make docs"
