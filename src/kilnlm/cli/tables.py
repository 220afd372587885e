"""What `kilnlm sweep`, `scaling` and `status` print for people."""

from collections.abc import Callable, Sequence
from typing import Any

from kilnlm.runtime import console


def format_table(rows: Sequence[Sequence[str]]) -> str:
    cells = [[console.printable(" ".join(cell.split())) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def describe_sweep(sweep: dict[str, Any]) -> str:
    from kilnlm.reporting.ranking_table import ranking_table

    lines = [format_table(ranking_table(sweep)), *sweep["notes"]]
    if sweep["report"]:
        lines.append(f"The report is in {sweep['report']}.")
    return "\n".join(lines)


def describe_status(status: dict[str, Any], folder: str) -> str:
    if not status["runs"]:
        return f"There is no run below {folder}."

    def cell(value: Any, formatter: Callable[[Any], str]) -> str:
        return "-" if value is None else formatter(value)

    rows = [["Run", "State", "Step", "Progress", "Time left", "Loss", "Val. loss"]]
    for run in status["runs"]:
        is_finished = run["state"] == "finished"
        rows.append(
            [
                run["path"],
                run["state"],
                f"{run['step']:,}" + ("" if is_finished or not run["steps"] else f"/{run['steps']:,}"),
                cell(run["progress"], "{:.0%}".format),
                cell(None if is_finished else run["seconds_left"], console.format_duration),
                cell(run["loss"], "{:.4f}".format),
                cell(run["val_loss"], "{:.4f}".format),
            ]
        )
    # Below the table, which they would make too wide for a terminal.
    failures = [
        f"{run['path']} failed: {run['detail']}" for run in status["runs"] if run["state"] == "failed"
    ]
    return "\n".join([format_table(rows), *(console.printable(" ".join(line.split())) for line in failures)])


def describe_scaling(law: dict[str, Any]) -> str:
    count, level = console.format_count, f"{law['interval_level']:.0%} interval"
    name = "bits per byte" if law["metric"] == "val_bpb" else "loss"
    lines = [
        f"{name} = {law['E']:.4g} + {law['A']:.4g} / N^{law['alpha']:.3f} + {law['B']:.4g} / D^{law['beta']:.3f}",
        f"Fitted to {law['points']} points, which it misses by {law['rms_error']:.2%} (RMS).",
        "",
        format_table(
            [["", "Fit", level]]
            + [
                [key, f"{law[key]:.4g}", f"{low:.4g} to {high:.4g}"]
                for key, (low, high) in law["intervals"].items()
            ]
        ),
        "",
    ]

    def outcome(run: dict[str, Any]) -> str:
        return (
            f"{count(run['parameters'])} parameters on {count(run['tokens'])} tokens: {name} {run['predicted']:.4f} "
            f"({level} {run['low']:.4f} to {run['high']:.4f})"
        )

    if "predicted" in law:
        lines.append(f"Predicted for {outcome(law)}.")
    if best := law.get("optimal"):
        lines.append(f"Best for {best['compute']:.3g} FLOPs: {outcome(best)}.")
        lines.append(
            f"  That size has the {level} {count(best['parameters_low'])} to {count(best['parameters_high'])}."
        )
    if law["plot"]:
        lines.append(f"The plot is in {law['plot']}.")
    return "\n".join(lines)
