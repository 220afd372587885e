"""The points of a scaling law, from finished runs or from a CSV file."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from kilnlm.config.data import ReadOptions
from kilnlm.config.keys import quoted
from kilnlm.config.schema import kind_of
from kilnlm.config.values import THOUSANDS_SEPARATED, parse_real
from kilnlm.data.readers.formats.csv_tables import detect_table
from kilnlm.data.readers.formats.text_io import TextStream, decode
from kilnlm.data.readers.records import Location
from kilnlm.reporting.history import History, read_history
from kilnlm.reporting.run_comparison import comparison_warnings, differing_keys, have_one_tokenizer
from kilnlm.runs.folder import RunFolder
from kilnlm.runs.run_search import find_runs
from kilnlm.runtime import console
from kilnlm.runtime.errors import UserError

MAX_CSV_BYTES = 10_000_000
MAX_POINTS = 10_000
_MAX_FRESH_EPOCHS = 4  # Muennighoff et al., 2023, arXiv 2305.16264
_DECIMAL_COMMA = re.compile(r"\d+,\d+([eE][+-]?\d+)?")


class Point(NamedTuple):
    parameters: float
    tokens: float
    loss: float


@dataclass(frozen=True)
class Points:
    points: list[Point]
    metric: str
    """What `loss` is: `val_loss` or `val_bpb` of runs, or a file's `loss`."""
    warnings: list[str]


def read_points(sources: Sequence[str | Path]) -> Points:
    points: list[Point] = []
    runs: dict[Path, RunFolder] = {}
    for path in (Path(source).expanduser() for source in sources):
        if path.is_dir():
            found = find_runs(path)
            if not found:
                raise UserError(f"{path} holds no run. Name runs, a sweep or a CSV file.")
            runs |= {run.path.resolve(): run for run in found}
        else:
            points += _read_csv(path)
    finished = [read_history(run, run.path.name) for run in runs.values() if run.events_of("export")]
    histories = [history for history in finished if "val_loss" in history.model_scores]
    metric = "val_loss" if have_one_tokenizer(histories) else "val_bpb"
    if metric == "val_bpb" and (points or not all(metric in one.model_scores for one in histories)):
        raise UserError(
            "The runs have different tokenizers, so their losses do not compare. Name those of one."
        )
    warnings = _doubts_about(histories, left_out=len(runs) - len(histories))
    points += [
        Point(one.record.parameters, one.model_scores["tokens"], one.model_scores[metric])
        for one in histories
    ]
    if len(points) > MAX_POINTS:
        raise UserError(
            f"There are {len(points):,} points, and a fit takes at most {MAX_POINTS:,}. Give fewer."
        )
    return Points(points, metric if histories else "loss", warnings)


def _doubts_about(histories: list[History], left_out: int) -> list[str]:
    warnings = comparison_warnings(histories)
    if left_out:
        warnings.append(f"{left_out} run(s) have not finished or have no validation loss, and are left out.")
    if repeating := sum(history.model_scores.get("epochs", 0) > _MAX_FRESH_EPOCHS for history in histories):
        warnings.append(
            f"{repeating} run(s) repeat their data for over {_MAX_FRESH_EPOCHS} epochs, and the law counts every token "
            "as new. Give them more data."
        )
    by_point = defaultdict(list)
    for history in histories:
        by_point[history.record.parameters, history.model_scores["tokens"]].append(history)
    keys = {key for alike in by_point.values() for key in differing_keys(alike) if key != "seed"}
    given = [key for key in sorted(keys) if any(key in history.record.given for history in histories)]
    if settings := [key for key in given if kind_of(key) == "identity"]:
        warnings.append(
            f"Runs of one size and length differ in {', '.join(settings)}, and are fitted as if they were seeds. "
            "Name only the best of each."
        )
    if any(history.config["model.init_from"] for history in histories):
        warnings.append("Some runs start from pretrained weights, whose tokens the law does not count.")
    return warnings


def _read_csv(path: Path) -> list[Point]:
    options = ReadOptions(text_field="loss")
    try:
        with path.open("rb") as file:
            stream = TextStream(file, path.stat().st_size, options, Location(str(path)))
            table = detect_table(stream.head, path.name, options, declared=True)
            content = stream.read(MAX_CSV_BYTES + 1)
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}. Name runs, a sweep or a CSV file.") from None
    if len(content) > MAX_CSV_BYTES:
        raise UserError(f"{path} is over {console.format_bytes(MAX_CSV_BYTES)}. Give one row for each run.")
    columns = [name.strip().lower() for name in table.columns] if table else []
    if table is None or any(columns.count(name) != 1 for name in Point._fields):
        found = f", and has {quoted(', '.join(columns))}" if columns else ""
        raise UserError(f"{path} needs one column each of {', '.join(Point._fields)}{found}. Fix its header.")

    points = []
    rows = csv.reader(io.StringIO(decode(content)), delimiter=table.delimiter, skipinitialspace=True)
    try:
        for row in rows:
            if rows.line_num <= table.header_lines or not "".join(row).strip():
                continue
            where = f"{path}, line {rows.line_num}"
            if len(row) < len(columns) or "".join(row[len(columns) :]).strip():
                raise UserError(
                    f"{where} has {len(row)} cells, and the header has {len(columns)}. Fix that row."
                )
            points.append(Point(*(_number(row[columns.index(name)], name, where) for name in Point._fields)))
    except csv.Error as error:
        raise UserError(f"{path}, line {rows.line_num}, is no CSV: {error}. Fix that row.") from None
    return points


def _number(cell: str, column: str, where: str) -> float:
    """No loss is in the thousands, so its comma is a decimal one."""
    text = cell.strip()
    if _DECIMAL_COMMA.fullmatch(text) and (column == "loss" or not THOUSANDS_SEPARATED.fullmatch(text)):
        text = text.replace(",", ".")
    try:
        number = float(text) if column == "loss" else parse_real(text)
    except ValueError:
        number = 0
    if not (1e-9 if column == "loss" else 10) <= number < 1e19:
        kind = (
            "a positive number" if column == "loss" else "the whole count, such as 124000000, 1.24e8 or 124M"
        )
        raise UserError(f"{where}: {column} is {quoted(cell)}. Give {kind}, or remove the row.")
    return number
