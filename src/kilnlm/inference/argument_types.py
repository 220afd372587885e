"""The types of the arguments that Python callers give to `load`, `generate` and `evaluate`."""

import os
from types import UnionType
from typing import Any, NamedTuple, SupportsFloat, SupportsIndex

from kilnlm.runtime.errors import UserError


class Expected(NamedTuple):
    types: type | UnionType
    description: str


TEXT = Expected(str, "a string")
PATH = Expected(str | os.PathLike, "a name or a path")
NUMBER = Expected(SupportsFloat, "a number")  # numpy's and torch's scalars too
WHOLE_NUMBER = Expected(SupportsIndex, "a whole number")


def optional(expected: Expected) -> Expected:
    return expected._replace(types=expected.types | None)


def check_types(expected: Expected, **arguments: Any) -> None:
    for name, value in arguments.items():
        if not isinstance(value, expected.types):
            raise UserError(f"`{name}` is of type {type(value).__name__}. Give {expected.description}.")
