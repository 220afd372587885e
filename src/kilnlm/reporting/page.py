"""The report: what goes into each of its tables. `report.html.jinja` lays them out."""

import base64
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from kilnlm.reporting.curves import draw_curves
from kilnlm.reporting.findings import list_findings
from kilnlm.reporting.history import History, as_number, as_type, numbers_of, read_history
from kilnlm.reporting.template import load_template
from kilnlm.runs.folder import RunFolder
from kilnlm.runs.logs import Row
from kilnlm.runtime import console
from kilnlm.runtime.errors import first_line
from kilnlm.runtime.files import ForeignFile, atomic_file, may_write

T = TypeVar("T")
TableRow = list[object]
"""A cell that is None is shown empty."""

_MAX_SAMPLE_STEPS = 6
_MAX_EVENTS = 200
# The first three have columns of their own. The others are too long, or of use to kilnlm only.
_NOT_EVENT_DETAILS = ("event", "step", "time", "texts", "files", "launches", "plain_text")
_LAST_UNIX_TIME = 2**32  # `time.localtime` raises on times far beyond it


@dataclass(frozen=True)
class RunSection:
    name: str
    findings: list[str]
    notes: list[str]
    is_chat: bool
    samples: list[TableRow]
    forgetting: list[TableRow]
    sources: list[TableRow]
    events: list[TableRow]
    omitted_events: int
    config: list[TableRow]


def write_report(runs: Sequence[RunFolder], page: Path, *, named_by_user: bool = False) -> None:
    """The page, and beside it the curves as a PNG of the same name."""
    histories = [read_history(run, name) for run, name in zip(runs, _name_runs(runs), strict=True)]
    png = draw_curves(histories)
    summaries = [_summarize(history, with_name=len(histories) > 1) for history in histories]
    html = load_template().render(
        runs=[_make_section(history) for history in histories],
        summary_headings=list(summaries[0]),
        summary_rows=[list(summary.values()) for summary in summaries],
        differences=_config_differences(histories),
        curves=base64.b64encode(png).decode(),
    )
    picture = page.with_suffix(".png")
    with atomic_file(page, named_by_user=named_by_user) as page_file:
        if may_write(picture):
            with atomic_file(picture) as picture_file:
                picture_file.write(png)
        else:
            console.warn(f"{picture} was not written by kilnlm, so the curves are only in the page.")
        page_file.write(html.encode())


def try_write_report(run: RunFolder) -> None:
    """Write a run's report at the end of a job. A failure only warns, so as not to hide the job's own result."""
    try:
        write_report([run], run.report)
    except ForeignFile as error:
        console.warn(f"{error} `kilnlm report --to` writes the report elsewhere.")
    except Exception as error:
        console.warn(f"The report was not written ({first_line(error)}). `kilnlm report` tries again.")


def _name_runs(runs: Sequence[RunFolder]) -> list[str]:
    """Each run's folder name, or its path where two have the same name."""
    names = [run.path.absolute().name for run in runs]
    return [name if names.count(name) == 1 else str(run.path) for run, name in zip(runs, names, strict=True)]


def _summarize(history: History, *, with_name: bool) -> dict[str, object]:
    last = history.last_metrics
    hardware = history.record.hardware
    evaluation = history.evaluations[-1] if history.evaluations else {}
    summary: dict[str, object] = {"Run": history.name} if with_name else {}
    return summary | {
        "State": "finished" if history.finished else "not finished",
        "Bits per byte": _format_number(evaluation.get("val_bpb"), ".3f"),
        "Validation loss": _format_number(evaluation.get("val_loss"), ".3f"),
        "Parameters": console.format_count(history.record.parameters),
        "Steps": f"{last.get('step', 0):,}",
        "Tokens": console.format_count(last.get("tokens", 0)),
        "Epochs": f"{last.get('epochs', 0):.3g}",
        "Training time": console.format_duration(last.get("seconds", 0)),
        "Hardware": f"{hardware.get('ranks')} x {hardware.get('device')}",
    }


def _config_differences(histories: Sequence[History]) -> list[TableRow]:
    keys = dict.fromkeys(key for history in histories for key in history.config)
    rows: list[TableRow] = []
    for key in keys:
        values = [history.config.get(key) for history in histories]
        if key != "out" and any(value != values[0] for value in values[1:]):
            rows.append([key, *values])
    return rows


def _make_section(history: History) -> RunSection:
    all_sample_steps = sorted({row["step"] for row in history.samples})
    sample_steps = _pick_evenly(all_sample_steps, _MAX_SAMPLE_STEPS)
    events = _pick_evenly(_without_superseded_plans(history.events), _MAX_EVENTS)
    reasons = history.record.reasons
    return RunSection(
        name=history.name,
        findings=list_findings(history),
        notes=[notice.text for notice in history.notices if notice.level == "note"],
        samples=[
            [row["step"], row.get("prompt"), row.get("text")]
            for row in history.samples
            if row["step"] in sample_steps
        ],
        is_chat=any(source.get("conversations") for source in history.sources),
        forgetting=_forgetting_rows(history),
        sources=[_source_row(source) for source in history.sources],
        events=[_event_row(event) for event in events],
        omitted_events=len(history.events) - len(events),
        config=[[key, value, reasons.get(key)] for key, value in history.config.items() if value is not None],
    )


def _forgetting_rows(history: History) -> list[TableRow]:
    """The loss on plain validation text, before and after a run on conversations."""
    probes = [numbers_of(as_type(probe.get("plain_text"), dict)) for probe in history.events_of("probe")]
    before, after = (probes[0], probes[-1]) if len(probes) > 1 else ({}, {})
    return [
        [name, f"{before[name]:.3f}", f"{after[name]:.3f}", f"{after[name] - before[name]:+.3f}"]
        for name in before
        if name in after
    ]


def _without_superseded_plans(events: list[Row]) -> list[Row]:
    """A run with a time budget plans again and again. Only its last plan is shown."""
    plans = [event for event in events if event.get("event") == "replan"]
    return [event for event in events if event.get("event") != "replan" or event is plans[-1]]


def _source_row(source: dict[str, Any]) -> TableRow:
    size = as_number(source.get("bytes"))
    skip_counts = numbers_of(as_type(source.get("skipped"), dict))
    skipped = ", ".join(f"{count:,} {reason}" for reason, count in skip_counts.items())
    return [
        source.get("name"),
        source.get("role"),
        console.format_bytes(size) if size else size,
        _format_number(source.get("documents"), ","),
        _format_number(source.get("tokens"), ","),
        _format_number(source.get("held_out_tokens"), ","),
        skipped or "none",
    ]


def _event_row(event: Row) -> TableRow:
    details = [f"{key}: {value}" for key, value in event.items() if key not in _NOT_EVENT_DETAILS]
    unix_time = as_number(event.get("time"))
    local_time = None
    if unix_time and 0 < unix_time < _LAST_UNIX_TIME:
        local_time = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(unix_time))
    return [event.get("step"), event.get("event"), local_time, "; ".join(details)]


def _format_number(value: object, spec: str) -> str | None:
    return None if as_number(value) is None else format(value, spec)


def _pick_evenly(items: list[T], limit: int) -> list[T]:
    """At most `limit` items, evenly spaced from the first to the last."""
    if len(items) <= limit:
        return items
    return [items[index * (len(items) - 1) // (limit - 1)] for index in range(limit)]
