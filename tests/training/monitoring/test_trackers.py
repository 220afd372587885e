from pathlib import Path

import pytest
from running import command, losses, options, stopped

import kilnlm


def test_tensorboard_has_each_step_once_across_a_resume(tiny):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    keys = tiny | {"log.trackers": ["tensorboard"], "checkpoint.every": 4}
    stopped(keys, 7)
    (
        Path(keys["out"]) / "checkpoints/step-00000007/manifest.json"
    ).unlink()  # so that steps 5 to 7 come again
    run = kilnlm.train(keys)
    logged = EventAccumulator(str(run.out / "tensorboard")).Reload().Scalars("loss")
    assert [point.step for point in logged] == list(range(1, 13))
    assert [point.value for point in logged] == pytest.approx(losses(run.out))


def test_wandb_keeps_one_run_across_a_resume(tiny):
    keys = tiny | {"log.trackers": "wandb"}
    env = {"WANDB_PROJECT": "a-project", "WANDB_RUN_ID": "chosen1"}
    assert command("train", *options(keys), "--train.stop_at_step", 5, env=env).returncode == 75
    done = command("resume", keys["out"])
    assert done.returncode == 0 and "failed" not in done.stderr
    files = sorted(Path(keys["out"]).glob("wandb/offline-run-*/*.wandb"))
    assert [file.name for file in files] == ["run-chosen1.wandb"] * 2
    assert b"a-project" in files[0].read_bytes()
    assert str(losses(keys["out"])[-1]).encode() in files[1].read_bytes()


def test_a_trackers_failure_does_not_stop_training(tiny, capsys):
    Path(tiny["out"]).mkdir()
    Path(tiny["out"], "tensorboard").write_text("a file where its folder should be")
    assert kilnlm.train(tiny | {"log.trackers": ["tensorboard"]}).metrics["step"] == 12
    assert "tensorboard failed" in capsys.readouterr().err
