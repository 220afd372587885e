import subprocess
import sys

import pytest
import torch
from models.tiny_models import SHAPES

from kilnlm.config.model import ModelConfig
from kilnlm.models.build import build_model


def first_weights(arch, seed, **changes):
    return build_model(ModelConfig(arch=arch, **SHAPES[arch] | changes), seed).state_dict()


@pytest.mark.parametrize(
    ("arch", "expected"), [("llama", 2.0814), ("qwen3", 9.5407), ("pmnet", 2.7101), ("bit", 1.8201)]
)
def test_the_first_weights_and_their_order_are_those_of_the_first_release(arch, expected):
    weights = torch.cat([weight.flatten() for weight in first_weights(arch, 0).values()]).double()
    assert (weights @ torch.arange(len(weights)).double().sin()).item() == pytest.approx(expected, abs=1e-3)


def test_first_weights_follow_the_seed_and_leave_the_global_generator_alone():
    state = torch.get_rng_state()
    one, other = (first_weights("llama", seed)["model.embed_tokens.weight"] for seed in (0, 1))
    assert not one.equal(other)
    assert torch.get_rng_state().equal(state)


def test_building_imports_neither_the_kernels_nor_the_compiler():
    code = f"""
import sys
import kilnlm.models.registry
assert "torch" not in sys.modules
from kilnlm.config.model import ModelConfig
from kilnlm.models.build import build_model
for arch, shape in {SHAPES}.items():
    build_model(ModelConfig(arch=arch, **shape), 0)
assert "torch._dynamo" not in sys.modules and "kilnlm.kernels" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", code], check=True)
