import math
import sys
from pathlib import Path

import pytest
import stand_in
import torch
from models.tiny_models import documents_of, loss_and_gradients, random_ids, tiny_model

from kilnlm.kernels import apply_kernels, plain_path
from kilnlm.kernels.half_precision import RopeFunction, project
from kilnlm.models.rope import Rotary, apply_rope


@pytest.mark.parametrize("documents", [None, documents_of([[0, 0, 1, 1, 1], [0, 1, 1, 1, 2]])])
def test_rope_equals_the_plain_one_with_both_its_derivatives(documents):
    angles = Rotary(6, 100.0)(torch.zeros(2, 5), documents, start=3)
    x = torch.randn(2, 3, 5, 6, dtype=torch.float64).transpose(1, 2).requires_grad_()

    def rotate(x):
        return RopeFunction.apply(x, angles.cos.double(), angles.sin.double(), 1)

    torch.testing.assert_close(rotate(x), apply_rope(x, angles))
    assert torch.autograd.gradcheck(rotate, x, fast_mode=True)
    assert torch.autograd.gradgradcheck(rotate, x, fast_mode=True)


def test_projections_equal_linear_layers_and_skip_a_frozen_weight():
    x = torch.randn(2, 3, 4, dtype=torch.float64, requires_grad=True)
    weights = [torch.randn(size, 4, dtype=torch.float64, requires_grad=size != 2) for size in (5, 2, 3)]
    torch.testing.assert_close(project(x, *weights), [x @ weight.T for weight in weights])
    assert torch.autograd.gradcheck(project, (x, *weights), fast_mode=True)


@pytest.fixture(scope="module")
def h100():
    with stand_in.Process(stand_in.H100) as process:
        yield process


def train_one_batch(arch, dtype):
    model = tiny_model(arch).to("cuda")
    apply_kernels(model)
    with torch.autocast("cuda", dtype):
        loss_and_gradients(model, random_ids(model, 7, 41).to("cuda"))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("arch", ["llama", "qwen3"])
def test_on_cuda_no_activation_is_float32_but_the_embedding_s_rows_and_their_gradient(h100, arch, dtype):
    _, record = h100.run(train_one_batch, arch, dtype)
    tokens, heads = 7 * 40, 4
    large = [
        count
        for (_, made, shape), count in record.allocations.items()
        if made == "float32" and shape[:1] in ((7,), (tokens,)) and math.prod(shape) > tokens * heads
    ]
    assert sum(large) == 2


def bytes_outside_matmuls():
    sys.path.append(str(Path(__file__).parents[2] / "benchmarks"))
    from traffic import CASES, count

    sizes, batch_size, seq_len = CASES["apex-350m"]
    sizes = sizes | {"num_hidden_layers": 3, "vocab_size": sizes["vocab_size"] // 8}  # an eighth of it
    return [count(sizes, batch_size, seq_len, fast)[0].bytes.total() for fast in (False, True)]


def test_the_fast_path_moves_under_half_the_bytes_of_the_plain_one(h100):
    (plain, fast), _ = h100.run(bytes_outside_matmuls)
    assert 0.2 * plain < fast < 0.45 * plain


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("arch", ["llama", "qwen3", "pmnet"])
def test_gradients_are_about_as_near_float32_as_under_autocast_alone(arch, dtype):
    def errors():
        with torch.autocast("cpu", dtype):
            found = loss_and_gradients(model, ids)
        return torch.stack([(found[name] - exact[name]).norm() / exact[name].norm() for name in names])

    one_level = {"memory_write_period": 2} if arch == "pmnet" else {}  # rounding could change a token's route
    model = tiny_model(arch, **one_level)
    ids = random_ids(model, 4, 41)
    exact = loss_and_gradients(model, ids)
    names = [name for name in exact if exact[name].ndim == 2]
    plain = errors()
    apply_kernels(model)
    assert errors().norm() < 2 * plain.norm()  # the error of one small tensor is too noisy to compare


def test_the_plain_path_gives_the_plain_model_s_very_bits_and_is_undone():
    model = tiny_model("qwen3")
    ids = random_ids(model, 2, 41)
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        plain = model(ids).logits
        apply_kernels(model)
        fast = model(ids).logits
        with plain_path(model):
            assert model(ids).logits.equal(plain)
        assert model(ids).logits.equal(fast) and not fast.equal(plain)


def test_function_transforms_work_in_half_precision():
    model = tiny_model()
    ids = random_ids(model, 1, 9)
    apply_kernels(model)

    def total(weights):
        return torch.func.functional_call(model, weights, ids).logits.float().square().sum()

    weights = dict(model.named_parameters())
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        found = torch.func.grad(total)(weights)["model.norm.weight"]
        (expected,) = torch.autograd.grad(total(weights), weights["model.norm.weight"])
    torch.testing.assert_close(found, expected, rtol=0.05, atol=0.5)
