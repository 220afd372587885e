from dataclasses import replace

import pytest
import torch
from models.tiny_models import allocations
from running import chosen, stopped

import kilnlm
from kilnlm.models.protocol import LanguageModel
from kilnlm.planning.machine import Machine
from kilnlm.planning.rules import hardware, precision
from kilnlm.runs.folder import RunFolder
from kilnlm.runtime import notices


def on_a_mac(monkeypatch, *trials):
    """The rule sees a Mac whose trials have these results, one after another. The run stays on the CPU."""
    results, choose = iter(trials), precision.choose_precision

    def choose_for_a_mac(draft, machine, *rest):
        choose(draft, replace(machine, device=torch.device("mps"), device_type="mps"), *rest)

    monkeypatch.setattr(precision, "speedups", lambda *_: dict(next(results)))
    monkeypatch.setattr(precision, "choose_precision", choose_for_a_mac)


@pytest.mark.parametrize(
    ("gains", "expected"),
    [
        ({}, "fp32"),
        ({"bf16": 1.05, "fp16": 1.1}, "fp32"),
        ({"bf16": 1.4, "fp16": 1.5}, "bf16"),
        ({"bf16": 0.8, "fp16": 1.3}, "fp16"),
        ({"bf16": 1.2, "fp16": 1.8}, "fp16"),
    ],
)
def test_a_mac_takes_a_narrower_format_only_for_a_clear_gain(monkeypatch, gains, expected):
    on_a_mac(monkeypatch, gains)
    assert chosen("apex-350m", gpu="H100", **{"train.precision": "auto"})["train.precision"] == expected


def test_a_pretrained_model_is_not_put_in_fp16_for_speed(monkeypatch, trained, corpus):
    on_a_mac(monkeypatch, {"fp16": 2})
    keys = {"model.init_from": str(trained), "data": str(corpus), "train.steps": 2}
    assert chosen(gpu="H100", **keys)["train.precision"] == "fp32"


def test_a_resume_keeps_the_precision_that_the_trial_chose(tiny, monkeypatch):
    on_a_mac(monkeypatch, {"bf16": 2}, {"bf16": 1})
    stopped(tiny, 1)
    stopped(tiny | {"train.micro_batch_size": 3}, 2)  # this opens the other hardware keys
    assert RunFolder(tiny["out"]).config().train.precision == "bf16"


@pytest.mark.parametrize(("slow", "expected"), [("fp32", "bf16"), ("bf16", "fp32")])
def test_a_cpu_with_bf16_instructions_takes_what_a_real_layer_is_faster_in(tiny, monkeypatch, slow, expected):
    def seconds_by_dtype(step):
        with allocations() as made:
            step()
        ran_in = "bf16" if any(dtype == torch.bfloat16 for _, dtype, _ in made) else "fp32"
        return 1 + (ran_in == slow)

    monkeypatch.setattr("kilnlm.runtime.system.host.has_fast_bf16", lambda: True)
    monkeypatch.setattr(precision, "seconds_per_call", seconds_by_dtype)
    monkeypatch.setattr(precision, "_MIN_CPU_BF16_WIDTH", 32)
    monkeypatch.setattr(precision, "_TRIAL_TOKENS", 32)
    assert RunFolder(kilnlm.train(tiny | {"train.steps": 1}).out).config().train.precision == expected


def test_bf16_on_a_gpu_that_only_emulates_it_gets_a_warning(capsys):
    kilnlm.plan("arc-100m", gpu="T4", **{"train.precision": "bf16"})
    assert "T4 is slow at bf16. train.precision fp16 would be faster" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("chip", "version", "is_warned"),
    [("M2 Max", "2.13.0", True), ("M3", "2.13.0", False), ("M1", "2.14.1", False)],
)
def test_a_mac_whose_long_sums_can_be_wrong_is_named(monkeypatch, chip, version, is_warned):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    mac = replace(Machine.with_gpus("H100", 1), device_type="mps", device_name=f"Apple {chip} GPU")
    model = LanguageModel()
    for vocab_size in (32_000, 50_257):
        model.vocab_size = vocab_size
        hardware._warn_of_wrong_matmuls(mac, model)
    assert ["50,257" in notice.text for notice in notices.collected()] == [True] * is_warned
