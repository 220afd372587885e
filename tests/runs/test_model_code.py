import shlex
import shutil
from pathlib import Path

import pytest
from running import same_weights, stopped, without_shape

import kilnlm
from kilnlm import UserError
from kilnlm.cli.main import run as command
from kilnlm.training.engine import Engine

EXAMPLE = Path(__file__).parents[2] / "examples/own_model.py"


@pytest.fixture
def code(tmp_path):
    return Path(shutil.copy(EXAMPLE, tmp_path / "mine.py"))


@pytest.fixture
def keys(tiny, code):
    return without_shape(tiny) | {"model.arch": f"{code}:ConvLM", "model.width": 16, "checkpoint.keep": 1}


def edit(code):
    code.write_text(code.read_text() + "\nConvLM.is_edited = True\n")


@pytest.mark.parametrize("trouble", ["edited", "edited, with the copy in the checkpoint alone"])
def test_a_run_goes_on_with_its_old_code_as_advised(keys, code, tmp_path, trouble):
    whole = kilnlm.train(keys | {"out": str(tmp_path / "whole")})
    stopped(keys, 5)
    edit(code)
    if "alone" in trouble:
        shutil.rmtree(Path(keys["out"], "model_code"))
    with pytest.raises(UserError, match=r"mine\.py has changed") as refusal:
        kilnlm.resume(keys["out"])
    advice = str(refusal.value).splitlines()[0].rpartition(": kilnlm ")[2]
    assert command(shlex.split(advice)) == 0
    assert same_weights(keys["out"], whole.out)
    assert Path(keys["out"], "model/mine.py").read_text() == EXAMPLE.read_text()


def test_a_run_that_has_moved_away_from_its_code_uses_its_copy(keys, code, tmp_path):
    whole = kilnlm.train(keys | {"out": str(tmp_path / "whole")})
    stopped(keys, 5)
    code.unlink()
    assert same_weights(kilnlm.resume(Path(keys["out"]).rename(tmp_path / "moved")).out, whole.out)


def test_a_finished_run_is_not_passed_off_as_the_new_codes(keys, code, tmp_path):
    kilnlm.train(keys)
    edit(code)
    with pytest.raises(UserError, match=r"(?s)mine\.py has changed.*--from"):
        kilnlm.train(keys)
    branch = kilnlm.train(keys | {"out": str(tmp_path / "new"), "branch_from": keys["out"]})
    assert kilnlm.load(branch.out, trust_remote_code=True).is_edited


def test_an_edit_during_the_run_does_not_reach_its_model(keys, code, monkeypatch):
    step = Engine.optimizer_step
    monkeypatch.setattr(Engine, "optimizer_step", lambda *arguments: (edit(code), step(*arguments)))
    assert (kilnlm.train(keys).model / "mine.py").read_text() == EXAMPLE.read_text()


def test_a_changed_module_gets_a_warning(keys, code, monkeypatch, capsys):
    module = code.rename(code.with_name("a_module_of_mine.py"))
    monkeypatch.syspath_prepend(module.parent)
    stopped(keys | {"model.arch": "a_module_of_mine:ConvLM"}, 5)
    edit(module)
    kilnlm.resume(keys["out"])
    assert "a_module_of_mine.py has changed" in capsys.readouterr().err
