"""A user's own optimizer and schedule."""

import pytest
import torch
from running import in_ranks, losses, rows, same_weights, weights

import kilnlm
from kilnlm import UserError


class OddState(torch.optim.Optimizer):
    """State of every kind that torch's own loading would change, and a counter in its group."""

    def __init__(self, parameters, lr=0.01):
        super().__init__(parameters, {"lr": lr, "steps": 0})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            group["steps"] += 1
            for parameter in group["params"]:
                state = self.state[parameter]
                if not state:
                    state |= {
                        "moments": [torch.zeros_like(parameter, dtype=torch.bfloat16)],
                        "kind": ("sign", 2),
                    }
                state["moments"][0].lerp_(parameter.grad.bfloat16(), 0.3)
                state["count"] = state.get("count", torch.tensor(2**24)) + 1
                assert state["kind"] == ("sign", 2) and state["count"] - 2**24 == group["steps"]
                parameter.sub_(state["moments"][0].sign(), alpha=group["lr"] / group["steps"])


def adamw(model, lr=0.003):
    roles, named = model.roles(), list(model.named_parameters())
    groups = [
        {
            "params": [weight for name, weight in named if (roles[name] != "other") == decays],
            "weight_decay": 0.1 * decays,
        }
        for decays in (True, False)
    ]
    return torch.optim.AdamW(groups, lr, betas=(0.9, 0.95))


def linear(step, progress):
    return 1 - progress


def test_torchs_adamw_and_a_linear_function_train_as_the_built_in_ones(tiny, tmp_path):
    own = kilnlm.train(tiny, optimizer=adamw, schedule=linear)
    optim = {"name": "adamw", "lr": 0.003, "schedule": "linear", "warmup_steps": 0}
    built_in = kilnlm.train(tiny, optim=optim, out=str(tmp_path / "built-in"))
    assert [row["lr"] for row in own.history] == pytest.approx([row["lr"] for row in built_in.history])
    torch.testing.assert_close(weights(own.out), weights(built_in.out), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "arguments",
    [
        {"optimizer": adamw, "optim": {"average": 0.2}},
        {"optimizer": lambda model: OddState(model.parameters())},
        {"optimizer": lambda model: torch.optim.SGD(model.parameters(), 0.1)},
        {"schedule": lambda step, progress: 1 / (1 + step % 3)},
    ],
    ids=["AdamW with an EMA", "odd state", "no state", "a schedule for Muon"],
)
def test_a_resume_is_exact(tiny, tmp_path, arguments):
    whole = kilnlm.train(tiny | {"out": str(tmp_path / "whole")}, **arguments)
    for step in (3, 7):
        with pytest.raises(kilnlm.Stopped):
            kilnlm.train(tiny | {"train.stop_at_step": step}, **arguments)
    resumed = kilnlm.resume(tiny["out"], **arguments)
    assert losses(resumed.out) == losses(whole.out) and same_weights(resumed.out, whole.out)
    assert losses(whole.out)[-1] < losses(whole.out)[0]


def test_a_resume_refuses_other_functions_or_none_and_loses_nothing(tiny, tmp_path):
    with pytest.raises(kilnlm.Stopped):
        kilnlm.train(tiny | {"train.stop_at_step": 6}, optimizer=adamw, schedule=linear)
    others = {
        "takes its optimizer from Python": {"schedule": linear},
        "takes its schedule from Python": {"optimizer": adamw},
        "lr was 0.003 and is now 0.1": {"optimizer": lambda model: adamw(model, 0.1), "schedule": linear},
        "was AdamW .* and is now OddState": {
            "optimizer": lambda model: OddState(model.parameters()),
            "schedule": linear,
        },
        "The schedule gives 1 at step 1": {"optimizer": adamw, "schedule": lambda step, progress: 1},
    }
    for message, arguments in others.items():
        with pytest.raises(UserError, match=message):
            kilnlm.resume(tiny["out"], **arguments)
    cooled = kilnlm.train(branch_from=tiny["out"], out=str(tmp_path / "cooled"), optimizer=adamw)
    assert cooled.history[0]["lr"] == pytest.approx(rows(f"{tiny['out']}/metrics.jsonl")[-1]["lr"])
    assert kilnlm.resume(tiny["out"], optimizer=adamw, schedule=linear).metrics["step"] == 12


