import json
import shutil

import pytest

from kilnlm.reporting import curves


@pytest.fixture
def drawing(monkeypatch):
    """Really draw the curves, which the other tests leave out."""
    monkeypatch.setattr("kilnlm.reporting.page.draw_curves", curves.draw_curves)


@pytest.fixture
def run_with_logs(trained, tmp_path):
    """A copy of the trained run with made-up logs: a falling loss, and what `changes` gives for each step."""

    def make(changes=lambda step: {}, *, steps=100, events=(), **other_logs):
        run = shutil.copytree(trained, tmp_path / "run")
        metrics = (
            {"step": step, "tokens": 100 * step, "seconds": step, "loss": 3 / step**0.2} | changes(step)
            for step in range(1, steps + 1)
        )
        for name, rows in {"metrics": metrics, "events": events, **other_logs}.items():
            (run / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        return run

    return make
