"""The HTML page. It has no script and fetches nothing, and all text in it is escaped."""

import base64
import html
import json
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from kilnlm.reporting.curves import draw_curves
from kilnlm.reporting.findings import findings
from kilnlm.reporting.history import History, read_history
from kilnlm.runs.folder import RunFolder
from kilnlm.runtime import console
from kilnlm.runtime.errors import first_line
from kilnlm.runtime.files import atomic_file, write_text

T = TypeVar("T")
_MOST_SAMPLED_STEPS, _MOST_EVENTS, _LONGEST_TEXT = 6, 200, 2000
_HEAD = """<!doctype html><html lang="en"><meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1c1917; background: #fff }
body { max-width: 1100px; margin: auto; padding: 16px 20px 60px }
h1 { margin: 0 0 8px; overflow-wrap: anywhere } h2 { margin: 28px 0 6px; font-size: 19px; overflow-wrap: anywhere }
img { width: 100%; margin-top: 14px } .table { overflow-x: auto } table { border-collapse: collapse; width: 100% }
th { text-align: left; color: #57534e; font-weight: 500; white-space: nowrap }
th, td { padding: 4px 14px 4px 0; border-bottom: 1px solid #e7e5e4; vertical-align: top }
td { white-space: pre-wrap; overflow-wrap: anywhere; min-width: 4em } #summary td { font-weight: 600 }
#samples td:last-child { font: 13px/1.4 ui-monospace, monospace }
.warning { background: #fff7ed; border-left: 4px solid #c2410c; padding: 8px 12px; margin: 10px 0 }
summary { cursor: pointer; margin-top: 24px; font-weight: 600 }
</style>"""


def _text(value: Any) -> str:
    text = "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return html.escape(console.printable(text[:_LONGEST_TEXT] + "..." * (len(text) > _LONGEST_TEXT)))


def _table(name: str, heads: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    body = "".join(f"<tr>{''.join(f'<td>{_text(cell)}</td>' for cell in row)}</tr>" for row in rows)
    head = "".join(f"<th>{_text(head)}</th>" for head in heads)
    return (
        f'<div class="table"><table id="{name}"><tr>{head}</tr>{body}</table></div>'
        if body
        else "<p>None.</p>"
    )


def _spread(items: Sequence[T], most: int) -> list[T]:
    """At most so many, evenly from the first to the last."""
    return [
        items[index] for index in sorted({(len(items) - 1) * at // (most - 1) for at in range(most)}) if items
    ]


def _summary(history: History) -> dict[str, Any]:
    last, hardware = history.last, history.record.hardware
    scored = history.evaluations[-1] if history.evaluations else {}
    return {
        "State": "finished" if history.finished else "not finished",
        "Bits per byte": scored.get("val_bpb") and f"{scored['val_bpb']:.3f}",
        "Validation loss": scored.get("val_loss") and f"{scored['val_loss']:.3f}",
        "Parameters": console.count(history.record.parameters),
        "Steps": f"{last.get('step', 0):,}",
        "Tokens": console.count(last.get("tokens", 0)),
        "Epochs": f"{last.get('epochs', 0):.3g}",
        "Training time": console.duration(last.get("seconds", 0)),
        "Hardware": f"{hardware.get('ranks')} x {hardware.get('device')}",
    }


def _source(source: dict[str, Any]) -> list[Any]:
    counts = [source.get(key) and f"{source[key]:,}" for key in ("documents", "tokens", "held_out_tokens")]
    skipped = ", ".join(f"{count:,} {reason}" for reason, count in source.get("skipped", {}).items())
    size = source.get("bytes") and console.size(source["bytes"])
    return [source.get("name"), source.get("role"), size, *counts, skipped or "none"]


def _event(event: dict[str, Any]) -> list[Any]:
    details = (
        f"{key}: {value}" for key, value in event.items() if key not in ("event", "step", "time", "texts")
    )
    when = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(event.get("time", 0)))
    return [event.get("step"), event.get("event"), when, "; ".join(details)]


def _details(history: History, label: str) -> str:
    steps = _spread(sorted({row["step"] for row in history.samples}), _MOST_SAMPLED_STEPS)
    samples = ([row["step"], row["prompt"], row["text"]] for row in history.samples if row["step"] in steps)
    plans = [event for event in history.events if event.get("event") == "replan"]
    events = [event for event in history.events if event.get("event") != "replan" or event is plans[-1]]
    left_out = len(history.events) - min(len(events), _MOST_EVENTS)
    config = (
        [key, value, history.record.reasons.get(key)]
        for key, value in history.keys.items()
        if value is not None
    )
    heads = ("Source", "Role", "Text", "Documents", "Tokens", "Held out", "Skipped")
    return "\n".join(
        [
            f"<h2>Samples{label}</h2>",
            _table("samples", ("Step", "Prompt", "Greedy continuation"), samples),
            f"<h2>Data{label}</h2>",
            _table("data", heads, map(_source, history.record.data.get("sources", []))),
            f"<h2>Events{label}</h2>",
            _table(
                "events", ("Step", "Event", "Time", "Details"), map(_event, _spread(events, _MOST_EVENTS))
            ),
            f"<p>events.jsonl has {left_out:,} more.</p>" if left_out else "",
            f"<details><summary>Config{label}</summary>",
            _table("config", ("Key", "Value", "Chosen because"), config),
            "</details>",
        ]
    )


def _differences(histories: Sequence[History]) -> str:
    keys = dict.fromkeys(key for history in histories for key in history.keys if key != "out")
    rows = ([key, *(history.keys.get(key) for history in histories)] for key in keys)
    differing = (row for row in rows if any(value != row[1] for value in row[2:]))
    heads = ("Key", *(history.name for history in histories))
    return f"<h2>How the configs differ</h2>{_table('differences', heads, differing)}"


def write_report(runs: Sequence[RunFolder], page: Path) -> None:
    """The page, and beside it the curves as a PNG of the same name."""
    names = [run.path.absolute().name for run in runs]
    histories = [
        read_history(run, name if names.count(name) == 1 else str(run.path))
        for run, name in zip(runs, names, strict=True)
    ]
    several, picture = len(histories) > 1, draw_curves(histories)
    title = _text(", ".join(history.name for history in histories))
    summaries = [({"Run": history.name} if several else {}) | _summary(history) for history in histories]
    parts = [
        f"{_HEAD}<title>{title}</title><h1>{title}</h1>",
        _table("summary", list(summaries[0]), (list(summary.values()) for summary in summaries)),
        *(
            f'<p class="warning">{_text(f"{history.name}: " * several + finding)}</p>'
            for history in histories
            for finding in findings(history)
        ),
        f'<img alt="Curves of the training" src="data:image/png;base64,{base64.b64encode(picture).decode()}">',
        _differences(histories) if several else "",
        *(_details(history, f" of {_text(history.name)}" * several) for history in histories),
    ]
    with atomic_file(page.with_suffix(".png")) as file:
        file.write(picture)
    write_text(page, "\n".join(parts) + "</html>\n")


def leave_report(run: RunFolder) -> None:
    """At the end of a job, whose result a failure here must not hide."""
    try:
        write_report([run], run.report)
    except Exception as error:
        console.warn(f"The report was not written ({first_line(error)}). `kilnlm report` tries again.")
