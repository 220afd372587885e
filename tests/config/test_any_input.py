"""Whatever is typed, the parsers raise nothing but `UserError`, and what they accept is stored exactly."""

from contextlib import suppress
from decimal import Decimal
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from kilnlm import Config, UserError
from kilnlm.api.arguments import parse_config
from kilnlm.cli.options import parse_options
from kilnlm.cli.parser import parse
from kilnlm.config.keys import nest
from kilnlm.config.model import SHAPES
from kilnlm.config.schema import known_keys
from kilnlm.config.yaml_files import as_yaml

ARCHITECTURES = [*SHAPES, "hf", "mine.py:Net"]
KEYS = sorted({key for arch in SHAPES for key in known_keys(arch)} | {"data", "val", "train", "model.other"})
AWKWARD_TEXTS = [
    *("nan", "-inf", "Infinity", "sNaN", "1e400", "1e-400", "1e999999999999999999999", "9" * 5000, "1e18t"),
    *("-0", "0", "1", "0.5", "2k", "50%", "%", "1,000", "1.000", "1,2", "\u0663", "\u00b2", "0x10"),
    *("10m", "10M", "1h30m", "9" * 400 + "s", "0.0000001s"),
    *(
        "",
        " ",
        "\0",
        "a\0b",
        "\udc80",
        "\ud800",
        "\u201cq\u201d",
        "\xa0",
        "a\nb",
        "\x85",
        "\ufeff",
        "x" * 5000,
    ),
    *("null", "auto", "true", "no", "~", "~nobody-here/a", ".", "-", "--", "-h x", "*", "<<", "#"),
    *("[]", "{}", "[[1]]", "[null]", "[1, a]", "{a: 1}", "{path: a}", "[{path: a, weight: nan}]", "{[1]: 2}"),
    *('"4"', "[*a]", "[&a [*a]]", "[" * 5000, "[" * 5000 + "]" * 5000, "a." * 5000),
]
AWKWARD_OBJECTS = [
    *(None, True, -1, 2, 10**5000, 0.5, float("nan"), float("inf"), 1j, Decimal("2"), b"\xff", Path("a")),
    *((), (1, 2), {"a"}, [None], [[10**5000]], {1: 2}, [{"path": 5}], [{1: 2}], object(), print, range(2)),
    *(np.arange(2), np.zeros(()), np.float32(0.5), np.int64(2), Config()),
]
TEXTS = (
    st.sampled_from(AWKWARD_TEXTS)
    | st.text("0123456789.,_e+-%kmMsh [{:}]'\"a", max_size=8)
    | st.text(max_size=5)
)
YAML_PIECES = [
    *("seed", "data", "train", "steps", "model", "arch: hf", "log.prompts", "1", "a", "null"),
    *(": ", ":\n  ", "\n", "\n- ", ", ", "[", "]", "{", "}", "&a ", "*a", "<<: ", "? ", "!!set ", "!x "),
    *("|\n ", "'", '"', "\\", "#", "---\n", "%", "\t", "\0", "\r", "```\n"),
]
quick = settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def check(make_config):
    try:
        config = make_config()
    except UserError:
        return
    # As the launcher hands it to its ranks, and nested as a run stores it.
    given = config.given() | {"seed": config.seed}
    for tree in (given, nest(given)):
        Path("config.yaml").write_text(as_yaml(tree), "utf-8")
        assert parse_config("config.yaml", {}).values() == config.values()


def from_words(words):
    arguments, config_words = parse(["train", *words])
    return parse_config(arguments.recipe, parse_options(config_words))


# One key of each type.
TYPICAL_KEYS = (
    *("format_version", "out", "seed", "budget", "tokenizer", "data", "data.weights", "data.separator"),
    *(
        "data.text_field",
        "data.cache_dir",
        "train",
        "train.steps",
        "train.compile",
        "optim.lr",
        "optim.betas",
    ),
    *("checkpoint.every", "log.prompts", "model.arch", "model.definition", "model.other"),
)


@pytest.mark.parametrize("key", TYPICAL_KEYS)
def test_each_awkward_value_for_each_type_of_key(key):
    for text in AWKWARD_TEXTS:
        check(lambda: parse_config(None, parse_options(["--model.arch=hf", f"--{key}={text}"])))  # noqa: B023
    for value in AWKWARD_OBJECTS:
        check(lambda: parse_config({"model.arch": "hf"}, {key: value}))  # noqa: B023


@quick
@given(st.sampled_from(ARCHITECTURES), st.lists(st.tuples(st.sampled_from(KEYS), TEXTS), max_size=2))
def test_any_keys(arch, options):
    check(lambda: from_words([f"--model.arch={arch}", *(f"--{key}={text}" for key, text in options)]))


@quick
@given(st.lists(TEXTS | st.sampled_from(KEYS).map("--{}".format) | TEXTS.map("--{}".format), max_size=4))
def test_any_words(words):
    with suppress(SystemExit):  # --help
        check(lambda: from_words(words))


@quick
@given(st.lists(st.sampled_from(YAML_PIECES), max_size=12))
def test_any_file(pieces):
    Path("a.yaml").write_text("".join(pieces))
    check(lambda: parse_config("a.yaml", {}))
