import pytest

import kilnlm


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
    chosen = {key: one["value"] for key, one in plan["chosen"].items()}
    assert (chosen["optim.lr"], chosen["optim.adam_lr"]) == pytest.approx(published[:2], rel=0.3)
    assert (chosen["optim.momentum"], chosen["optim.betas"], chosen["optim.weight_decay"]) == (
        published[2],
        [0.8, 0.98],
        0.1,
    )
    assert 5e5 <= plan["tokens_per_step"] <= 1.1e6 and not chosen.keys() & {
        "optim.average",
        "train.context_warmup",
    }


def test_the_model_grows_with_the_tokens():
    sizes = [kilnlm.plan(train={"tokens": 10**power})["parameters"] for power in range(6, 12)]
    assert sizes == sorted(set(sizes)) and 15 < 10**11 / sizes[-1] < 25
