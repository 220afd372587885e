"""A sweep's ranking as a table, for the terminal and for its report."""

from typing import Any

from kilnlm.reporting.run_comparison import short_keys, short_value, shorten

_MAX_CELL_CHARS = 40
_HEADINGS = {"val_loss": "Validation loss", "val_bpb": "Bits per byte"}


def ranking_table(sweep: dict[str, Any]) -> list[list[str]]:
    """The first row has the headings."""
    rows, ranked_by = sweep["rows"], sweep["metric"]
    metrics = sorted(_HEADINGS, key=lambda metric: metric != ranked_by)
    metrics = [metric for metric in metrics if metric == ranked_by or any(row[metric] for row in rows)]
    table = [
        ["Rank", *short_keys(rows[0]["keys"]).values(), *map(_HEADINGS.__getitem__, metrics), "Runs", ""]
    ]
    for rank, row in enumerate(rows, 1):
        is_ranked = row[ranked_by] is not None
        verdict = ""
        if is_ranked:
            verdict = "best" if rank == 1 else f"+{row[ranked_by] - rows[0][ranked_by]:.4f}"
        table.append(
            [
                str(rank) if is_ranked else "-",
                *(shorten(short_value(value), _MAX_CELL_CHARS) for value in row["keys"].values()),
                *(_mean_and_spread(row[metric], row[f"{metric}_std"]) for metric in metrics),
                _count_runs(row, sweep["failed"]),
                verdict + ", within noise" * bool(row["within_noise"]),
            ]
        )
    return table


def _mean_and_spread(mean: float | None, spread: float | None) -> str:
    if mean is None:
        return "-"
    return f"{mean:.4f}" if spread is None else f"{mean:.4f} \u00b1 {spread:.4f}"


def _count_runs(row: dict[str, Any], failures: dict[str, str]) -> str:
    total, failed = len(row["runs"]), sum(run in failures for run in row["runs"])
    count = str(total) if row["finished"] == total else f"{row['finished']} of {total}"
    return f"{count}, {failed} failed" if failed else count
