from pathlib import Path

import pytest

import kilnlm


def test_a_model_that_cannot_fit_is_planned_but_never_built(tiny, monkeypatch):
    monkeypatch.setattr("kilnlm.training.engine.build_model", None)
    keys = tiny | {"model.hidden_size": 131_072, "model.num_hidden_layers": 8}
    assert not kilnlm.plan(keys)["fits"]
    with pytest.raises(kilnlm.UserError, match=r"1\.\d+T parameters needs over .* on each rank"):
        kilnlm.train(keys)
    assert not Path(tiny["out"]).exists()
