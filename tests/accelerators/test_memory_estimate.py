"""The plan's estimate against full-size steps on fake tensors. Fewer layers than a recipe's only save time."""

import pytest
from live_bytes import estimated_and_live_bytes

TEN_MINUTES = {"model.vocab_size": 32_768, "model.hidden_size": 512, "train.tokens": 10**9}
FEW_LAYERS = TEN_MINUTES | {"model.num_hidden_layers": 3}
IN_STEPS = {"train.steps": 1000, "train.epochs": None}
MASKED = FEW_LAYERS | {"data.mask_documents": True, "train.seq_len": 8192}


@pytest.mark.parametrize(
    ("card", "recipe", "keys"),
    [
        ("h100", "apex-350m", {"model.num_hidden_layers": 4}),
        ("h100", "arc-100m", IN_STEPS | {"model.num_hidden_layers": 4}),
        ("h100", "pmnet-copy", IN_STEPS | {"model.num_hidden_layers": 6}),
        ("h100", "bit-1b", {}),
        ("h100", None, MASKED),
        ("h100", None, FEW_LAYERS | {"train.kernels": False}),
        ("t4", None, MASKED),
        ("t4", None, FEW_LAYERS | {"train.precision": "bf16"}),
        ("mac", None, FEW_LAYERS | {"train.seq_len": 2048, "train.precision": "fp32"}),
    ],
)
def test_the_estimate_bounds_the_live_bytes_of_a_step_closely(request, card, recipe, keys):
    (estimate, live, _), _ = request.getfixturevalue(card).run(estimated_and_live_bytes, recipe, keys)
    assert live <= estimate <= 1.5 * live
