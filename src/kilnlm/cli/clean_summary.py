"""What `kilnlm clean` prints for people."""

from typing import Any

from kilnlm.runtime import console
from kilnlm.runtime.system.terminal import quote

_SHOWN_LANGUAGES = 8


def describe_corpus(summary: dict[str, Any]) -> str:
    """The funnel, a stage to a line, and how to go on."""
    formats = _listed(summary["formats"])
    lines = [_line("Read", summary["documents_in"], summary["bytes_extracted"], formats)]
    for stage in summary["stages"]:
        if stage["removed"] or stage["bytes_removed"]:
            removed = stage["removed"]
            details = [
                _listed(removed),
                f"lines cut from {stage['shortened']:,}" if stage["shortened"] else "",
            ]
            detail = "; ".join(filter(None, details))
            lines.append(_line(f"- {stage['name']}", sum(removed.values()), stage["bytes_removed"], detail))
    kept = {language: counts["documents_out"] for language, counts in summary["languages"].items()}
    lines.append(
        _line("Kept", summary["documents_out"], summary["bytes_out"], _listed(kept, _SHOWN_LANGUAGES))
    )
    if summary["masked"]:
        lines.append(f"Masked: {_listed(summary['masked'])}")
    lines += ["", f"Examples of each reason: {summary['report']}"]
    if summary["documents_out"]:
        lines.append(f"Next: kilnlm train --data {quote(summary['corpus'])} --budget 10m")
    return console.printable("\n".join(lines))


def _line(label: str, documents: int, size: int, detail: str) -> str:
    return f"{label:<19}{documents:>11,}{console.format_bytes(size):>10}   {detail}".rstrip()


def _listed(counts: dict[str, int], most: int | None = None) -> str:
    ranked = sorted(((name, count) for name, count in counts.items() if count), key=lambda pair: -pair[1])
    text = ", ".join(f"{name} {count:,}" for name, count in ranked[:most])
    return text + (", ..." if most and len(ranked) > most else "")
