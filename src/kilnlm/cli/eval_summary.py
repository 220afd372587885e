"""What `kilnlm eval` prints for people."""

from statistics import fmean
from typing import Any


def describe_scores(result: dict[str, Any]) -> str:
    """One line of figures; for several sources, a line each and one for all."""
    if len(result["sources"]) > 1:
        lines = [f"{name}: {_format_score(score)}" for name, score in result["sources"].items()]
        lines.append(f"all: {_format_score(result)}")
    else:
        lines = [_format_score(result)]
    if "by_distance" in result:
        lines += _format_recall_table(result)
    return "\n".join(lines)


def describe_task(task: str, metrics: dict[str, Any]) -> str:
    """The numeric metrics of one lm-evaluation-harness task."""
    figures = [f"{name} {value:.4g}" for name, value in metrics.items() if isinstance(value, int | float)]
    return f"{task}: {'  '.join(figures)}"


def _format_score(score: dict[str, Any]) -> str:
    figures = [f"loss {score['loss']:.4f}", f"perplexity {score['perplexity']:.2f}"]
    if score["bits_per_byte"]:
        figures.append(f"bits per byte {score['bits_per_byte']:.4f}")
    figures.append(f"tokens {score['tokens']:,}")
    return "  ".join(figures)


def _format_recall_table(result: dict[str, Any]) -> list[str]:
    """Accuracy on the copy-paste task, with the distances grouped by powers of two. `--json` has each one."""

    def format_row(label: str, accuracy: float, exact_match: float) -> str:
        return f"{label:<16}{accuracy:>9.3f}{exact_match:>13.3f}"

    groups: dict[int, list[str]] = {}
    for distance in result["by_distance"]:
        groups.setdefault(int(distance).bit_length(), []).append(distance)

    lines = [f"{'distance':<16}{'accuracy':>9}{'exact match':>13}"]
    for distances in groups.values():
        scores = [result["by_distance"][distance] for distance in distances]
        accuracy = fmean(score["accuracy"] for score in scores)
        exact_match = fmean(score["exact_match"] for score in scores)
        lines.append(format_row(f"{distances[0]} to {distances[-1]}", accuracy, exact_match))
    for label, suffix in (("beyond reach", "_beyond_reach"), ("all", "")):
        if f"accuracy{suffix}" in result:
            lines.append(format_row(label, result[f"accuracy{suffix}"], result[f"exact_match{suffix}"]))
    return lines
