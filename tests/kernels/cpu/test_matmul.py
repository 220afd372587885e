import time
from functools import partial

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from running import stopped
from torch._subclasses import FakeTensorMode

import kilnlm
from kilnlm.kernels import fast_layers
from kilnlm.kernels.cpu import library, matmul
from kilnlm.kernels.cpu.matmul import custom_gemm
from kilnlm.runs.folder import RunFolder
from kilnlm.training.optim.muon import newton_schulz

pytestmark = pytest.mark.usefixtures("gemm_kernel")
SIZES = st.integers(1, 40) | st.sampled_from([96, 97, 255, 256, 259, 520])


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def matrices(batch, rows, columns, transposed, generator):
    """A window of something larger, between NaNs that show any reading past its edges."""
    inner = (columns, rows) if transposed else (rows, columns)
    window = torch.full((*batch, inner[0] + 2, inner[1] + 3), torch.nan)[..., 1:-1, 1:-2]
    window.copy_(torch.randn(window.shape, generator=generator))
    return window.mT if transposed else window


@given(
    st.sampled_from([(), (1,), (5,)]),
    st.tuples(SIZES, SIZES, SIZES),
    st.tuples(st.booleans(), st.booleans()),
    st.sampled_from(["nothing", "another", "itself"]),
)
@example((), (50, 2100, 300), (False, True), "itself")
@example((), (50, 200, 2600), (True, False), "another")
def test_the_kernel_equals_torch_and_writes_only_its_result(batch, sizes, transposed, added):
    (rows, columns, depth), generator = sizes, torch.Generator().manual_seed(0)
    a = matrices(batch, rows, depth, transposed[0], generator)
    b = matrices(batch, depth, columns, transposed[1], generator)
    out, other = (matrices(batch, rows, columns, False, generator) for _ in range(2))
    plus = {"nothing": None, "another": other, "itself": out}[added]
    expected = 0.5 * a.double() @ b.double() + (0 if plus is None else 3 * plus.double())
    custom_gemm(a, b, plus, out, 0.5, 3)
    assert (out - expected).abs().max() < 1e-5 * depth**0.5
    assert (~out._base.isnan()).sum() == out.numel()


@pytest.mark.parametrize("batch", [(), (3,), (8,)])
def test_the_number_of_threads_changes_no_bit(batch):
    a, b, found = torch.randn(*batch, 301, 700), torch.randn(*batch, 700, 530), []
    usual = torch.get_num_threads()
    try:
        for threads in (1, 2, 3, 8, 32):
            torch.set_num_threads(threads)
            found.append(custom_gemm(a, b, None, None, 1, 1))
    finally:
        torch.set_num_threads(usual)
    assert all(torch.equal(found[0], other) for other in found)


def test_a_nan_reaches_its_row_and_no_other():
    a = torch.randn(40, 30)
    a[7, 29] = torch.nan
    spoilt = custom_gemm(a, torch.randn(30, 21), None, None, 1, 1).isnan()
    assert spoilt[7].all() and spoilt.sum() == 21


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is deprecated")
@pytest.mark.parametrize("biased", [False, True])
def test_a_linear_layer_and_its_gradients_equal_torch(biased, gemm_at_any_size, kernel_calls):
    x, weight, bias = (torch.randn(shape, requires_grad=True) for shape in ((3, 20, 37), (45, 37), (45,)))
    inputs, found = (x, weight, bias if biased else None), []
    for linear in (fast_layers.linear, torch.nn.functional.linear):
        y = linear(*inputs)
        first = torch.autograd.grad(y.sin().sum(), inputs[: 2 + biased], retain_graph=True)
        (dx,) = torch.autograd.grad(y.sin().sum(), x, create_graph=True)
        second = torch.autograd.grad(dx.square().mean(), weight)
        _, tangent = torch.func.jvp(partial(linear, weight=weight, bias=inputs[2]), (x,), (x,))
        found.append((y, *first, *second, tangent))
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-3)
    assert kernel_calls["batched_gemm"] >= 3


def test_a_tensor_that_the_kernel_cannot_read_goes_to_torch(gemm_at_any_size):
    with pytest.raises(RuntimeError, match="dtype"):
        fast_layers.linear(torch.ones(64, 8), torch.ones(8, 8), torch.ones(8).bfloat16())
    with FakeTensorMode():
        assert fast_layers.linear(torch.ones(64, 8), torch.ones(5, 8), None).shape == (64, 5)


def test_muon_orthogonalises_alike_with_the_kernel(request, kernel_calls):
    gradients = torch.randn(5, 90, 40)
    plain = newton_schulz(gradients, torch.float32, 5)
    request.getfixturevalue("gemm_at_any_size")
    torch.testing.assert_close(newton_schulz(gradients, torch.float32, 5), plain, rtol=0, atol=1e-4)
    assert kernel_calls["batched_gemm"]


@pytest.mark.parametrize(("speedup", "is_custom"), [(1.3, True), (0.9, False)])
def test_a_run_keeps_the_matmul_that_won_the_trial(
    tiny, tmp_path, monkeypatch, kernel_calls, speedup, is_custom
):
    def on_a_new_machine(folder, speedup):
        monkeypatch.setattr(library, "kernel_cache_folder", lambda: tmp_path / folder / "kilnlm-kernels")
        library.kernel_cache_folder().mkdir(parents=True, exist_ok=True)
        monkeypatch.setattr(matmul, "_time_against_torch", lambda: speedup)
        monkeypatch.setattr(
            "kilnlm.planning.rules.hardware.custom_gemm_is_faster", matmul.custom_gemm_is_faster.__wrapped__
        )

    monkeypatch.setattr(matmul, "_MIN_MULTIPLICATIONS", 1)
    monkeypatch.setattr(matmul, "_is_custom_gemm_on", None)
    on_a_new_machine("first", speedup)
    stopped(tiny, 1)
    on_a_new_machine("first", 1 / speedup)  # the trial would go the other way, but its result is kept
    assert matmul.custom_gemm_is_faster.__wrapped__() == is_custom
    on_a_new_machine("second", 1 / speedup)
    kernel_calls.clear()
    run = kilnlm.train(tiny | {"train.steps": 12, "train.micro_batch_size": 3})
    assert RunFolder(run.out).config().train.custom_gemm == is_custom == bool(kernel_calls["batched_gemm"])


def test_time_lost_to_other_programs_does_not_decide_the_trial(monkeypatch):
    def preempted(*arguments, plain=matmul.custom_gemm, **options):
        time.sleep(0.02)
        return plain(*arguments, **options)

    monkeypatch.setattr(matmul, "custom_gemm", preempted)
    monkeypatch.setattr(matmul, "_TRIAL_TOKENS", 32)
    assert matmul._time_against_torch() > 0.15  # by the clock it would be about 0.03
