import json

import pytest
import torch
from running import events, losses, rows, same_weights, saved_steps

import kilnlm
from kilnlm import UserError
from kilnlm.runs.checkpoints import Checkpoint


class Recorder(kilnlm.Callback):
    def __init__(self):
        self.calls = []

    def on_step(self, run):
        self.calls.append(("step", run.step))
        assert not run.model.training and not torch.is_grad_enabled()

    def on_evaluation(self, run):
        self.calls.append(("evaluation", run.step))
        run.log(doubled=2 * run.metrics["val_loss"])

    def on_checkpoint(self, run):
        self.calls.append(("checkpoint", run.step))
        assert Checkpoint(run.checkpoint).find_damage() is None
        run.log({"checkpoint/files": len(list(run.checkpoint.iterdir()))})

    def on_end(self, run):
        self.calls.append(("end", run.step))
        run.log(last=torch.tensor(1.5))


class SumOfLosses(kilnlm.Callback):
    def __init__(self, stop_above=float("inf")):
        self.total, self.stop_above = 0.0, stop_above

    def on_step(self, run):
        self.total += run.metrics["loss"]
        run.log(total=self.total)
        if self.total > self.stop_above:
            run.stop()

    def state_dict(self):
        return {"total": self.total}

    def load_state_dict(self, state):
        self.total = state["total"]


def at(event, step, action):
    def method(self, run):
        if run.step == step:
            action(run)

    return type("At", (kilnlm.Callback,), {event: method})()


def test_each_event_comes_in_order_and_logs_into_its_steps_one_row(tiny, tmp_path):
    keys = tiny | {"train.steps": 5, "eval.every": 2, "checkpoint.every": 3, "log.every": 100}
    keys |= {"checkpoint.keep_best": False, "optim.schedule": "linear"}
    recorder = Recorder()
    run = kilnlm.train(keys, callbacks=recorder)
    assert [call for call in recorder.calls if call[0] != "step"] == [
        *[("evaluation", 2), ("checkpoint", 3), ("evaluation", 4)],
        *[("evaluation", 5), ("checkpoint", 5), ("end", 5)],
    ]
    assert [step for kind, step in recorder.calls if kind == "step"] == [1, 2, 3, 4, 5]
    assert run.history == rows(run.out / "metrics.jsonl")
    added = [
        (row["step"], sorted(row.keys() & {"doubled", "checkpoint/files", "last"})) for row in run.history
    ]
    assert added == [
        (2, ["doubled"]),
        (3, ["checkpoint/files"]),
        (4, ["doubled"]),
        (5, ["checkpoint/files", "doubled", "last"]),
    ]
    assert run.metrics["doubled"] == 2 * run.metrics["val_loss"] and run.metrics["last"] == 1.5
    assert same_weights(run.out, kilnlm.train(keys | {"out": str(tmp_path / "plain")}).out)


@pytest.mark.parametrize(("event", "last_step"), [("on_step", 4), ("on_evaluation", 4), ("on_checkpoint", 5)])
def test_a_stop_ends_the_run_with_that_steps_model(tiny, event, last_step):
    keys = tiny | {"eval.every": 4, "checkpoint.every": 4}
    run = kilnlm.train(keys, callbacks=[at(event, 4, kilnlm.RunContext.stop)])
    assert run.metrics["step"] == last_step == saved_steps(run.out)[-1] and run.metrics["val_loss"] > 0
    assert events(run.out, "export")[0]["step"] == last_step
    assert kilnlm.status(run.out)["runs"][0]["state"] == "finished"
    assert kilnlm.train(keys).history == run.history


def test_a_branch_cools_an_early_stopped_run_down_from_its_rate(tiny, tmp_path, capsys):
    keys = tiny | {"optim.schedule": "linear", "optim.warmup_steps": 0}
    origin = kilnlm.train(keys, callbacks=[at("on_step", 3, kilnlm.RunContext.stop)])
    branch = kilnlm.train(branch_from=str(origin.out), out=str(tmp_path / "cooled"), log={"every": 1})
    assert branch.history[0]["lr"] == pytest.approx(origin.metrics["lr"], rel=0.15)
    assert "jumps back up" not in capsys.readouterr().err


