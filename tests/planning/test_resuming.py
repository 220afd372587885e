import shutil
from pathlib import Path

import pytest
from running import losses, saved_steps, stopped, write_corpus

import kilnlm
from kilnlm import UserError
from kilnlm.runs.folder import RunFolder
from kilnlm.training.engine import Engine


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


def test_free_and_hardware_keys_may_change(tiny, tmp_path, monkeypatch):
    whole = kilnlm.train(tiny | {"out": str(tmp_path / "whole")})
    stopped(tiny, 5)
    block_calls, forward_backward = [], Engine.forward_backward

    def counting(engine, micro_batches, *arguments, **options):
        """Activation checkpointing runs each block a second time, in the backward pass."""
        calls = []
        with engine.model.blocks()[0].input_layernorm.register_forward_pre_hook(lambda *_: calls.append(1)):
            result = forward_backward(engine, micro_batches, *arguments, **options)
        block_calls.append((len(micro_batches), len(calls)))
        return result

    monkeypatch.setattr(Engine, "forward_backward", counting)
    changes = {"train": {"micro_batch_size": 4, "recompute": True}, "checkpoint": {"every": 3, "keep": "all"}}
    run = kilnlm.resume(tiny["out"], **changes)
    assert block_calls == [(2, 4)] * 7
    assert {6, 9} <= set(saved_steps(run.out)) - set(saved_steps(whole.out))
    assert losses(run.out) == pytest.approx(losses(whole.out), abs=1e-4)


def test_hardware_keys_are_chosen_again_on_other_hardware_alone(tiny, monkeypatch):
    stopped(tiny, 3)
    monkeypatch.setattr("kilnlm.planning.rules.hardware._MAX_MICRO_BATCH_TOKENS", {"cpu": 64})
    stopped(tiny, 6)
    assert RunFolder(tiny["out"]).config().train.micro_batch_size == 6
    monkeypatch.setattr("kilnlm.runtime.devices.device_name", lambda device: "another processor")
    assert RunFolder(kilnlm.train(tiny).out).config().train.micro_batch_size == 2


def test_leaving_out_the_validation_data_is_another_run(tiny, corpus):
    stopped(tiny | {"val": str(corpus)}, 3)
    with pytest.raises(UserError, match="validation source 1 is gone"):
        kilnlm.train(tiny)


def test_a_hardware_flag_that_is_left_out_is_chosen_again(tiny):
    stopped(tiny | {"train.precision": "fp16"}, 5)
    assert RunFolder(kilnlm.train(tiny).out).config().train.precision == "fp32"


def test_a_precision_given_as_auto_is_chosen_again(tiny, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("kilnlm.planning.rules.precision._MIN_CPU_BF16_WIDTH", 0)
        patch.setattr("kilnlm.runtime.devices.fast_precision", lambda device: "bf16")
        stopped(tiny, 1)
    stopped(tiny | {"train.precision": "auto"}, 2)
    assert RunFolder(tiny["out"]).config().train.precision == "fp32"
