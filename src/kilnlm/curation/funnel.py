"""The counts and examples of a corpus: what went in, and what each stage removed."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Self

from xxhash import xxh3_64_intdigest

from kilnlm.curation.passes import Row
from kilnlm.curation.reasons import READING_FAILURES, STAGES, Reason
from kilnlm.data.readers.reader_messages import abbreviate

KEPT = "kept"
_EXAMPLES = 5
_EXAMPLE_CHARS = 600
_TRACKED_LINES = 200
_SHOWN_LINES = 20
_MOST = 0.5
_MUCH_CONTAMINATION = 0.1
_NAMED_IN_A_WARNING = 3


@dataclass
class Funnel:
    documents: Counter[str] = field(default_factory=Counter)
    """By reason, or as kept."""
    text_bytes: Counter[str] = field(default_factory=Counter)
    formats: Counter[str] = field(default_factory=Counter)
    languages_in: Counter[str] = field(default_factory=Counter)
    languages_out: Counter[str] = field(default_factory=Counter)
    cut: Counter[str] = field(default_factory=Counter)
    """The `documents` that lost repeated lines, and the `bytes` of those."""
    overlaps: Counter[str] = field(default_factory=Counter)
    """The same, for the lines of long documents that overlap held-out text."""
    cut_lines: Counter[str] = field(default_factory=Counter)
    masked: Counter[str] = field(default_factory=Counter)
    examples: dict[str, list[Any]] = field(default_factory=dict)
    """By reason: the hash, source, detail and start of the documents whose sources hash lowest: a fair draw."""

    def add(self, row: Row) -> None:
        outcome = row["reason"] or KEPT
        self.documents[outcome] += 1
        self.text_bytes[outcome] += len(row["text"].encode())
        self.formats[row["format"]] += 1
        if row["language"]:
            self.languages_in[row["language"]] += 1
            self.languages_out[row["language"]] += outcome == KEPT
        if row["cut_lines"]:
            self.cut.update(documents=1, bytes=len(row["cut_lines"].encode()))
            lines = (line.strip()[:_EXAMPLE_CHARS] for line in row["cut_lines"].split("\n"))
            self.cut_lines.update(dict.fromkeys(filter(None, lines), 1))
        if row["overlapping_lines"]:
            self.overlaps.update(documents=1, bytes=len(row["overlapping_lines"].encode()))
        rank = xxh3_64_intdigest(row["source"].encode())
        examples = self.examples.setdefault(outcome, [])
        if len(examples) < _EXAMPLES or rank < examples[-1][0]:
            self._add_examples(
                outcome, [[rank, row["source"], row["detail"] or "", row["text"][:_EXAMPLE_CHARS]]]
            )

    def _add_examples(self, outcome: str, examples: list[Any]) -> None:
        self.examples[outcome] = sorted(self.examples.get(outcome, []) + examples)[:_EXAMPLES]

    def stored(self) -> dict[str, Any]:
        return vars(self) | {"cut_lines": dict(self.cut_lines.most_common(_TRACKED_LINES))}

    def merge(self, stored: dict[str, Any]) -> Self:
        for name, counts in vars(self).items():
            if isinstance(counts, Counter):
                counts.update(stored[name])
        for outcome, examples in stored["examples"].items():
            self._add_examples(outcome, examples)
        return self

    def summary(self) -> dict[str, Any]:
        """Most of what `kilnlm clean --json` prints."""
        stages = self._stages()
        return {
            "documents_in": self.documents.total(),
            "documents_out": self.documents[KEPT],
            "bytes_extracted": stages[0]["bytes_in"],
            "bytes_out": self.text_bytes[KEPT],
            "removed": {reason.value: self.documents[reason] for reason in Reason if self.documents[reason]},
            "stages": stages,
            "formats": dict(self.formats.most_common()),
            "languages": {
                language: {"documents_in": count, "documents_out": self.languages_out[language]}
                for language, count in self.languages_in.most_common()
            },
            "repeated_lines": {
                "documents": self.cut["documents"],
                "bytes": self.cut["bytes"],
                "most_common": dict(self.cut_lines.most_common(_SHOWN_LINES)),
            },
            "masked": dict(self.masked),
            "examples": {
                outcome: [
                    {"source": source, "detail": detail, "text": text} for _, source, detail, text in rows
                ]
                for outcome in (KEPT, *map(str, Reason))
                if (rows := self.examples.get(outcome))
            },
            "warnings": [*self._failure_warnings(), *self._majority_warnings(stages)],
        }

    def _stages(self) -> list[dict[str, Any]]:
        documents, size = (
            self.documents.total(),
            self.text_bytes.total() + self.cut["bytes"] + self.overlaps["bytes"],
        )
        cuts = {Reason.BOILERPLATE: self.cut, Reason.CONTAMINATED: self.overlaps}
        stages = []
        for stage in STAGES:
            removed = {
                reason.value: self.documents[reason] for reason in stage.reasons if self.documents[reason]
            }
            cut = cuts.get(stage.reasons[0], Counter())
            removed_bytes = sum(self.text_bytes[reason] for reason in stage.reasons) + cut["bytes"]
            stages.append(
                {
                    "name": stage.name,
                    "documents_in": documents,
                    "bytes_in": size,
                    "removed": removed,
                    "shortened": cut["documents"],
                    "bytes_removed": removed_bytes,
                }
            )
            documents -= sum(removed.values())
            size -= removed_bytes
        return stages

    def _failure_warnings(self) -> list[str]:
        warnings = []
        for reason in READING_FAILURES:
            if count := self.documents[reason]:
                examples = self.examples[reason][:_NAMED_IN_A_WARNING]
                named = "; ".join(f"{source} ({detail.rstrip('.')})" for _, source, detail, _ in examples)
                more = f"; and {count - len(examples):,} more" if count > len(examples) else ""
                warnings.append(f"Could not read {count:,} ({reason}): {named}{more}.")
        return warnings

    def _majority_warnings(self, stages: list[dict[str, Any]]) -> list[str]:
        warnings = []
        for stage, figures in zip(STAGES, stages, strict=True):
            # A saved site has more images than pages, and that is no cause for alarm.
            removed = Counter(figures["removed"])
            no_documents = removed.pop(Reason.NO_DOCUMENT, 0) + removed.pop(Reason.EMPTY, 0)
            documents = removed.total() / max(1, figures["documents_in"] - no_documents)
            text = figures["bytes_removed"] / max(1, figures["bytes_in"])
            is_most = max(documents, text) > _MOST
            if is_most or (Reason.CONTAMINATED in stage.reasons and text > _MUCH_CONTAMINATION):
                share = (
                    f"{documents:.0%} of the documents" if documents >= text else f"{text:.0%} of the text"
                )
                reasons = abbreviate([reason for reason, _ in removed.most_common()])
                warnings.append(
                    f"The stage '{stage.name}' removed {'most' if is_most else 'much'} of the corpus: "
                    f"{share} that reached it"
                    f"{f' ({reasons})' if reasons else ''}. The report has examples. {stage.way_out}."
                )
        if not self.documents[KEPT]:
            warnings.append("No document is left, so there is nothing to train on.")
        return warnings
