import json
import os
import shutil
from pathlib import Path

import pytest
from running import options, started, stopped, wait_for_step

import kilnlm
from kilnlm.cli.main import run
from kilnlm.reporting import run_status


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


def test_a_live_run_is_running_and_a_killed_one_is_not(tiny, tmp_path):
    with started("train", *options(tiny | {"train.steps": 100_000})) as process:
        try:
            wait_for_step(tiny["out"], 30, process)
            (live,) = kilnlm.status(tmp_path)["runs"]
        finally:
            process.kill()
    assert live["state"] == "running" and live["progress"] == live["step"] / 100_000 > 0
    assert live["seconds_left"] > 50 and live["loss"] > 0
    before = snapshot(tmp_path)
    (killed,) = kilnlm.status(tmp_path)["runs"]
    assert (killed["state"], killed["detail"]) == ("stopped", "killed or interrupted") and snapshot(
        tmp_path
    ) == before


def test_every_run_below_a_folder(tiny, trained, tmp_path, capsys):
    stopped(tiny | {"out": str(tmp_path / "a/deep/stopped"), "log.every": 2}, 5)
    (tmp_path / "linked").symlink_to(trained)
    damaged = shutil.copytree(tmp_path / "a/deep/stopped", tmp_path / "damaged\x1b")
    (damaged / "config.yaml").write_text("[")
    with pytest.raises(kilnlm.KilnError):
        kilnlm.train(
            tiny | {"optim.name": "adamw", "optim.lr": 1e18, "guard.rollbacks": 0, "guard.patience": 1}
        )
    with pytest.raises(kilnlm.UserError):
        kilnlm.train(tiny | {"out": str(tmp_path / "a/deep/stopped"), "seed": 1})
    capsys.readouterr()

    assert run(["status", str(tmp_path), "--json"]) == 0
    found = {Path(one["path"]).name: one for one in json.loads(capsys.readouterr().out)["runs"]}
    states = {name: one["state"] for name, one in found.items()}
    assert states == {"stopped": "stopped", "linked": "finished", "damaged\x1b": "failed", "run": "failed"}
    assert (found["stopped"]["step"], found["stopped"]["steps"], found["stopped"]["val_loss"]) == (
        5,
        12,
        None,
    )
    assert (
        found["linked"]["val_loss"]
        == json.loads((trained / "results.json").read_text())["metrics"]["val_loss"]
    )
    run(["status", str(tmp_path)])
    table = capsys.readouterr().out
    assert "5/12" in table and "42%" in table and "\x1b" not in table
    assert "run failed: At step 2 the loss is not finite" in table


def test_the_time_left_follows_the_latest_speed_and_a_budgets_plan(run_with_logs):
    folder = run_with_logs(lambda step: {"seconds": max(step, 3 * step - 60)}, steps=60)
    assert kilnlm.status(folder)["runs"][0]["seconds_left"] == 20 * 3
    config = folder / "config.yaml"
    config.write_text(config.read_text() + "budget: 5m\n")
    (folder / "events.jsonl").write_text('{"event": "replan", "step": 9, "steps": 120}\n')
    (status,) = kilnlm.status(folder)["runs"]
    assert (status["progress"], status["seconds_left"]) == (0.5, 180)


def test_without_flock_a_silent_run_is_not_running(run_with_logs, monkeypatch):
    folder = run_with_logs()
    monkeypatch.setattr(run_status, "is_locked", lambda path: None)
    assert kilnlm.status(folder)["runs"][0]["state"] == "running"
    for path in folder.iterdir():
        os.utime(path, (0, 0))
    assert kilnlm.status(folder)["runs"][0]["state"] == "stopped"
