import shutil
from pathlib import Path

import pytest
from running import losses, same_weights, stopped, without_shape

import kilnlm
from kilnlm import UserError


def test_the_example_of_an_own_model(tiny, corpus, tmp_path):
    example = Path(__file__).parents[2] / "examples/own_model.py"
    assert len(example.read_text().splitlines()) < 60
    source = shutil.copy(example, tmp_path)
    keys = without_shape(tiny) | {"model.arch": f"{source}:ConvLM", "model.width": 32, "train.steps": 60}
    with pytest.raises(UserError, match=r"Did you mean model\.depth"):
        kilnlm.train(keys | {"model.dept": 2})
    stopped(keys, 30)
    run = kilnlm.resume(keys["out"])
    assert same_weights(run.out, kilnlm.train(keys | {"out": str(tmp_path / "whole")}).out)
    Path(source).unlink()
    with pytest.raises(UserError, match="trust-remote-code"):
        kilnlm.load(run.out)
    assert kilnlm.evaluate(run.out, corpus, trust_remote_code=True)["loss"] < losses(run.out)[0] / 4
    assert kilnlm.generate(run.out, "a dog lik", temperature=0, trust_remote_code=True).startswith(
        "a dog likes "
    )
