import socket

import pytest
from running import rows

import kilnlm


@pytest.fixture
def no_network(monkeypatch, tmp_path):
    def refuse(*arguments):
        pytest.fail("the network was asked")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "parameters", "tokens_per_step", "steps"),
    [
        ("apex-350m", 359_842_816, 512 * 256, 152_587),
        ("arc-100m", 124_668_672, 4096 * 48, None),
        ("nanomind", 148_679_424, 4096 * 256, 50_000),
        ("pmnet-copy", 14_791_936, 2048 * 256, 3907),
        ("pmnet-copy-no-memory", 14_791_936, 2048 * 256, 3907),
        ("bit-1b", 1_208_606_722, 512 * 128, 1000),
    ],
)
def test_recipes_are_planned_with_no_data_network_or_storage(
    name, parameters, tokens_per_step, steps, no_network, monkeypatch
):
    monkeypatch.setattr("kilnlm.training.engine.build_model", None)
    plan = kilnlm.plan(name)
    assert (plan["parameters"], plan["tokens_per_step"], plan["steps"]) == (
        parameters,
        tokens_per_step,
        steps,
    )
    assert plan["peak_memory_bytes"] > 16 * parameters


def test_a_plan_describes_the_run_that_follows(tiny):
    keys = tiny | {"train.steps": None, "train.epochs": 5}
    plan, run = kilnlm.plan(keys), kilnlm.train(keys)
    assert plan["parameters"] == sum(parameter.numel() for parameter in kilnlm.load(run.out).parameters())
    assert (plan["steps"], plan["epochs"]) == (
        run.metrics["step"],
        rows(run.out / "metrics.jsonl")[-1]["epochs"],
    )
    assert plan["disk_bytes"] >= sum(path.stat().st_size for path in run.out.rglob("*.safetensors"))
    assert plan["fits"] and not plan["estimate"] and plan["seconds"] > 0
    assert [warning[:28] for warning in plan["warnings"]] == ["The data is repeated for 5 e"]


def test_warnings_say_what_to_change(tiny, no_network):
    assert "too few for" in kilnlm.plan(tiny)["warnings"][0]
    plan = kilnlm.plan("bit-1b", gpu="t4", checkpoint={"every": 1, "keep": "all"}, train={"steps": 10**6})
    assert (
        not plan["fits"]
        and "Shard it over 2 devices" in plan["warnings"][0]
        and "of disk" in plan["warnings"][-1]
    )
    assert kilnlm.plan("bit-1b", gpu="t4", devices=2)["fits"]


def test_a_named_gpu_gives_an_estimate_marked_as_such(no_network):
    one, eight = (kilnlm.plan("apex-350m", gpu="H100", devices=count) for count in (1, 8))
    flops = (6 * 359_842_816 + 12 * 24 * 1024 * 512) * one["tokens"]
    assert one["estimate"] and one["seconds"] == pytest.approx(flops / (0.4 * 989e12), rel=0.05)
    assert eight["seconds"] == pytest.approx(one["seconds"] / 8, rel=0.05)
