import pytest

from kilnlm import Config, UserError
from kilnlm.config.schema import kind_of


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"train.seq_lne": 1}, "Did you mean train.seq_len"),
        ({"trian.steps": 1}, "Unknown key trian.steps. Did you mean train.steps"),
        ({"lr": 1}, "Did you mean optim.lr"),
        ({"train.steps": "1.5"}, "whole number"),
        ({"train.steps": 0}, "train.steps is '0'"),
        ({"checkpoint.keep": "some"}, "^checkpoint.keep is 'some'"),
        ({"checkpoint.every": 0}, "steps from 1 up"),
        ({"optim.lr": "nan"}, "optim.lr"),
        ({"budget": "10"}, "duration with its unit"),
        ({"train.steps": 1, "train.tokens": 5}, "Give only one"),
        ({"format_version": 1, "train.epochs": 1, "train.tokens": 5}, "Give only one"),
        ({"optim.clip": None}, "cannot be null"),
        ({"out": True}, "out needs a value"),
        ({"data.train.0.weight": 2}, "path: a.txt, weight: 2"),
        ({"train": 3}, "is a section"),
        ({"seed": 1, "seed.value": 2}, "both as a value and as a section"),
        ({"data": "a.txt", "data.weights": "1,2"}, "2 values for 1 training sources"),
        ({"data": [{"name": "a"}]}, "data.train.0.path is missing"),
        ({"format_version": 99, "a_later_key": 1}, "Upgrade kilnlm"),
    ],
)
def test_mistakes_get_one_message(keys, message):
    with pytest.raises(UserError, match=message):
        Config(**keys)


def test_a_stored_config_holds_its_steps_beside_their_origin():
    train = Config(format_version=1, train={"steps": 10, "tokens": 5000}).train
    assert (train.steps, train.tokens) == (10, 5000)


def test_a_new_length_or_warm_up_replaces_the_old_one():
    config = Config(seed=7, train={"tokens": 5000}, optim={"warmup_steps": 3})
    changed = config.updated({"train.steps": 5, "optim.warmup_fraction": 0.1})
    assert changed.given() == {"seed": 7, "train.steps": 5, "optim.warmup_fraction": 0.1}


def test_repeating_the_stored_length_keeps_the_steps():
    stored = Config(format_version=1, train={"steps": 10, "tokens": 5000})
    assert stored.updated({"train.tokens": 5000}).train.steps == 10


def test_other_spellings_of_a_value():
    config = Config(devices="auto", train={"precision": "bfloat16"}, log={"prompts": "one, two"})
    assert (config.devices, config.train.precision, config.log.prompts) == (None, "bf16", ["one, two"])


def test_a_source_inherits_the_options_that_it_leaves_out_even_after_being_stored():
    config = Config(data={"train": ["a.txt", {"path": "b.txt", "min_chars": 0}], "min_chars": 5})
    for data in (config.data, Config(**config.values()).data):
        assert [data.with_inherited_options(source).min_chars for source in data.train] == [5, 0]


def test_the_kind_of_a_key_that_no_section_declares():
    assert kind_of("model.n_layer") == "identity"
    assert kind_of("data.train.0.path") == "content"
