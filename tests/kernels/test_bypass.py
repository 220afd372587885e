"""Whatever a user does to a submodule has the same effect with the fast paths as without them."""

from contextlib import nullcontext

import pytest
import torch
from models.tiny_models import assert_alike, cached_logits, loss_and_gradients, random_ids, tiny_model
from torch import nn
from torch.nn.modules import module as torch_module
from torch.nn.utils import parametrize

from kilnlm.kernels import apply_kernels


def double_first(tensors):
    return (2 * tensors[0], *tensors[1:])


def wrap_forward(model, name, layer):
    forward = layer.forward
    layer.forward = lambda x: 2 * forward(x)


def replace_with_biased(model, name, layer):
    biased = nn.Linear(layer.in_features, layer.out_features)
    biased.weight = layer.weight
    biased.bias.detach().copy_(torch.linspace(-1, 1, layer.out_features))
    model.set_submodule(name, biased)


def wrap_in_a_module(model, name, layer):
    model.set_submodule(name, nn.Sequential(layer, nn.Tanh()))


def parametrize_weight(model, name, layer):
    parametrize.register_parametrization(layer, "weight", nn.Hardtanh(-0.1, 0.1))


HOOKS = {
    "forward_hook": lambda module, inputs, output: 2 * output,
    "forward_pre_hook": lambda module, inputs: double_first(inputs),
    "full_backward_hook": lambda module, grad_inputs, grad_outputs: double_first(grad_inputs),
    "full_backward_pre_hook": lambda module, grad_outputs: double_first(grad_outputs),
}


def module_hook(kind):
    return lambda model, name, layer: getattr(layer, f"register_{kind}")(HOOKS[kind])


def global_hook(kind):
    def register(model, name, layer):
        def hook(module, *arguments):
            return HOOKS[kind](module, *arguments) if module is layer else None

        return getattr(torch_module, f"register_module_{kind}")(hook)

    return register


CHANGES = {
    change.__name__: change
    for change in (wrap_forward, replace_with_biased, wrap_in_a_module, parametrize_weight)
}
CHANGES |= {kind: module_hook(kind) for kind in HOOKS}
CHANGES |= {f"global {kind}": global_hook(kind) for kind in HOOKS}


def results(name, change, swap):
    model = tiny_model()
    ids = random_ids(model, 1, 41)
    if swap == "before":
        apply_kernels(model)
    with change(model, name, model.get_submodule(name)) or nullcontext():
        if swap == "after":
            apply_kernels(model)
        return loss_and_gradients(model, ids) | {"decoded": cached_logits(model, ids[:, :3])}


@pytest.mark.filterwarnings("ignore:Full backward hook is firing", "ignore:For backward hooks to be called")
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize(
    "name", ["model.layers.1.self_attn.k_proj", "model.layers.0.mlp.down_proj", "lm_head"]
)
def test_a_changed_linear_layer_is_never_bypassed(name, change):
    plain = results(name, change, swap=None)
    with pytest.raises(AssertionError):
        assert_alike(plain, results(name, lambda *_: None, swap=None))
    assert_alike(results(name, change, swap="before"), plain)
    assert_alike(results(name, change, swap="after"), plain)


def test_only_the_hooked_layer_loses_its_kernels_and_only_while_it_is_hooked(kernel_calls):
    model = tiny_model()
    apply_kernels(model)
    ids = random_ids(model, 1, 40)
    with model.blocks()[0].mlp.register_forward_hook(lambda *_: None):
        model(ids)
    assert kernel_calls["attention_forward"] == 1
    model(ids)
    assert kernel_calls["attention_forward"] == 1 + 2
