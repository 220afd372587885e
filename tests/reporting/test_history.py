"""Damaged files of a run give a report of what is left, or one message."""

import json
import random
import shutil

import pytest
from running import rows

import kilnlm
from kilnlm.reporting import curves
from kilnlm.reporting.findings import warn_about_outcome
from kilnlm.runs.folder import RunFolder

LOGS = ("metrics.jsonl", "events.jsonl", "samples.jsonl")
ODD_VALUES = (None, "x", "", True, 0, -1, 0.5, 1e99, -1e99, 1e308, 2**63, [], [1, "x"], [{}], {}, {"x": []})


def damaged(value, rng, rate):
    """Here and there a value has another type, or a key is gone."""
    if isinstance(value, dict):
        kept = {key: item for key, item in value.items() if rng.random() > rate / 2}
        return {
            key: rng.choice(ODD_VALUES) if rng.random() < rate else damaged(item, rng, rate)
            for key, item in kept.items()
        }
    if isinstance(value, list):
        return [rng.choice(ODD_VALUES) if rng.random() < rate else damaged(item, rng, rate) for item in value]
    return value


@pytest.fixture
def run(trained, tmp_path):
    run = shutil.copytree(trained, tmp_path / "run")
    for kind in ("probe", "skip", "replan", "rollback", "probe"):
        RunFolder(run).log_event(kind, 1, loss=2.0)
    return run


def test_values_of_any_type_anywhere(run, monkeypatch):
    logs = {name: rows(run / name) for name in LOGS}
    record = json.loads((run / "run.json").read_text()) | {"notices": [{"level": "note"}, {"text": "x"}]}
    for seed in range(60):
        rng = random.Random(seed)
        rate = rng.choice([0.03, 0.15, 0.4])
        for name, log in logs.items():
            (run / name).write_text("".join(json.dumps(row) + "\n" for row in damaged(log, rng, rate)))
        nested = {key: damaged(record[key], rng, rate) for key in ("given", "hardware", "data")}
        (run / "run.json").write_text(json.dumps(record | nested, indent=2))
        monkeypatch.setattr(
            "kilnlm.reporting.page.draw_curves", curves.draw_curves if seed < 3 else lambda _: b""
        )
        warn_about_outcome(RunFolder(run))
        assert kilnlm.report(run, to=run / f"{seed}.html").read_text().endswith("</html>\n")


@pytest.mark.parametrize("name", LOGS)
@pytest.mark.parametrize("harm", ["missing", "empty", "cut short", "not text"])
def test_a_log_that_is_missing_or_broken(run, name, harm):
    content = (run / name).read_bytes()
    (run / name).unlink()
    if harm != "missing":
        broken = {"empty": b"", "cut short": content[: len(content) // 2], "not text": b"\xff\0" * 99}
        (run / name).write_bytes(broken[harm])
    assert "<td>corpus.jsonl</td>" in kilnlm.report(run).read_text()
