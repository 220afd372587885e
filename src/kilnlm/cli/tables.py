"""Results laid out for people."""

from statistics import fmean
from typing import Any

from kilnlm.runtime import console


def describe_plan(plan: dict[str, Any]) -> str:
    def known(key: str, show: Any = "{:,}".format) -> str:
        return "not known without the data" if plan[key] is None else show(plan[key])

    how = " (an estimate: no step was timed)" if plan["estimate"] and plan["seconds"] else ""
    facts = {
        "Parameters": known("parameters"),
        "Tokens a step": known("tokens_per_step"),
        "Steps": known("steps"),
        "Tokens": known("tokens", console.count),
        "Epochs": known("epochs", "{:.3g}".format),
        "Hardware": plan["hardware"],
        "Memory a rank": known("peak_memory_bytes", console.size)
        + ", which does not fit" * (not plan["fits"]),
        "Disk": known("disk_bytes", console.size),
        "Time": known("seconds", console.duration) + how,
    }
    chosen = [console.format_choice(key, one["value"], one["reason"]) for key, one in plan["chosen"].items()]
    return "\n".join(
        ["Chosen for this run:", *chosen, "", *(f"{name:<16}{fact}" for name, fact in facts.items())]
    )


def describe_recall(result: dict[str, Any]) -> str:
    """Distances are grouped by powers of two; `--json` has each one."""
    groups: dict[int, list[int]] = {}
    for distance in map(int, result["by_distance"]):
        groups.setdefault(distance.bit_length(), []).append(distance)
    rows = {
        f"{group[0]} to {group[-1]}": [
            fmean(result["by_distance"][str(distance)][key] for distance in group)
            for key in ("accuracy", "exact_match")
        ]
        for group in groups.values()
    }
    for label, suffix in (("beyond reach", "_beyond_reach"), ("all", "")):
        if f"accuracy{suffix}" in result:
            rows[label] = [result[f"accuracy{suffix}"], result[f"exact_match{suffix}"]]
    lines = [f"{label:<16}{accuracy:>9.3f}{exact:>13.3f}" for label, (accuracy, exact) in rows.items()]
    return "\n".join([f"{'distance':<16}{'accuracy':>9}{'exact match':>13}", *lines])
