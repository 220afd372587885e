"""The base class of every config section, and value types that parse what people type: 3e-4, 20B, 1%, 10m."""

import os
import re
from decimal import Decimal
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

# A key's kind, given as its `json_schema_extra`, says what a resume does with it. A key with none of these
# is part of the run's identity, and may not change.
HARDWARE: dict[str, Any] = {"kind": "hardware"}  # may change, and is chosen again on other hardware
FREE: dict[str, Any] = {"kind": "free"}  # may change
CONTENT: dict[str, Any] = {"kind": "content"}  # the path may change, but not what it holds

_MULTIPLIERS = {"k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
_NUMBER_LIMIT = 10**19
_WORDS_FOR_OFF = ("false", "off", "no")
_MAX_DAYS = 100_000  # about the longest that a thread can be told to wait
_MAX_DURATION_CHARS = 100
THOUSANDS_SEPARATED = re.compile(r"[1-9]\d{0,2}(,\d{3})+")
# Much of the world writes thousands with a point. A fraction may well have three decimals, but seldom these.
_DOUBTFUL_COUNT = re.compile(r"[1-9]\d{0,2}\.\d{3}")
_DOUBTFUL_REAL = re.compile(r"[1-9]\d{1,2}\.000")
_SECONDS_PER_UNIT = {"s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_DURATION_PART = re.compile(r"(\d+(?:\.\d+)?)\s*(sec|min|s|m|h|d)\s*")
MINUTES_OR_MILLIONS = re.compile(r"\d+(\.\d+)?\s*M")


class Section(BaseModel):
    """A group of keys. The docstring under a key is its description in `kilnlm keys`."""

    model_config = ConfigDict(
        extra="forbid",
        use_attribute_docstrings=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        defer_build=True,  # a command builds only the validators that it uses
        protected_namespaces=(),  # allows keys that start with `model_`
    )


# The messages of these parsers complete the sentence "KEY is VALUE, but ...".


class DoubtfulNumber(ValueError):
    """It has two readings."""


def _parse_decimal(value: object, doubtful: re.Pattern[str]) -> Decimal:
    """Through Decimal and not float, so that a count above 2^53 stays exact."""
    text = str(value).strip().lower().replace("_", "")
    if doubtful.fullmatch(text):
        raise DoubtfulNumber(
            f"that may mean {float(text):g} or {text.replace('.', '')}. Write one of the two"
        )
    if text in _WORDS_FOR_OFF:
        raise ValueError("should be a number. Where a feature can be turned off, 0 does that")
    if THOUSANDS_SEPARATED.fullmatch(text):
        text = text.replace(",", "")
    multiplier = 1
    if text[-1:] in _MULTIPLIERS:
        multiplier = _MULTIPLIERS[text[-1]]
        text = text[:-1]
    try:
        number = Decimal(text) * multiplier
    except ArithmeticError:
        number = Decimal("nan")
    if not number.is_finite() or abs(number) >= _NUMBER_LIMIT:
        raise ValueError("should be a number below 1e19, such as 512, 3e-4, 1e6 or 20B")
    return number


def parse_count(value: object) -> int:
    number = _parse_decimal(value, _DOUBTFUL_COUNT)
    if number != number.to_integral_value():
        raise ValueError("should be a whole number")
    return int(number)


def parse_real(value: object) -> float:
    if isinstance(value, str) and value.strip().endswith("%"):
        percent = _parse_decimal(value.strip().removesuffix("%"), _DOUBTFUL_REAL)
        return float(percent / 100)
    return float(_parse_decimal(value, _DOUBTFUL_REAL))


def parse_duration(duration: str) -> float:
    """The length of a duration such as 90s, 10m or 1h30m."""
    text = duration.strip().lower()
    if len(text) > _MAX_DURATION_CHARS:
        text = ""  # the search below is quadratic in a run of digits
    total = sum(float(number) * _SECONDS_PER_UNIT[unit] for number, unit in _DURATION_PART.findall(text))
    unparsed = _DURATION_PART.sub("", text)
    if unparsed or total <= 0:
        raise ValueError("should be a duration with its unit, such as 90s, 10m, 1h30m or 2d")
    if total > _MAX_DAYS * _SECONDS_PER_UNIT["d"]:
        raise ValueError(f"should be at most {_MAX_DAYS}d")
    return total


def _check_duration(value: object) -> str:
    """A duration stays text, so that a stored config shows it as it was typed."""
    text = str(value).strip()
    parse_duration(text)
    return text.lower() if MINUTES_OR_MILLIONS.fullmatch(text) else text


def _parse_interval(value: object) -> int | str:
    """A number of steps, or a duration. `10m` is ten minutes here, and not ten million steps."""
    if _DURATION_PART.match(str(value).strip().lower()):
        return _check_duration(value)
    try:
        steps = parse_count(value)
    except DoubtfulNumber:
        raise
    except ValueError:
        steps = 0
    if steps <= 0:
        raise ValueError("should be a number of steps from 1 up, or a duration such as 10m")
    return steps


def parse_comma_list(value: Any) -> Any:
    """`a,b` or `[a, b]` as a list, and a lone number as a list of one. Anything else is left to pydantic."""
    if isinstance(value, str):
        parts = [part.strip() for part in value.strip("[]() ").split(",")]
        return [part for part in parts if part]
    if isinstance(value, int | float):
        return [value]
    return value


def _path_to_text(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


Whole = Annotated[int, BeforeValidator(parse_count), Field(ge=0)]
Count = Annotated[int, BeforeValidator(parse_count), Field(gt=0)]
Real = Annotated[float, BeforeValidator(parse_real), Field(ge=0)]
Positive = Annotated[float, BeforeValidator(parse_real), Field(gt=0)]
Fraction = Annotated[float, BeforeValidator(parse_real), Field(ge=0, lt=1)]
FractionUpToOne = Annotated[float, BeforeValidator(parse_real), Field(ge=0, le=1)]
Duration = Annotated[str, BeforeValidator(_check_duration)]
Interval = Annotated[int | str, BeforeValidator(_parse_interval)]
PathText = Annotated[str, BeforeValidator(_path_to_text)]
