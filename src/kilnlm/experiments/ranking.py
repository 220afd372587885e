"""Ranking a sweep's settings, and saying how far that ranking can be trusted."""

import math
from collections.abc import Sequence
from statistics import fmean, stdev
from typing import Any

from kilnlm.data.digest_labels import TRAIN_SOURCE_LABEL
from kilnlm.reporting.history import History
from kilnlm.reporting.run_comparison import comparison_warnings, describe_setting, have_one_tokenizer

_CONFIDENCE = 0.95
_KEYS_OF_THE_TOKENS = (
    "data.",
    "tokenizer",
    "branch_from",
    "model.init_from",
    "model.vocab_size",
    "model.arch",
)
_METRICS = ("val_loss", "val_bpb")


def rank(
    settings: Sequence[dict[str, Any]], folders: Sequence[list[str]], finished: Sequence[list[History]]
) -> dict[str, Any]:
    """For each setting: its keys, the folders of its runs, and those of them that have finished."""
    histories = [history for of_setting in finished for history in of_setting]
    has_bits = all("val_bpb" in history.model_scores for history in histories)
    metric = "val_bpb" if has_bits and not have_one_tokenizer(histories) else "val_loss"
    rows = [_row(*parts) for parts in zip(settings, folders, finished, strict=True)]
    rows.sort(key=lambda row: math.inf if row[metric] is None else row[metric])
    ranked = [row for row in rows if row[metric] is not None]
    for row in ranked[1:]:
        row["within_noise"] = _is_within_noise(ranked[0], row, metric)

    notes = []
    if metric == "val_bpb":
        notes.append("The tokenizers differ, so the settings are ranked by bits per byte.")
    if ties := [row for row in ranked if row["within_noise"]]:
        names = "; ".join(describe_setting(row["keys"]) for row in ties[:3]) + "; and others" * (
            len(ties) > 3
        )
        notes.append(f"The best is within the seeds' noise of: {names}. More --seeds may tell them apart.")
    if any(row["within_noise"] is None for row in ranked[1:]):
        notes.append("With one seed, a small difference may be noise. --seeds 3 measures that.")
    warnings = [
        text for text in comparison_warnings(histories) if metric == "val_loss" or "tokenizers" not in text
    ]
    if _has_data_changed(histories, settings[0]):
        warnings.append(
            "The training data changed between these runs, so they do not compare. Sweep into a new --out."
        )
    if ranked and all(
        row["runs"] or row["finished"] for row in rows
    ):  # in a dry run, some have not been tried
        warnings += _edge_warnings(ranked[0]["keys"], settings)
    return {"metric": metric, "rows": rows, "notes": notes, "warnings": warnings}


def _has_data_changed(histories: Sequence[History], varied: dict[str, Any]) -> bool:
    """The runs' own digests see every token, and a Hub data set too."""
    if any(key.startswith(_KEYS_OF_THE_TOKENS) for key in varied):
        return False
    digests = [
        {
            label: digest
            for label, digest in history.record.content.items()
            if label.startswith(TRAIN_SOURCE_LABEL)
        }
        for history in histories
    ]
    return any(one != digests[0] for one in digests)


def _row(keys: dict[str, Any], folders: list[str], finished: list[History]) -> dict[str, Any]:
    row: dict[str, Any] = {"keys": keys}
    for metric in _METRICS:
        values = [history.model_scores[metric] for history in finished if metric in history.model_scores]
        row[metric] = fmean(values) if values else None
        row[f"{metric}_std"] = stdev(values) if len(values) > 1 else None
    return row | {"finished": len(finished), "within_noise": None, "runs": folders}


def _is_within_noise(best: dict[str, Any], other: dict[str, Any], metric: str) -> bool | None:
    """Student's two-sample t-test. None where neither has a second seed."""
    from scipy.special import stdtrit  # the quantile of the t distribution

    pair = (best, other)
    freedom = best["finished"] + other["finished"] - 2
    if not freedom:
        return None
    variance = sum((row["finished"] - 1) * (row[f"{metric}_std"] or 0) ** 2 for row in pair) / freedom
    standard_error = math.sqrt(variance * sum(1 / row["finished"] for row in pair))
    return bool(other[metric] - best[metric] <= stdtrit(freedom, (1 + _CONFIDENCE) / 2) * standard_error)


def _edge_warnings(best: dict[str, Any], settings: Sequence[dict[str, Any]]) -> list[str]:
    warnings = []
    for key, value in best.items():
        values = [setting[key] for setting in settings]
        is_numeric = all(type(one) in (int, float) for one in values) and len(set(values)) > 1
        if not is_numeric or key == "seed" or value == 0 or min(values) < value < max(values):
            continue
        edge, further = ("highest", "higher") if value == max(values) else ("lowest", "lower")
        warnings.append(
            f"The best {key}, {value:,}, is the {edge} that was tried, so it lies at the edge of the grid. Add a "
            f"{further} value to --vary; the runs so far are kept."
        )
    return warnings
