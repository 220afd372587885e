import pytest
import torch
import torch.nn.functional as F
from models.tiny_models import allocations, documents_of, loss_and_gradients, random_ids, tiny_model

from kilnlm.kernels import apply_kernels, plain_path
from kilnlm.kernels.half_precision import RopeFunction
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


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("arch", ["llama", "qwen3"])
def test_no_activation_is_float32_but_the_embedding_s(arch, dtype, monkeypatch):
    def fused_norm(x, shape, weight, eps):
        """CUDA's kernel, as far as dtypes go. A CPU's is made of float32 operators."""
        assert x.dtype == weight.dtype == dtype and not torch.is_autocast_enabled("cpu")
        return x * x.square().mean(-1, keepdim=True).add(eps).rsqrt() * weight

    model = tiny_model(arch)
    ids = random_ids(model, 7, 41)
    apply_kernels(model)
    monkeypatch.setattr(F, "rms_norm", fused_norm)
    with allocations() as made, torch.autocast("cpu", dtype):
        loss_and_gradients(model, ids)
    per_token = [
        (name, shape) for name, dtype, shape in made if dtype == torch.float32 and shape[:1] in ((7,), (280,))
    ]
    large = [name for name, shape in per_token if torch.Size(shape).numel() > 280]
    assert large == ["embedding.default", "_to_copy.default"]  # its rows, and their gradient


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
    assert (errors() < 2 * plain).all()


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
