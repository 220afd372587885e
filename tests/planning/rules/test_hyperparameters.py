import pytest
from running import chosen, same_weights, stopped, without_shape

import kilnlm
from kilnlm.planning.draft import Draft


@pytest.mark.parametrize(
    ("width", "depth", "tokens", "published"),
    [
        (512, 32, 2.6e9, (0.016, 0.0032, 0.95)),
        (768, 32, 6e9, (0.008, 0.0024, 0.98)),
        (1024, 32, 1e10, (0.008, 0.0024, 0.98)),
        (1536, 32, 2.4e10, (0.004, 0.0012, 0.98)),
    ],
)
def test_the_defaults_meet_the_published_settings_at_scale(width, depth, tokens, published):
    shape = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": depth}
    plan = kilnlm.plan(model=shape, train={"tokens": tokens})
    values = {key: one["value"] for key, one in plan["chosen"].items()}
    assert (values["optim.lr"], values["optim.adam_lr"]) == pytest.approx(published[:2], rel=0.3)
    assert (values["optim.momentum"], values["optim.betas"], values["optim.weight_decay"]) == (
        published[2],
        [0.8, 0.98],
        0.1,
    )
    assert 5e5 <= plan["tokens_per_step"] <= 1.1e6 and not values.keys() & {
        "optim.average",
        "train.context_warmup",
    }


def test_the_model_grows_with_the_tokens():
    sizes = [kilnlm.plan(train={"tokens": 10**power})["parameters"] for power in range(6, 12)]
    assert sizes == sorted(set(sizes)) and 15 < 10**11 / sizes[-1] < 25


def test_a_pretrained_model_gets_a_twentieth_of_the_learning_rate(tiny, trained):
    keys = {"optim.name": "adamw", "train.seq_len": 64, "gpu": "H100"}
    from_scratch = chosen(**tiny | keys)
    pretrained = chosen(**without_shape(tiny) | keys | {"tokenizer": None, "model.init_from": trained})
    assert pretrained["optim.lr"] == pytest.approx(from_scratch["optim.lr"] / 20)


def test_repeated_data_gets_more_weight_decay_than_new_data(tiny):
    keys = tiny | {"train.steps": 400, "gpu": "H100"}
    assert chosen(**keys | {"data": []})["optim.weight_decay"] == 0.01
    assert chosen(**keys)["optim.weight_decay"] > 0.3


def test_bigram_initialisation_is_refused_where_it_would_do_nothing(tiny):
    with pytest.raises(kilnlm.UserError, match="counted_tokens"):
        kilnlm.train(tiny | {"model.arch": "pmnet", "train.counted_tokens": 100})


def test_naming_the_default_schedule_changes_nothing(tiny):
    keys = tiny | {"gpu": "H100"}
    named = chosen(**keys | {"optim.schedule": "wsd"})
    assert named == chosen(**keys) and named["optim.average"] > 0


def test_a_run_that_was_stored_without_an_ema_resumes_without_one(tiny, tmp_path):
    keys = tiny | {"optim.schedule": "wsd"}
    whole = kilnlm.train(keys | {"optim.average": 0, "out": str(tmp_path / "whole")})
    with pytest.MonkeyPatch.context() as patch:  # as release 0.1.0 chose for these keys
        choose = Draft.choose
        patch.setattr(
            Draft,
            "choose",
            lambda self, key, *rest: None if key == "optim.average" else choose(self, key, *rest),
        )
        stopped(keys, 6)
    assert same_weights(kilnlm.train(keys).out, whole.out)
