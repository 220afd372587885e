import math
import random
import resource
import time
from pathlib import Path

import pytest
from faulty import faulty_keys
from running import (
    command,
    events,
    losses,
    options,
    rows,
    same_weights,
    saved_steps,
    started,
    stopped,
    wait_for_step,
)
from safetensors.torch import load_file

import kilnlm
from kilnlm import KilnError
from kilnlm.runs.folder import RunFolder


def assert_all_finite(run):
    files = list(Path(run).rglob("*.safetensors"))
    assert files and all(tensor.isfinite().all() for file in files for tensor in load_file(file).values())


def test_kills_at_random_moments_lose_nothing(tiny, tmp_path):
    keys, rng = tiny | {"train.steps": 60, "checkpoint.every": 2}, random.Random(0)
    whole = kilnlm.train(keys | {"out": str(tmp_path / "whole")})
    for step in (7, 30, 60):  # the last one falls in the final save or the export
        with started("train", *options(keys)) as process:
            wait_for_step(keys["out"], step, process)
            time.sleep(rng.random() / 100)
            process.kill()
    run = kilnlm.train(keys)
    assert same_weights(run.out, whole.out) and losses(run.out) == losses(whole.out)
    assert not list(run.out.rglob("*.unfinished"))


def test_a_full_disk_is_a_clear_error_and_earlier_checkpoints_stay(tiny, tmp_path):
    keys = tiny | {"checkpoint.every": 4, "checkpoint.keep": 1}
    whole = kilnlm.train(keys | {"out": str(tmp_path / "whole")})
    stopped(keys, 4)
    before = saved_steps(keys["out"])
    done = command(
        "resume", keys["out"], preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (60_000, 60_000))
    )
    assert (
        done.returncode == 1
        and "Earlier checkpoints are whole" in done.stderr
        and "Traceback" not in done.stderr
    )
    assert saved_steps(keys["out"]) == before
    assert same_weights(kilnlm.train(keys).out, whole.out)


@pytest.mark.parametrize("fault", ["nan loss", "nan gradient"])
def test_a_step_that_is_not_finite_is_skipped_and_logged(tmp_path, fault):
    run = kilnlm.train(faulty_keys(tmp_path, fault))
    (skip,) = events(run.out, "skip")
    row = rows(run.out / "metrics.jsonl")[skip["step"] - 1]
    assert row["grad_norm"] is None and (row["loss"] is None) == (fault == "nan loss")
    assert not events(run.out, "rollback")
    assert_all_finite(run.out)


@pytest.mark.parametrize("fault", ["spike", "nan weights"])
def test_lasting_trouble_is_rolled_back_and_a_resume_decides_alike(tmp_path, fault):
    keys = faulty_keys(tmp_path, fault, **{"guard.patience": 4, "train.steps": 34, "checkpoint.keep": "all"})
    run = kilnlm.train(keys)
    (rollback,) = events(run.out, "rollback")
    assert any(text.startswith("!!! ") for text in rollback["texts"])
    log = rows(run.out / "metrics.jsonl")
    assert [row["step"] for row in log] == list(range(1, 35))
    assert max(row["loss"] for row in log) < math.log(257) + 1
    assert_all_finite(run.out)

    again = keys | {"out": str(tmp_path / "again")}
    stopped(again, rollback["step"] - 1 if fault == "spike" else 3)
    stopped(again, 30)
    assert same_weights(kilnlm.train(again).out, run.out)


def test_trouble_that_rollbacks_cannot_pass_ends_with_advice(tmp_path):
    keys = faulty_keys(tmp_path, "always nan", **{"guard.patience": 2, "train.micro_batch_size": 6})
    with pytest.raises(KilnError, match=r"3 rollbacks did not help.*--optim\.lr"):
        kilnlm.train(keys)
    assert "did not get it past" in Path(keys["out"], "report.html").read_text()


def test_harder_data_is_no_reason_to_roll_back(tiny, corpus, tmp_path):
    rng = random.Random(0)
    noise = "".join(f'{{"text": "{"".join(rng.choices("QWERTYUIOPASDFGHJKL", k=90))}"}}\n' for _ in range(60))
    (tmp_path / "both.jsonl").write_text(corpus.read_text() + noise)
    keys = {
        "data.stream": True,
        "data.shuffle_window": 200,
        "data.val_fraction": 0,
        "train.steps": 125,
        "guard.patience": 3,
    }
    run = kilnlm.train(tiny | keys | {"data": str(tmp_path / "both.jsonl")})
    assert max(losses(run.out)[80:]) > min(losses(run.out)) + 3
    assert not events(run.out, "rollback")


@pytest.mark.parametrize(
    "file", ["weights-00000.safetensors", "optimizer-00000.safetensors", "state.json", "manifest.json"]
)
@pytest.mark.parametrize("harm", ["cut", "flip"])
def test_a_damaged_checkpoint_is_passed_over(tiny, tmp_path, file, harm, capsys):
    keys = tiny | {"checkpoint.every": 4, "eval.every": 6, "checkpoint.keep_best": False}
    whole = kilnlm.train(keys | {"out": str(tmp_path / "whole")})
    stopped(keys, 8)
    path = Path(keys["out"], "checkpoints/step-00000008", file)
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content if harm == "flip" else content[: len(content) // 2])
    run = kilnlm.train(keys)
    assert "step-00000008 is damaged" in capsys.readouterr().err
    assert rows(run.out / "samples.jsonl") == rows(whole.out / "samples.jsonl")
    assert same_weights(run.out, whole.out) and losses(run.out) == losses(whole.out)


def test_each_further_rollback_goes_back_one_more_checkpoint(tmp_path):
    keys = faulty_keys(tmp_path, "spike", **{"guard.patience": 2, "checkpoint.keep": "all"})
    stopped(keys, 12)
    run = RunFolder(keys["out"])
    run.log_event("rollback", 13, to_step=12, to_position=72)  # an earlier attempt, which skipped nothing
    kilnlm.train(keys)
    assert [event["to_step"] for event in events(run.path, "rollback")] == [12, 8]
