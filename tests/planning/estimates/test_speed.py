import pytest

import kilnlm
from kilnlm.planning.estimates.speed import Speed


@pytest.mark.parametrize("width", [128, 256, 512])
def test_the_shift_of_the_best_size_follows_from_the_speed_s_own_curve(width):
    """For a loss of N^-0.37 + D^-0.37, under which one token per parameter is best for fixed FLOPs."""
    speed = Speed(1e15, on_cpu=False)
    tokens_per_parameter = speed.tokens_per_parameter_factor(width)

    def loss(other):
        parameters = (other / width) ** 2.7
        tokens = tokens_per_parameter / parameters * speed.training_flops(other) / speed.training_flops(width)
        return parameters**-0.37 + tokens**-0.37

    assert loss(width) < min(loss(0.98 * width), loss(1.02 * width))


def test_a_budget_too_short_to_compile_expects_eager_speed_and_few_samples():
    keys = {"gpu": "H100", "budget": "1m", "tokenizer": "bytes", "model.hidden_size": 320}
    eager = kilnlm.plan(**keys)
    assert not eager["chosen"]["train.compile"]["value"]
    assert eager["steps"] / eager["chosen"]["eval.every"]["value"] < 7
    long = keys | {"budget": "10h"}
    assert kilnlm.plan(**long)["tokens"] > 1.3 * kilnlm.plan(**long | {"train.compile": False})["tokens"]
