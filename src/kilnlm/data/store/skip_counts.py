"""What reading a source skipped or warned of. It is stored with the tokens, so a cache hit tells it again."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from kilnlm.runtime import console, notices

_EXAMPLES_PER_REASON = 3


@dataclass
class Occurrences:
    counts: Counter[str] = field(default_factory=Counter)
    """By reason."""
    examples: dict[str, list[str]] = field(default_factory=dict)
    """By reason: the file and the line of the first few."""

    def add(self, reason: str, locations: Sequence[str], count: int = 1) -> None:
        self.counts[reason] += count
        self.examples[reason] = [*self.examples.get(reason, []), *locations][:_EXAMPLES_PER_REASON]

    def update(self, other: Self) -> None:
        for reason, count in other.counts.items():
            self.add(reason, other.examples[reason], count)

    def places(self, reason: str) -> str:
        locations = self.examples[reason]
        ellipsis = "; ..." if self.counts[reason] > len(locations) else ""
        return "; ".join(dict.fromkeys(locations)) + ellipsis


@dataclass
class SkipCounts(Occurrences):
    skipped_bytes: int = 0
    """About how much text the unreadable and the too short records held."""
    warnings: Occurrences = field(default_factory=Occurrences)
    """About records that were kept. Each reason is a message, with {} where its places go."""

    def update(self, other: Self) -> None:
        super().update(other)
        self.skipped_bytes += other.skipped_bytes
        self.warnings.update(other.warnings)

    def describe(self, reason: str) -> str:
        return f"{self.counts[reason]:,} ({reason}), at {self.places(reason)}"

    def tell(self, source_name: str, kept_bytes: int | None, already_told: set[str] | None = None) -> None:
        """As notices. A stream tells each reason once, and keeps them in `already_told`."""
        told = set() if already_told is None else already_told
        for reason in self.counts:
            if reason not in told:
                notices.note(f"{source_name}: skipped {self.describe(reason)}")
        for message in self.warnings.counts:
            if message not in told:
                notices.warn(message.replace("{}", self.warnings.places(message), 1))
        told.update(self.counts, self.warnings.counts)
        if kept_bytes and self.skipped_bytes > kept_bytes and source_name not in told:
            told.add(source_name)
            notices.warn(
                f"Most of the text of {source_name} is left out: {console.format_bytes(self.skipped_bytes)} is "
                f"skipped, and {console.format_bytes(kept_bytes)} kept. Check the skipped records and data.min_chars."
            )

    def to_header(self) -> dict[str, Any]:
        """The keys that it adds to a shard's header."""
        return {
            "skipped": dict(self.counts),
            "examples": {reason: list(map(_encodable, places)) for reason, places in self.examples.items()},
            "skipped_bytes": self.skipped_bytes,
            "warnings": [
                [_encodable(message), list(map(_encodable, self.warnings.examples[message])), count]
                for message, count in self.warnings.counts.items()
            ],
        }

    @classmethod
    def from_header(cls, header: dict[str, Any]) -> Self:
        """Release 0.1.0 stored the first two keys only."""
        skipped = cls(skipped_bytes=int(header.get("skipped_bytes", 0)))
        for reason, count in dict(header["skipped"]).items():
            skipped.add(reason, header["examples"][reason], count)
        for message, places, count in header.get("warnings", []):
            skipped.warnings.add(message, places, count)
        return skipped


def _encodable(text: str) -> str:
    """A file name that is not UTF-8 holds surrogates, which JSON cannot."""
    return text.encode(errors="replace").decode()
