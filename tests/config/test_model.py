import pytest

from kilnlm import Config, UserError


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"hiden_size": 1}, "Did you mean model.hidden_size"),
        ({"arch": "lama"}, "Did you mean llama"),
        ({"config": "x"}, "model.arch hf"),
        ({"hidden_size": 100, "num_attention_heads": 3}, "does not divide model.hidden_size"),
        ({"num_attention_heads": 4, "num_key_value_heads": 3}, "does not divide model.num_attention_heads"),
        ({"hidden_size": 12, "num_attention_heads": 4}, "head dimension is 3"),
        ({"head_dim": 5}, "head dimension is 5"),
        ({"rope_scaling": {"high_freq_factor": 1}}, "must be above low_freq_factor"),
        ({"arch": "pmnet", "num_hidden_layers": 2, "layer_types": "full_attention"}, "names 1 layers"),
        ({"arch": "pmnet", "num_hidden_layers": 46}, "memory tree"),
        ({"arch": "pmnet", "vocab_size": 8, "pad_token_id": 8}, "outside the vocabulary"),
        ({"arch": "bit", "vocab_size": 3}, "--tokenizer bits"),
        ({"arch": "bit", "d_model": 30}, "multiple of model.nhead"),
    ],
)
def test_mistakes_get_one_message(keys, message):
    with pytest.raises(UserError, match=message):
        Config(model=keys)


def test_an_explicit_head_dimension_need_not_divide_the_width():
    keys = {"hidden_size": "100", "num_attention_heads": "3", "head_dim": "32"}
    assert Config(model=keys).model.own == {"hidden_size": 100, "num_attention_heads": 3, "head_dim": 32}


@pytest.mark.parametrize("origin", [{"arch": "hf"}, {"arch": "own.py:Model"}, {"init_from": "a-model"}])
def test_keys_that_no_class_declares_get_their_types_from_their_text(origin):
    typed = {"a": "4", "b": "False", "c": "1e-5", "d": "2k", "e": "gelu", "f": ["1", "true"]}
    own = Config(model=origin | typed).model.own
    assert repr(own) == repr({"a": 4, "b": False, "c": 1e-5, "d": 2000, "e": "gelu", "f": [1, True]})
