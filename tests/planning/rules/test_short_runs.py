from itertools import pairwise

import pytest
import yaml
from running import chosen, losses, same_weights

import kilnlm

SMALL = {"model.hidden_size": 128, "model.num_hidden_layers": 4, "gpu": "H100"}
NEW_KEYS = {"train.sampled_softmax", "train.induction_init", "optim.sparse_embedding"}


def test_the_methods_fade_without_a_step():
    plans = [chosen(**SMALL, **{"train.tokens": int(5e6 * 1.5**power)}) for power in range(13)]
    for key, default, first, last in [
        ("optim.average", 0, 0.08, 0),
        ("optim.decay_power", 1, 0.5, 1),
        ("optim.adam_lr", None, 0.018, 0.03),
    ]:
        values = [plan.get(key, default) for plan in plans]
        assert (values[0], values[-1]) == (first, last)
        assert all(0 <= (after - before) / (last - first) < 0.2 for before, after in pairwise(values))


@pytest.mark.parametrize(
    ("keys", "is_sampled"),
    [
        ({"model.vocab_size": 50_257, "train.tokens": 10**6}, True),
        ({"model.vocab_size": 1024, "train.tokens": 10**6}, False),
        ({"model.vocab_size": 50_257, "train.tokens": 10**6, "optim.name": "adamw"}, False),
        (
            {
                "model.vocab_size": 50_257,
                "train.tokens": 10**9,
                "model.hidden_size": 768,
                "model.num_hidden_layers": 12,
            },
            False,
        ),
        ({"model.vocab_size": 151_936, "train.tokens": 10**9, "model.hidden_size": 384}, True),
    ],
)
def test_the_softmax_is_sampled_where_the_head_is_much_of_the_step(keys, is_sampled):
    values = chosen(**SMALL | keys)
    assert ("train.sampled_softmax" in values) == is_sampled
    assert "optim.sparse_embedding" not in values  # it would make a GPU wait


def test_repeated_data_gets_lower_rates_and_a_longer_average(tmp_path):
    (tmp_path / "ids.bin").write_bytes(bytes(2 * 300_000))
    keys = SMALL | {"data": str(tmp_path / "ids.bin"), "data.token_dtype": "uint16", "model.vocab_size": 4096}
    keys |= {"train.batch_size": 6, "train.seq_len": 256, "data.val_fraction": 0}
    rates = [
        [chosen(**keys, **{"train.epochs": epochs})[f"optim.{key}"] for key in ("lr", "adam_lr", "average")]
        for epochs in (1, 1.5, 3, 20)
    ]
    assert rates == [
        [0.016, 0.018, 0.08],
        [0.014, 0.016, 0.092],
        [0.011, 0.012, 0.12],
        [0.0088, 0.0099, 0.12],
    ]


@pytest.mark.parametrize("recipe", kilnlm.recipes())
def test_the_recipes_get_none_of_them(recipe):
    assert not NEW_KEYS & chosen(recipe, gpu="H100").keys()


def test_bits_get_no_induction_head():
    by_size = [chosen(**SMALL, **{"model.vocab_size": size, "train.tokens": 10**6}) for size in (4, 256)]
    assert ["train.induction_init" in values for values in by_size] == [False, True]


def test_a_config_from_before_the_keys_trains_as_it_did(tiny, tmp_path):
    """Its release had narrower rules, and stored null for each method that they left off."""
    older_keys = {"train.counted_tokens": 0, "train.context_warmup": 0, "optim.average": 0}
    wide = {"model.vocab_size": 4096, "model.hidden_size": 64, "model.num_attention_heads": 2}
    keys = tiny | wide | {"train.steps": 2, "train.batch_size": 1}
    assert chosen(**keys | {"format_version": 1, "train.micro_batch_size": None}).keys() >= NEW_KEYS

    off = {"train.sampled_softmax": 0, "train.induction_init": False}
    run = kilnlm.train(keys | older_keys | off).out
    stored = yaml.safe_load((run / "config.yaml").read_text())
    for section, name in (key.split(".") for key in NEW_KEYS):
        del stored[section][name]
    for section, name in (key.split(".") for key in older_keys):
        stored[section][name] = None
    (tmp_path / "old.yaml").write_text(yaml.safe_dump(stored))
    again = kilnlm.train(tmp_path / "old.yaml", out=tmp_path / "again").out
    assert losses(again) == losses(run) and same_weights(again, run)
