"""Values as people type them (3e-4, 20B, 152_587, 10m), and the base of every config section."""

import os
import re
from decimal import Decimal, InvalidOperation
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field

# A key is part of the run's identity, which a resume may not change, unless it is marked as one of these.
HARDWARE: dict[str, Any] = {"kind": "hardware"}
FREE: dict[str, Any] = {"kind": "free"}
CONTENT: dict[str, Any] = {"kind": "content"}  # identity, but judged by what it points to and not by its name

_MULTIPLES = {"k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
_SECONDS = {"s": 1, "sec": 1, "m": 60, "min": 60, "h": 3600, "d": 86400}
_SPAN = re.compile(r"(\d+(?:\.\d+)?)\s*(sec|min|s|m|h|d)\s*")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}(,\d{3})+")


class Section(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        use_attribute_docstrings=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        defer_build=True,
        protected_namespaces=(),
    )


def _number(value: Any) -> Decimal:
    text = str(value).strip().lower().replace("_", "")
    if _THOUSANDS.fullmatch(text):
        text = text.replace(",", "")
    multiple = _MULTIPLES.get(text[-1:], 1)
    try:
        number = Decimal(text[:-1] if multiple > 1 else text)
    except InvalidOperation:
        number = Decimal("nan")
    if not number.is_finite() or number.adjusted() > 18:
        raise ValueError("should be a number below 1e19, such as 512, 3e-4, 1e6 or 20B")
    return number * multiple


def parse_count(value: Any) -> int:
    number = _number(value)
    if number != number.to_integral_value():
        raise ValueError("should be a whole number")
    return int(number)


def parse_real(value: Any) -> float:
    if isinstance(value, str) and value.strip().endswith("%"):
        return float(_number(value.strip()[:-1]) / 100)
    return float(_number(value))


def seconds(span: str) -> float:
    """The length of a duration such as 90s, 10m or 1h30m."""
    text = span.strip().lower()
    parts = _SPAN.findall(text)
    total = sum(float(number) * _SECONDS[unit] for number, unit in parts)
    if _SPAN.sub("", text) or total <= 0:
        raise ValueError("should be a duration with its unit, such as 90s, 10m, 1h30m or 2d")
    return total


def _duration(value: Any) -> str:
    seconds(str(value))
    return str(value).strip()


def _interval(value: Any) -> int | str:
    if _SPAN.match(str(value).strip().lower()):
        return _duration(value)
    try:
        if (steps := parse_count(value)) > 0:
            return steps
    except ValueError:
        pass
    raise ValueError("should be a number of steps from 1 up, or a duration such as 10m")


def comma_list(value: Any) -> Any:
    if isinstance(value, str):
        return [part.strip() for part in value.strip("[]() ").split(",") if part.strip()]
    return [value] if isinstance(value, int | float) else value


Whole = Annotated[int, BeforeValidator(parse_count), Field(ge=0)]
Count = Annotated[int, BeforeValidator(parse_count), Field(gt=0)]
Real = Annotated[float, BeforeValidator(parse_real), Field(ge=0)]
Positive = Annotated[float, BeforeValidator(parse_real), Field(gt=0)]
Fraction = Annotated[float, BeforeValidator(parse_real), Field(ge=0, lt=1)]
Share = Annotated[float, BeforeValidator(parse_real), Field(ge=0, le=1)]
Duration = Annotated[str, BeforeValidator(_duration)]
Interval = Annotated[int | str, BeforeValidator(_interval)]
PathText = Annotated[
    str, BeforeValidator(lambda path: os.fspath(path) if isinstance(path, os.PathLike) else path)
]
