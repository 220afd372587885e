import pytest
from running import same_weights

import kilnlm
from kilnlm import UserError


def test_the_config_of_a_run_whose_bpe_came_out_smaller_is_a_recipe(tiny, tmp_path):
    first = kilnlm.train(tiny | {"tokenizer": "bpe:5000", "train.steps": 2})
    assert kilnlm.load(first.out).vocab_size < 5000
    second = kilnlm.train(first.out / "config.yaml", out=str(tmp_path / "second"))
    assert same_weights(first.out, second.out)
    with pytest.raises(UserError, match=r"model\.vocab_size is 300"):
        kilnlm.train(first.out / "config.yaml", out=str(tmp_path / "third"), model={"vocab_size": 300})
