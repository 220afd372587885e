"""Where a reader stands, for progress and for messages."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from kilnlm.data.readers.records import Skipped
from kilnlm.runtime.errors import UserError


@dataclass(slots=True)
class Place:
    name: str
    unit: str = "line"
    number: int = 0
    """The line or row at which the latest record starts, from 1."""
    fraction: Callable[[], float] = lambda: 0.0

    def __str__(self) -> str:
        return f"{self.name}, {self.unit} {self.number}"

    def bad(self, reason: str) -> Skipped:
        return Skipped(reason, str(self), bad=True)

    def unwanted(self, reason: str) -> Skipped:
        return Skipped(reason, str(self), bad=False)


@contextmanager
def reading(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"Cannot read {name}: {error.strerror or error}. Check the file.") from None