def test_a_resume_restores_a_callbacks_state(tiny, tmp_path):
    whole = kilnlm.train(tiny | {"out": str(tmp_path / "whole")}, callbacks=[SumOfLosses(25), SumOfLosses()])
    crash = at("on_step", 5, lambda run: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        kilnlm.train(tiny | {"checkpoint.every": 3}, callbacks=[SumOfLosses(25), SumOfLosses(), crash])
    (status,) = kilnlm.status(tiny["out"])["runs"]
    assert (status["state"], status["detail"]) == ("failed", "division by zero")
    resumed = kilnlm.resume(tiny["out"], callbacks=[SumOfLosses(25), SumOfLosses()])
    assert 5 < resumed.metrics["step"] < 12 and same_weights(whole.out, resumed.out)
    assert [row["total"] for row in resumed.history] == [row["total"] for row in whole.history]
    assert "goes on without" in json.dumps(json.loads((resumed.out / "run.json").read_text())["notices"])


def test_an_end_that_failed_is_called_again_and_one_that_passed_is_not(tiny):
    with pytest.raises(ZeroDivisionError):
        kilnlm.train(tiny, callbacks=at("on_end", 12, lambda run: 1 / 0))
    run = kilnlm.train(tiny, callbacks=at("on_end", 12, lambda run: run.log(seen=run.metrics["val_loss"])))
    assert run.metrics["seen"] == run.metrics["val_loss"] and len(run.history) == 12
    assert kilnlm.train(tiny, callbacks=at("on_end", 12, lambda run: 1 / 0)) == run


def test_a_rollback_takes_a_callbacks_state_back_too(tiny):
    class Ruins(kilnlm.Callback):
        has_struck = False

        def on_step(self, run):
            if run.step == 1 and not self.has_struck:
                self.has_struck = True
                run.model.lm_head.weight.fill_(torch.nan)

    run = kilnlm.train(tiny | {"guard.patience": 2}, callbacks=[SumOfLosses(), Ruins()])
    assert len(events(run.out, "rollback")) == 1
    assert run.metrics["total"] == pytest.approx(sum(losses(run.out)))


def test_a_callbacks_backward_pass_changes_no_step(tiny, tmp_path):
    def backward(run):
        with torch.enable_grad():
            ids = torch.zeros(1, 8, dtype=torch.long)
            run.model(ids, targets=ids).loss.backward()

    run = kilnlm.train(tiny, callbacks=[at("on_step", 2, backward)])
    assert same_weights(run.out, kilnlm.train(tiny | {"out": str(tmp_path / "plain")}).out)


class Misnamed(kilnlm.Callback):
    def on_step_end(self, run):
        pass


class Unsaveable(kilnlm.Callback):
    def state_dict(self):
        return {"tensor": torch.ones(1)}


class KeyedBySteps(kilnlm.Callback):
    def state_dict(self):
        return {"losses": [{1: 0.5}]}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"callbacks": [Misnamed()]}, "on_step_end would never be called. Did you mean on_step"),
        ({"callbacks": [KeyedBySteps()]}, "the key 1 would come back as a string"),
        (
            {"callbacks": [at("on_step", 1, lambda run: run.model.requires_grad_(False))]},
            "frozen or unfrozen",
        ),
        ({"callbacks": [Recorder]}, "Give instances"),
        ({"callbacks": [Unsaveable()]}, r"Unsaveable.state_dict\(\) cannot be saved"),
        ({"callbacks": [at("on_step", 1, lambda run: run.log(loss=0))]}, "a name that kilnlm uses"),
        ({"callbacks": [at("on_step", 1, lambda run: run.log(x=torch.ones(2)))]}, "Give one number"),
        ({"callbacks": [Recorder()], "devices": 2}, "torchrun --nproc-per-node 2"),
    ],
)
def test_mistakes(tiny, arguments, message):
    with pytest.raises(UserError, match=message):
        kilnlm.train(tiny, **arguments)


def test_quiet_leaves_warnings_alone_and_ends_with_the_call(tiny, tmp_path, capsys):
    kilnlm.train(tiny, quiet=True)
    assert tuple(capsys.readouterr()) == ("", "")
    kilnlm.train(tiny | {"optim.lr": 1e-9, "out": str(tmp_path / "idle")}, quiet=True)
    assert [line[:8] for line in capsys.readouterr().err.splitlines()] == ["Warning:"]
    kilnlm.train(tiny)
    assert "finished" in capsys.readouterr().err
