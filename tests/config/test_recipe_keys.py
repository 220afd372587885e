import pytest

from kilnlm import UserError
from kilnlm.config.flags.recipe_keys import drop_overridden_keys, resolve_aliases
from kilnlm.config.yaml_files import read_keys


def test_aliases_hold_for_their_own_recipe_only():
    keys = {"n_layers": 2, "tokenizer_dir": "folder", "tokenizer_name": "name", "seed": 1}
    assert resolve_aliases("nanomind", keys) == {
        "model.num_hidden_layers": 2,
        "tokenizer": "folder",
        "seed": 1,
    }
    assert resolve_aliases("apex-350m", keys) == keys


@pytest.mark.parametrize(
    ("flag", "precision"), [(True, "auto"), ("False", "fp32"), ("0", "fp32"), ("off", "fp32")]
)
def test_the_bf16_flag_asks_for_bf16_only_where_it_is_fast(flag, precision):
    assert resolve_aliases("nanomind", {"bf16": flag}) == {"train.precision": precision}


def test_the_bf16_flag_swallows_no_word():
    with pytest.raises(UserError, match="followed by 'corpus'"):
        resolve_aliases("nanomind", {"bf16": "corpus"})


def dropped_by(recipe, user_keys):
    recipe_keys = read_keys(recipe)
    return recipe_keys.keys() - drop_overridden_keys(recipe, recipe_keys, user_keys).keys()


def test_other_training_data_drops_the_recipe_s_validation_data():
    assert dropped_by("apex-350m", {"data.train": "mine.txt"}) == {"data.val"}


def test_a_pretrained_model_drops_the_recipe_s_shape():
    shape = {key for key in read_keys("nanomind") if key.startswith("model.")}
    assert dropped_by("nanomind", {"model.init_from": "a-model"}) == shape


def test_a_guessed_tokenizer_is_announced_and_goes_with_its_vocabulary(capsys):
    assert dropped_by("apex-350m", {"model.vocab_size": 100}) == {"tokenizer"}
    assert "tokenizer" in dropped_by("apex-350m", {"model.init_from": "a-model"})
    assert not capsys.readouterr().err
    assert not dropped_by("apex-350m", {})
    assert "GPT-2" in capsys.readouterr().err
