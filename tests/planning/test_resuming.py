import shutil
from pathlib import Path

import pytest
from running import losses, stopped, write_corpus

import kilnlm
from kilnlm import UserError
from kilnlm.runs.folder import RunFolder


def test_another_run_is_refused_and_the_folder_is_untouched(tiny, corpus, tmp_path):
    keys = tiny | {"data": shutil.copy(corpus, tmp_path / "data.jsonl")}
    stopped(keys, 5)
    before = {path: path.read_bytes() for path in Path(keys["out"]).rglob("*.*") if path.name != ".lock"}
    for change, message in (
        ({"optim.lr": 0.5}, r"optim\.lr was .* and is now 0\.5"),
        ({"seed": 3}, "seed was 0 and is now 3"),
        ({"train.steps": 99}, r"train\.steps was 12"),
        ({"tokenizer": "byt5"}, r"tokenizer \(byt5\) has changed"),
    ):
        with pytest.raises(UserError, match=message):
            kilnlm.train(keys | change)
    write_corpus(keys["data"], seed=1)
    with pytest.raises(UserError, match="training source 1 has changed"):
        kilnlm.train(keys)
    assert before == {path: path.read_bytes() for path in before}


def test_free_and_hardware_keys_may_change(tiny, tmp_path):
    whole = kilnlm.train(tiny | {"out": str(tmp_path / "whole")})
    stopped(tiny, 5)
    run = kilnlm.resume(
        tiny["out"], train={"micro_batch_size": 4, "recompute": True}, checkpoint={"every": 2}
    )
    assert losses(run.out) == pytest.approx(losses(whole.out), abs=1e-4)


def test_a_hardware_flag_that_is_left_out_is_chosen_again(tiny):
    stopped(tiny | {"train.precision": "fp16"}, 5)
    assert RunFolder(kilnlm.train(tiny).out).config().train.precision == "fp32"