def test_a_finished_run_is_not_taken_for_that_of_other_functions(tiny):
    tiny |= {"train.steps": 2}
    first = kilnlm.train(tiny, optimizer=adamw, schedule=linear)
    assert kilnlm.train(tiny, optimizer=adamw, schedule=linear) == first
    with pytest.raises(UserError, match=r"lr was 0\.003 and is now 0\.1"):
        kilnlm.train(tiny, optimizer=lambda model: adamw(model, 0.1), schedule=linear)
    with pytest.raises(UserError, match="The schedule gives 1 at step 1"):
        kilnlm.train(tiny, optimizer=adamw, schedule=lambda step, progress: 1)
    with pytest.raises(UserError, match="To train on") as refusal:
        kilnlm.train(tiny | {"train.steps": 5}, optimizer=adamw, schedule=linear)
    call = str(refusal.value).splitlines()[-1]
    assert eval(call, {"kilnlm": kilnlm, "optimizer": adamw, "schedule": linear}).metrics["step"] == 5


def with_scheduler(model):
    return torch.optim.lr_scheduler.LambdaLR(adamw(model), lambda step: step / 10).optimizer


def unsaveable(model):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    optimizer.state[next(model.parameters())]["seen"] = set()
    return optimizer


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"optimizer": "adamw"}, "The key optim.name chooses"),
        ({"optimizer": torch.optim.AdamW}, r"a function of \(model\)"),
        ({"optimizer": with_scheduler}, "nothing would step"),
        ({"schedule": lambda step, progress: None}, "gives None at step 0"),
        ({"optimizer": lambda model: None}, "should return a torch.optim.Optimizer"),
        ({"optimizer": lambda model: torch.optim.SGD(model.lm_head.parameters(), 1)}, "would never learn"),
        ({"optimizer": unsaveable}, r"holds a set \(state/0/seen\)"),
        ({"optimizer": adamw, "optim": {"name": "muon"}}, "Give only one"),
        ({"schedule": lambda step: 1}, r"a function of \(step, progress\)"),
        ({"schedule": lambda step, progress: 0.5 - progress}, "a factor of 0 or more"),
        ({"optim": {"name": "custom"}}, "takes its optimizer from Python"),
    ],
)
def test_mistakes(tiny, arguments, message):
    with pytest.raises(UserError, match=message):
        kilnlm.train(tiny, **arguments)


def test_keys_that_a_function_replaces_are_pointed_out(tiny, capsys):
    kilnlm.train(tiny | {"optim.lr": 0.5, "optim.warmup_steps": 3}, optimizer=adamw, schedule=linear)
    said = capsys.readouterr().err
    assert "optim.lr has no effect" in said and "optim.warmup_steps has no effect" in said


def test_on_two_ranks_with_a_stop_from_one_and_experts_under_muon(tiny, tmp_path):
    moe = {
        "model.arch": "hf",
        "model.model_type": "mixtral",
        "model.num_local_experts": 3,
        "model.intermediate_size": 16,
    }
    moe |= {"model.router_aux_loss_coef": 0, "train.steps": 3, "log.sample_tokens": 1}
    jobs = []
    for parallel in ("ddp", "fsdp"):
        keys = tiny | {"train.parallel": parallel, "out": str(tmp_path / parallel)}
        jobs += [
            keys | {"train.stop_at_step": 4},
            keys,
            keys | moe | {"out": str(tmp_path / f"moe-{parallel}")},
        ]
    in_ranks(2, jobs, tmp_path / "jobs", script="training/extensions/extended_rank.py")
    alone = kilnlm.train(tiny, optimizer=adamw, schedule=linear)
    moe_alone = kilnlm.train(tiny | moe | {"out": str(tmp_path / "moe")})
    for parallel in ("ddp", "fsdp"):
        assert losses(tmp_path / parallel) == pytest.approx(losses(alone.out)[:9], abs=1e-4)
        torch.testing.assert_close(
            weights(tmp_path / f"moe-{parallel}"), weights(moe_alone.out), atol=2e-3, rtol=0
        )
        load = rows(tmp_path / f"moe-{parallel}/metrics.jsonl")[0]["expert_load"]
        torch.testing.assert_close(load, moe_alone.history[0]["expert_load"], atol=1e-4, rtol=0)
