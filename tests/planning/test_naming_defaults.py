"""Naming a default changes nothing: neither the documented one, nor the value that was derived."""

from contextlib import ExitStack, suppress
from random import Random
from string import ascii_lowercase

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kilnlm import Config, UserError
from kilnlm.api.arguments import parse_config
from kilnlm.config.keys import flatten
from kilnlm.config.model import SHAPES
from kilnlm.config.schema import LENGTH_KEYS
from kilnlm.planning.data_probe import CountedData
from kilnlm.planning.machine import Machine
from kilnlm.planning.resolve import resolve
from kilnlm.runtime.distributed import World

RUNS = {
    "one epoch": {},
    "steps": {"train.steps": 300},
    "tokens, adamw": {"train.tokens": "2M", "optim.name": "adamw"},
    "pmnet": {"model.arch": "pmnet", "train.epochs": 3},
    "bit": {"model.arch": "bit", "train.steps": 20},
}


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    """Varied enough to fill the vocabulary, whose size then names the tokenizer."""
    path = tmp_path_factory.mktemp("text") / "words.txt"
    rng = Random(0)
    path.write_text(" ".join("".join(rng.choices(ascii_lowercase, k=4)) for _ in range(5000)))
    return path


def resolved(keys):
    """Every key's value, those of the architecture included."""
    config = parse_config(None, keys)
    with ExitStack() as files:
        config = resolve(config, Machine.here(config), CountedData(files), World(torch.device("cpu"))).config
    return flatten(SHAPES[config.model.arch]().model_dump(), "model.") | config.values()


def ways_to_name_a_default(keys, values):
    """For each key that the run leaves out: its value, and for a derived one also null and `auto`."""
    arch = values["model.arch"]
    documented = flatten(SHAPES[arch]().model_dump(), "model.") | Config().values()
    has_length = any(key in keys for key in LENGTH_KEYS)
    ways = {}
    for key, value in values.items():
        if key in keys or key == "format_version":
            continue
        is_second_length = key == "train.steps" or (key in LENGTH_KEYS and has_length)
        ways[key] = [None] if is_second_length else [value]
        if documented[key] in (None, "auto") and documented[key] not in ways[key]:
            ways[key].append(documented[key])
            with suppress(UserError):
                if key == "tokenizer" or Config(**{"model.arch": arch, key: "auto"}).values()[key] is None:
                    ways[key].append("auto")
    return ways


@pytest.mark.parametrize("name", RUNS)
def test_naming_any_defaults_gives_the_same_run(name, text):
    keys = RUNS[name] | {"data.train": str(text)}
    values = resolved(keys)
    ways = ways_to_name_a_default(keys, values)
    assert len(ways) > 80

    @settings(max_examples=15)
    @given(st.randoms(use_true_random=True))
    def check(random):
        share = random.random()
        named = {key: random.choice(choices) for key, choices in ways.items() if random.random() < share}
        assert resolved(keys | named) == values, named

    check()
