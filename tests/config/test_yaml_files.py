import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from kilnlm import Config, UserError
from kilnlm.config.yaml_files import MAX_BYTES, MAX_VALUES, is_built_in, read_keys, write_config

YAML = "seed: 7\ndata:\n  train: café.txt\ntrain:\n  tokens: 1e6  # 1M\noptim:\n  lr: 3e-4\n  betas: [0.9, 0.95]\n"
KEYS = {
    "seed": 7,
    "data.train": [{"path": "café.txt"}],
    "train.tokens": 10**6,
    "optim.lr": 3e-4,
    "optim.betas": [0.9, 0.95],
}
EXPLODING_ALIASES = "k0: &k0 [x, x]\n" + "".join(
    f"k{n + 1}: &k{n + 1} [{f'*k{n},' * 9}]\n" for n in range(13)
)
SAVED_FORMS = {
    "plain": YAML.encode(),
    "bom": YAML.encode("utf-8-sig"),
    "utf-16": YAML.encode("utf-16"),
    "utf-16 without bom": YAML.encode("utf-16-le"),
    "utf-32": YAML.encode("utf-32"),
    "crlf": YAML.replace("\n", "\r\n").encode(),
    "trailing tabs": YAML.replace("\n", "\t\n").encode(),
    "no-break spaces": f"---\n{YAML}\n\n".replace("  ", "\xa0\xa0").encode(),
    "curly quotes": YAML.replace("café.txt", "\u201ccafé.txt\u201d").encode(),
    "fenced": f"```yaml\n{YAML}```\n".encode(),
    "long enough for libyaml": (
        "# a comment\n" * 2000 + YAML.replace("café.txt", "\u201ccafé.txt\u201d")
    ).encode(),
    "a key twice, alike": f"{YAML}optim.lr: 3e-4\ntrain.tokens:\n".encode(),
    "empty section": f"{YAML}log:\n".encode(),
}
BAD_FILES = {
    "twice": (b"seed: 1\nseed: 2\n", "line 2: seed is set twice"),
    "twice, dotted": (b"train.steps: 1\ntrain:\n  steps: 2\n", "sets train.steps twice, to '1' and '2'"),
    "twice, short": (b"val: a.txt\ndata:\n  val: b.txt\n", "sets data.val twice"),
    "tag": (b"data:\n  train: !include sources.yaml\n", "line 2: .*tag !include"),
    "escape": (b'out: "\\UFFFFFFFF"', "Fix the YAML"),
    "aliases of a long text": (b"a: &a " + b"x" * 10**5 + b"\nb: [" + b"*a," * 100 + b"]", "Shorten"),
    "tab": (b"train:\n\tsteps: 1\n", "line 2: .*not tabs"),
    "deep": (b"a: " + b"[" * 40 + b"]" * 40, "may nest 32 deep"),
    "very deep": (b"a: " + b"[" * 5000, "may nest 32 deep"),
    "aliases": (EXPLODING_ALIASES.encode(), "Shorten"),
    "prose": (b"just words", "holds no keys"),
    "two documents": (b"seed: 1\n---\nseed: 2\n", "2 YAML documents"),
    "cp1252": (YAML.encode("cp1252"), "line 3: this is not UTF-8"),
    "huge": (b"#" * MAX_BYTES + b"\nseed: 1\n", "too large"),
}


def read(tmp_path, content):
    (tmp_path / "a.yaml").write_bytes(content)
    return Config(**read_keys(tmp_path / "a.yaml"))


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_yaml_as_people_save_it(tmp_path, form):
    assert read(tmp_path, SAVED_FORMS[form]).given() == KEYS


@pytest.mark.parametrize("name", BAD_FILES)
def test_bad_files_are_named(tmp_path, name):
    content, message = BAD_FILES[name]
    with pytest.raises(UserError, match=rf"a\.yaml.*({message})"):
        read(tmp_path, content)


def test_a_file_is_read_no_further_than_the_limit_on_values(tmp_path):
    """Had all of it been parsed first, the error would be about its last line."""
    with pytest.raises(UserError, match=f"line {MAX_VALUES - 1}: .*Shorten"):
        read(tmp_path, b"a:\n" + b"- 1\n" * (MAX_BYTES // 5) + b"]")


def test_an_emoji_as_json_escapes_it(tmp_path):
    assert read(tmp_path, json.dumps({"data": {"separator": "🙂"}}).encode()).data.separator == "🙂"


def test_a_long_config_keeps_a_file_name_that_is_not_utf_8(tmp_path):
    config = Config(data=[f"caf\udce9-{number}.txt" for number in range(1000)])
    write_config(tmp_path / "a.yaml", config)
    assert Config(**read_keys(tmp_path / "a.yaml")).values() == config.values()


def test_yaml_does_not_guess_at_types(tmp_path):
    config = read(tmp_path, b"seed: 010\ndata:\n  text_field: no\n  revision: 1.10\n")
    assert (config.seed, config.data.text_field, config.data.revision) == (10, "no", "1.10")


def test_a_mapping_s_own_keys_override_merged_ones(tmp_path):
    text = b"data:\n  train: [&a {path: a.txt, min_chars: 5}, {path: b.txt, <<: *a}]\n"
    second = read(tmp_path, text).data.train[1]
    assert (second.path, second.min_chars) == ("b.txt", 5)


def test_a_file_comes_before_the_recipe_of_its_name_and_a_folder_does_not(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "nanomind").write_text("seed: 1\n")
    (tmp_path / "bit-1b").mkdir()
    assert read_keys("nanomind") == {"seed": "1"} and not is_built_in("nanomind")
    assert read_keys("bit-1b")["model.arch"] == "bit" and is_built_in("bit-1b")


@given(st.text(st.characters(exclude_categories=["Cs"]), min_size=1, max_size=30))
@example("no-break\xa0space")
@example("null")
@example("\u201cquoted\u201d")
@example("a\n```\nb")
def test_any_text_survives_being_stored(tmp_path_factory, text):
    config = Config(log={"prompts": [text]}, data={"separator": text})
    path = tmp_path_factory.mktemp("stored") / "config.yaml"
    write_config(path, config)
    assert Config(**read_keys(path)).values() == config.values()
