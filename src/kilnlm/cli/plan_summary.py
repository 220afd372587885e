"""What `kilnlm plan` prints for people."""

from collections.abc import Callable
from typing import Any

from kilnlm.runtime import console


def describe_plan(plan: dict[str, Any]) -> str:
    def figure(key: str, formatter: Callable[[Any], str] = "{:,}".format) -> str:
        return "not known without the data" if plan[key] is None else formatter(plan[key])

    memory = figure("peak_memory_bytes", console.format_bytes)
    if not plan["fits"]:
        memory += ", which does not fit"
    time = figure("seconds", console.format_duration)
    if plan["estimate"] and plan["seconds"]:
        time += " (an estimate: no step was timed)"
    figures = {
        "Parameters": figure("parameters"),
        "Tokens per step": figure("tokens_per_step"),
        "Steps": figure("steps"),
        "Tokens": figure("tokens", console.format_count),
        "Epochs": figure("epochs", "{:.3g}".format),
        "Hardware": plan["hardware"],
        "Memory per rank": memory,
        "Disk": figure("disk_bytes", console.format_bytes),
        "Time": time,
    }
    lines = ["Chosen for this run:"]
    for key, choice in plan["chosen"].items():
        lines.append(console.format_choice(key, choice["value"], choice["reason"]))
    lines.append("")
    lines += [f"{label:<18}{text}" for label, text in figures.items()]
    return "\n".join(lines)
