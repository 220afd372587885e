"""Where a reader stands in its file."""

from collections.abc import Callable
from dataclasses import dataclass

from kilnlm.data.text.records import Skipped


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
