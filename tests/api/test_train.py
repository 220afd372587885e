from pathlib import Path

import pytest
from running import TINY, rows, same_weights

import kilnlm
from kilnlm import UserError


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"model.vocab_size": 100}, "vocabulary size is 257"),
        ({"train.batch_size": 10**5}, "less than one batch"),
        ({"data.text_field": "body"}, "text"),
        ({"checkpoint.export": "best", "data.val_fraction": 0}, "no validation data"),
    ],
)
def test_the_impossible_is_refused_and_leaves_nothing(tiny, keys, message):
    with pytest.raises(UserError, match=message):
        kilnlm.train(tiny | keys)
    assert not Path(tiny["out"]).exists()


def test_a_list_of_strings_and_a_dataset_train_as_their_file_does(tiny, corpus, tmp_path):
    import datasets

    texts, from_file = [row["text"] for row in rows(corpus)], kilnlm.train(tiny)
    for name, data in (("list", texts), ("dataset", datasets.Dataset.from_dict({"text": texts}))):
        run = kilnlm.train(TINY, data=data, out=tmp_path / name)
        assert same_weights(run.out, from_file.out)
        assert kilnlm.train(TINY, data=data, out=tmp_path / name).metrics == run.metrics
    assert kilnlm.evaluate(run.out, texts)["loss"] == kilnlm.evaluate(run.out, corpus)["loss"]
    with pytest.raises(UserError, match=r"absent\.txt"):
        kilnlm.train(TINY, data=[str(corpus), "absent.txt"], out=tmp_path / "paths")
