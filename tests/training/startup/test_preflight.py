import pytest
from faulty import faulty_keys
from running import same_weights, without_shape

import kilnlm
from kilnlm import UserError

SMALL = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("leak", "not causal"),
        ("shift", "shifted already"),
        ("mean", "must return the sum"),
        ("loud", "smaller weights"),
        ("unused", "No gradient reaches spare"),
    ],
)
def test_preflight_refuses_a_model_that_would_learn_the_wrong_thing(tmp_path, fault, message):
    with pytest.raises(UserError, match=message):
        kilnlm.train(faulty_keys(tmp_path, fault))
    assert not (tmp_path / "run").exists()


def test_preflight_refuses_an_encoder_and_a_model_that_ignores_documents(tiny, tmp_path):
    encoder = {"model.arch": "hf", "model.model_type": "bert", "model.vocab_size": 257}
    sizes = {f"model.{key}": value for key, value in SMALL.items() if key != "num_key_value_heads"}
    with pytest.raises(UserError, match="not causal"):
        kilnlm.train(without_shape(tiny) | encoder | sizes)
    with pytest.raises(UserError, match="mask_documents"):
        kilnlm.train(faulty_keys(tmp_path, "none") | {"data.mask_documents": True})


def test_preflight_leaves_the_weights_as_they_were(tiny, tmp_path, monkeypatch):
    checked = kilnlm.train(tiny)
    monkeypatch.setattr("kilnlm.training.job.preflight", lambda engine: None)
    assert same_weights(checked.out, kilnlm.train(tiny | {"out": str(tmp_path / "unchecked")}).out)
