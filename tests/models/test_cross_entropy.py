import json

import pytest
import torch
import torch.nn.functional as F
from models.tiny_models import allocations

from kilnlm.config.model import ModelConfig
from kilnlm.models.build import build_model
from kilnlm.models.cross_entropy import summed_cross_entropy

HALVES = [torch.bfloat16, torch.float16]


def loss_and_gradient(loss_function, logits, targets):
    logits = logits.clone().requires_grad_()
    loss = loss_function(logits, targets)
    return loss, torch.autograd.grad(4 * loss, logits)[0].double()


def in_float64(logits, targets):
    return F.cross_entropy(logits.double().flatten(0, 1), targets.flatten(), reduction="sum")


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(
    ("spread", "lead"),
    [
        (0, 0),  # uniform, where every probability is rounded the same way
        (3, 0),
        (1, 14),  # so confident that the target's probability rounds to 1
        (1, -120),  # so wrong that it rounds to 0
    ],
)
def test_half_precision_logits_give_the_exact_loss_and_gradient(dtype, spread, lead):
    torch.manual_seed(0)
    targets = torch.randint(500, (3, 40))
    logits = (spread * torch.randn(3, 40, 500) + lead * F.one_hot(targets, 500)).to(dtype)
    targets[:, ::7] = -100
    loss, gradient = loss_and_gradient(summed_cross_entropy, logits, targets)
    exact_loss, exact_gradient = loss_and_gradient(in_float64, logits.double(), targets)
    assert loss.dtype == torch.float32
    assert loss.item() == pytest.approx(exact_loss.item(), rel=2e-3)
    assert (gradient - exact_gradient).norm() < 0.01 * exact_gradient.norm()
    assert not gradient[:, ::7].any()


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_a_model_of_transformers_makes_no_float32_logits(model_type):
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "num_hidden_layers": 1, "vocab_size": 997}
    extra = {"intermediate_size": 16} if model_type == "llama" else {}
    model = build_model(
        ModelConfig(arch="hf", definition=json.dumps({"model_type": model_type}), **sizes | extra), 0
    ).eval()
    ids = torch.randint(997, (2, 31), generator=torch.Generator().manual_seed(0))
    targets = ids[:, 1:].masked_fill(ids[:, 1:] < 200, -100)
    exact = model(ids[:, :-1], targets=targets).loss
    with allocations() as made, torch.autocast("cpu", torch.bfloat16):
        loss = model(ids[:, :-1], targets=targets).loss
        loss.backward()
    assert loss.item() == pytest.approx(exact.item(), rel=1e-3)
    assert {dtype for _, dtype, shape in made if shape[-1:] == (997,) and shape[0] != 16} == {torch.bfloat16}
