"""How many records of a source were skipped, why, and where the first few are."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

_EXAMPLES_PER_REASON = 3


@dataclass
class SkipCounts:
    counts: Counter[str] = field(default_factory=Counter)
    """By reason."""
    examples: dict[str, list[str]] = field(default_factory=dict)
    """By reason: the file and the line of the first few."""

    def add(self, reason: str, locations: Sequence[str], count: int = 1) -> None:
        self.counts[reason] += count
        self.examples[reason] = [*self.examples.get(reason, []), *locations][:_EXAMPLES_PER_REASON]

    def update(self, other: "SkipCounts") -> None:
        for reason, count in other.counts.items():
            self.add(reason, other.examples[reason], count)

    def describe(self, reason: str) -> str:
        count = self.counts[reason]
        locations = self.examples[reason]
        ellipsis = "; ..." if count > len(locations) else ""
        return f"{count:,} ({reason}), at {'; '.join(locations)}{ellipsis}"
