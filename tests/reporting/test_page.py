import json
import os
import re
import shutil
import subprocess

import matplotlib.image
import numpy as np
import pytest
from running import stopped

import kilnlm
from kilnlm.reporting import curves

HOSTILE = "<script>document.title='ran'</script><img src=x> $\\frac{$ & \x1b[31m"


@pytest.fixture
def drawing(monkeypatch):
    monkeypatch.setattr("kilnlm.reporting.page.draw_curves", curves.draw_curves)


def with_log(trained, folder, steps, row):
    shutil.copytree(trained, folder)
    with (folder / "metrics.jsonl").open("w") as file:
        file.writelines(
            json.dumps({"step": n, "tokens": 100 * n, "seconds": n, "loss": 3 / n**0.2} | row(n)) + "\n"
            for n in range(1, steps + 1)
        )
    return folder


def test_a_run_leaves_one_page_and_its_curves(trained):
    page = (trained / "report.html").read_text()
    assert all(
        part in page
        for part in ("corpus.jsonl", "<td>the cat</td>", "optim.lr", "<td>export</td>", "<td>finished</td>")
    )
    assert 'class="warning"' not in page and not re.search(r"https?:|<script|<link", page)
    picture = matplotlib.image.imread(trained / "report.png")[..., :3]
    panels = [panel for row in np.array_split(picture, 2) for panel in np.array_split(row, 3, axis=1)]
    assert all((panel[..., 0] - panel[..., 2] > 0.5).sum() > 200 for panel in panels)


@pytest.mark.parametrize(
    ("row", "warning"),
    [
        (
            lambda n: {"val_loss": 2 + abs(n - 30) / 50} if n % 10 == 0 else {},
            "overfitting: its validation loss was lowest at step 30",
        ),
        (lambda n: {"loss": 9} if n > 80 else {}, "diverged"),
        (lambda n: {"loss": None} if n > 80 else {}, "not a number"),
        (lambda n: {"waited_seconds": n / 2}, "waiting on data"),
    ],
)
def test_trouble_is_named_in_plain_words(trained, tmp_path, row, warning):
    page = kilnlm.report(with_log(trained, tmp_path / "run", 100, row)).read_text()
    assert warning in page and page.count('class="warning"') == 1


def test_a_long_log_keeps_its_one_spike_in_a_small_page(trained, tmp_path, drawing):
    run = with_log(trained, tmp_path / "run", 50_000, lambda n: {"grad_norm": 1000 if n == 31_234 else 1})
    assert kilnlm.report(run).stat().st_size < 300_000
    panel = matplotlib.image.imread(run / "report.png")[450:600, :500, :3]
    assert (panel[..., 0] - panel[..., 2] > 0.05).any(1).all()


def test_a_crashed_run_is_overlaid_on_another_and_text_stays_text_in_a_browser(
    tiny, trained, tmp_path, drawing
):
    crashed = tmp_path / "<b>$x^$ &amp;"
    stopped(tiny | {"out": str(crashed), "log.prompts": [HOSTILE], "eval.every": 3, "optim.lr": 0.02}, 7)
    with (crashed / "metrics.jsonl").open("a") as log:
        log.write('{"step": 8, "tok')
    page = kilnlm.report(trained, crashed, to=tmp_path / "both.html")
    differences = page.read_text().partition('id="differences"')[2].partition("</table>")[0]
    assert (
        "<td>train.steps</td><td>80</td><td>12</td>" in differences and "model.hidden_size" not in differences
    )

    if not (browser := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not on the PATH")
    quiet = ["gpu", "quic", "background-networking", "component-update", "sync"]
    flags = [
        "--headless",
        "--no-first-run",
        *(f"--disable-{part}" for part in quiet),
        f"--user-data-dir={tmp_path / 'profile'}",
    ]
    flags += ["--no-sandbox"] if os.geteuid() == 0 else []
    shot = [f"--screenshot={tmp_path / 'shot.png'}", "--window-size=1200,900"]
    dom = subprocess.run(
        [browser, *flags, *shot, "--dump-dom", page.as_uri()], capture_output=True, text=True, timeout=120
    ).stdout
    assert "&lt;script&gt;document.title='ran'" in dom and "not finished" in dom
    assert dom.count("<img") == 1 and "<script" not in dom and "<b>" not in dom
    screen = matplotlib.image.imread(tmp_path / "shot.png")[..., :3]
    assert (screen[..., 0] - screen[..., 2] > 0.4).sum() > 500 and (
        screen[..., 2] - screen[..., 0] > 0.4
    ).sum() > 200
