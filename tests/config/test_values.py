import pytest
from hypothesis import given
from hypothesis import strategies as st

from kilnlm import Config, UserError
from kilnlm.config.values import parse_count, parse_duration


@pytest.mark.parametrize(
    ("text", "value"),
    [("1e6", 10**6), ("20B", 2 * 10**10), ("152_587", 152587), ("1.5k", 1500), ("1,000", 1000)],
)
def test_sizes_as_people_type_them(text, value):
    assert Config(train={"tokens": text}).train.tokens == value


@given(st.integers(0, 10**18))
def test_counts_are_exact(number):
    assert parse_count(str(number)) == parse_count(f"{number:_}") == parse_count(f"{number:,}") == number


@pytest.mark.parametrize("text", ["1,5", "0,100", "1e19", "1e18t", "inf", "k", ""])
def test_a_doubtful_number_is_refused(text):
    with pytest.raises(ValueError, match="should be a number"):
        parse_count(text)


@pytest.mark.parametrize("off", [False, "false", "Off"])
def test_a_switch_in_place_of_a_number_is_told_of_zero(off):
    with pytest.raises(ValueError, match="0 does that"):
        parse_count(off)


@pytest.mark.parametrize(
    ("key", "text", "readings"),
    [
        ("train.steps", "1.000", "1 or 1000"),
        ("train.seq_len", "2.048", "2.048 or 2048"),
        ("checkpoint.every", "5.000", "5 or 5000"),
        ("model.rope_theta", "500.000", "500 or 500000"),
    ],
)
def test_a_point_that_may_separate_thousands_is_refused(key, text, readings):
    with pytest.raises(UserError, match=f"{key} is '{text}', but that may mean {readings}"):
        Config(**{key: text})


def test_a_point_that_cannot_separate_thousands_is_a_decimal_point():
    config = Config(train={"tokens": "1.500k", "seq_len": "64.0"}, optim={"clip": "1.000", "lr": "0.001"})
    assert (config.train.tokens, config.train.seq_len, config.optim.clip) == (1500, 64, 1)


def test_a_percentage_is_a_fraction():
    assert Config(optim={"warmup_fraction": "2.5%"}).optim.warmup_fraction == 0.025


def test_durations():
    assert [parse_duration(text) for text in ("90s", "10m", "1h30m", "2d")] == [90, 600, 5400, 172800]


@pytest.mark.parametrize("text", ["1h30", "10ms", "0s", "-5m"])
def test_a_duration_is_read_whole_or_not_at_all(text):
    with pytest.raises(ValueError, match="duration with its unit"):
        parse_duration(text)


@pytest.mark.parametrize(("text", "value"), [("10m", "10m"), ("2k", 2000), ("500", 500)])
def test_an_interval_is_steps_or_a_duration(text, value):
    assert Config(checkpoint={"every": text}).checkpoint.every == value
