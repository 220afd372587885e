"""The report: what goes into each of its tables. `report.html.jinja` lays them out."""

import base64
import json
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from kilnlm.reporting.curves import COLOURS, draw_curves, line_style
from kilnlm.reporting.findings import list_findings
from kilnlm.reporting.history import History, as_number, as_type, numbers_of, read_history
from kilnlm.reporting.ranking_table import ranking_table
from kilnlm.reporting.run_comparison import comparison_warnings, differing_keys, name_runs, shorten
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
_MAX_CELL_CHARS = 28
# The first three have columns of their own. The others are too long, or of use to kilnlm only.
_NOT_EVENT_DETAILS = ("event", "step", "time", "texts", "files", "launches", "plain_text")
_LAST_UNIX_TIME = 2**32  # `time.localtime` raises on times far beyond it


@dataclass(frozen=True)
class RunSection:
    name: str
    path: str
    notes: list[str]
    is_chat: bool
    samples: list[TableRow]
    forgetting: list[TableRow]
    sources: list[TableRow]
    expert_load: list[TableRow]
    events: list[TableRow]
    omitted_events: int
    config: list[TableRow]


def write_report(runs: Sequence[RunFolder], page: Path, *, named_by_user: bool = False) -> None:
    """The page, and beside it the curves as a PNG of the same name."""
    histories = [read_history(run, "") for run in runs]
    histories = [replace(one, name=name) for one, name in zip(histories, name_runs(histories), strict=True)]
    title = histories[0].name if len(histories) == 1 else f"{len(histories)} runs"
    _write_page(histories, page, title, comparison_warnings(histories), None, named_by_user)


def _write_page(
    histories: Sequence[History],
    page: Path,
    title: str,
    warnings: list[str],
    sweep: dict[str, Any] | None,
    named_by_user: bool = False,
) -> None:
    png = draw_curves(histories)
    summaries = [_summarize(history, with_name=len(histories) > 1) for history in histories]
    if len(histories) > 1 and len({summary["Hardware"] for summary in summaries}) == 1:
        for summary in summaries:
            del summary["Hardware"]
    html = load_template().render(
        title=title,
        warnings=warnings,
        ranking=ranking_table(sweep) if sweep else None,
        notes=sweep["notes"] if sweep else [],
        runs=[_make_section(history) for history in histories],
        line_styles=[line_style(index) for index in range(len(histories))],
        summary_headings=list(summaries[0]),
        summary_rows=[list(summary.values()) for summary in summaries],
        differences=_config_differences(histories),
        findings=_findings_by_text(histories),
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
    """Write a run's report at the end of a job."""
    _try_writing(partial(write_report, [run], run.report))


def try_write_sweep_report(ranked: Sequence[History], sweep: dict[str, Any], page: Path) -> bool:
    """`ranked` has a run of each setting, the best first."""
    shown = ranked[: len(COLOURS)]
    which = "each setting" if len(shown) == len(ranked) else f"each of the best {len(shown)} settings"
    sweep = sweep | {"notes": [*sweep["notes"], f"Below is one run of {which}."]}
    warnings = [
        *sweep["warnings"],
        *(f"{Path(run).name} failed: {why}" for run, why in sweep["failed"].items()),
    ]
    return _try_writing(partial(_write_page, shown, page, page.absolute().parent.name, warnings, sweep))


def _try_writing(write: Callable[[], None]) -> bool:
    """A failure only warns, so as not to hide the job's own result."""
    try:
        write()
        return True
    except ForeignFile as error:
        console.warn(f"{error} `kilnlm report --to` writes the report elsewhere.")
    except Exception as error:
        console.warn(f"The report was not written ({first_line(error)}). `kilnlm report` tries again.")
    return False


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
    """A long value is cut where the runs' values stay apart. Each run's own config has it whole."""
    rows: list[TableRow] = []
    for key in differing_keys(histories):
        values = [history.config.get(key) for history in histories]
        whole = ["" if value is None else _as_text(value) for value in values]
        short = [shorten(text, _MAX_CELL_CHARS) for text in whole]
        rows.append([key, *(short if len(set(short)) == len(set(whole)) else whole)])
    return rows


def _as_text(value: Any) -> str:
    is_paths = isinstance(value, list) and all(
        isinstance(one, dict) and one.keys() == {"path"} for one in value
    )
    if is_paths:
        return ", ".join(source["path"] for source in value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _findings_by_text(histories: Sequence[History]) -> dict[str, list[str]]:
    """With the names of the runs that have each, as one about the data holds for many."""
    findings = defaultdict(list)
    for history in histories:
        for finding in list_findings(history):
            findings[finding].append(history.name)
    return findings


def _make_section(history: History) -> RunSection:
    all_sample_steps = sorted({row["step"] for row in history.samples})
    sample_steps = _pick_evenly(all_sample_steps, _MAX_SAMPLE_STEPS)
    events = _pick_evenly(_without_superseded_plans(history.events), _MAX_EVENTS)
    reasons = history.record.reasons
    return RunSection(
        name=history.name,
        path=str(history.path),
        notes=[notice.text for notice in history.notices if notice.level == "note"],
        samples=[
            [row["step"], row.get("prompt"), row.get("text")]
            for row in history.samples
            if row["step"] in sample_steps
        ],
        is_chat=any(source.get("conversations") for source in history.sources),
        forgetting=_forgetting_rows(history),
        sources=[_source_row(source) for source in history.sources],
        expert_load=_expert_rows(history),
        events=[_event_row(event) for event in events],
        omitted_events=len(history.events) - len(events),
        config=[[key, value, reasons.get(key)] for key, value in history.config.items() if value is not None],
    )


def _expert_rows(history: History) -> list[TableRow]:
    layers = [] if history.expert_load is None else history.expert_load.tolist()
    return [[number, *(f"{share:.1%}" for share in shares)] for number, shares in enumerate(layers)]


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
