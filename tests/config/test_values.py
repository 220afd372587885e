import pytest
from hypothesis import given
from hypothesis import strategies as st

from kilnlm import Config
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


@pytest.mark.parametrize("text", ["1,5", "0,100", "1e19", "inf", "k", ""])
def test_a_doubtful_number_is_refused(text):
    with pytest.raises(ValueError, match="should be a number"):
        parse_count(text)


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
