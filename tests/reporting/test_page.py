import html
import json
import os
import re
import shutil
import subprocess
import sys

import matplotlib.image
import numpy as np
import pytest
from running import rows, stopped

import kilnlm

HOSTILE = "<script>document.title='ran'</script><img src=x> $\\frac{$ & \x1b[31m"


def read_table(page, name):
    """The text of its cells, without the headings."""
    table = page.partition(f'id="{name}"')[2].partition("</table>")[0]
    cells = [re.findall("<td>(.*?)</td>", row, re.DOTALL) for row in table.split("<tr>")[2:]]
    return [[html.unescape(cell) for cell in row] for row in cells]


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


def test_the_summary_and_the_data_give_the_runs_figures(trained):
    page = (trained / "report.html").read_text()
    last = rows(trained / "metrics.jsonl")[-1]
    (summary,) = read_table(page, "summary")
    assert summary[:3] == ["finished", f"{last['val_bpb']:.3f}", f"{last['val_loss']:.3f}"]
    assert summary[4:6] == ["80", "30.7k"]
    (source,) = json.loads((trained / "run.json").read_text())["data"]["sources"]
    (shown,) = read_table(page, "data")
    assert shown[3:6] == ["200", f"{source['tokens']:,}", f"{source['held_out_tokens']:,}"]


def test_long_logs_are_thinned_and_long_texts_shortened(run_with_logs):
    events = [{"event": "skip", "step": step} for step in range(1, 1001)]
    events += [{"event": "replan", "step": step} for step in (1001, 1002)]
    samples = [{"step": step, "prompt": "\x1b", "text": "x" * 5000} for step in range(101)]
    page = kilnlm.report(run_with_logs(events=events, samples=samples)).read_text()
    steps = [row[0] for row in read_table(page, "events")]
    assert (len(steps), steps[0], steps[-1]) == (200, "1", "1002")
    assert "events.jsonl has 802 more" in page
    assert read_table(page, "samples") == [
        [str(step), "\\x1b", "x" * 2000 + "..."] for step in range(0, 101, 20)
    ]


def test_a_run_that_has_logged_nothing_has_a_report(run_with_logs, drawing):
    page = kilnlm.report(run_with_logs(steps=0, samples=[])).read_text()
    assert page.count("<p>None.</p>") == 2


def test_a_report_that_fails_does_not_fail_the_run(tiny, monkeypatch, capsys):
    monkeypatch.setattr("kilnlm.reporting.page.draw_curves", lambda histories: 1 / 0)
    assert kilnlm.train(tiny | {"train.steps": 1}).model.is_dir()
    assert "The report was not written (division by zero)" in capsys.readouterr().err


def test_a_report_does_not_import_torch(trained, tmp_path):
    code = "import sys, kilnlm; kilnlm.report(sys.argv[1], to=sys.argv[2]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, trained, tmp_path / "page.html"], check=True)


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
    source = page.read_text()
    assert "<script" not in source and "<b>" not in source and "\x1b" not in source
    assert "default-src 'none'" in source
    assert read_table(source, "summary")[1][0] == "tokenizer=bytes seq_len=32 steps=12"
    assert str(crashed) in html.unescape(source)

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


def test_a_comparison_uses_each_id_once(trained, run_with_logs, tmp_path):
    page = kilnlm.report(trained, run_with_logs(), to=tmp_path / "both.html").read_text()
    ids = re.findall(r' id="(.*?)"', page)
    assert len(ids) == len(set(ids)) >= 7


def test_the_page_and_the_picture_name_their_maker(trained):
    assert '<meta name="generator" content="kilnlm">' in (trained / "report.html").read_text()[:200]
    assert b"Software\0kilnlm" in (trained / "report.png").read_bytes()[:200]
