"""The stand-in notices what it claims to: the other tests here would pass on one that noticed nothing."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import stand_in
import torch
import torch.nn.functional as F
from stand_in.timeline import Hazard
from torch.nn.attention import SDPBackend, sdpa_kernel

aten = torch.ops.aten


def execute(code):
    """`x` and `ids` are on the device. Returns the syncs of `code`."""
    device = torch.accelerator.current_accelerator()
    names = {"device": device, "x": torch.ones(4, 4, device=device), "ids": torch.arange(4, device=device)}
    with stand_in.recording() as record:
        exec(code, globals() | names)
    return [sync.what for sync in record.syncs]


def in_another_thread(function):
    with ThreadPoolExecutor(1, "other") as pool:
        pool.submit(function).result()


@pytest.mark.parametrize(
    ("code", "syncs"),
    [
        ("(x @ x + torch.tensor(2.0))[ids].repeat_interleave(2, 0)", []),
        ("torch.ones(2).pin_memory().to(device, non_blocking=True)", []),
        ("bool(x.sum() > 0)", ["item"]),
        ("x.tolist()", ["copy to host"]),
        ("torch.empty(4, 4).copy_(x, non_blocking=True)", ["copy to host"]),
        ("torch.tensor([1], device=device)", ["copy to device"]),
        ("x[[0, 1]]", ["copy to device"]),
        ("x[x > 0]", ["index"]),
        ("torch.where(x > 0)", ["nonzero"]),
        ("x.masked_select(x > 0)", ["masked_select"]),
        ("x.repeat_interleave(ids, 0)", ["repeat_interleave"]),
        ("torch.cuda.synchronize()", ["synchronize"]),
    ],
)
def test_what_makes_the_host_wait(h100, code, syncs):
    assert h100.run(execute, code)[0] == syncs


@pytest.mark.parametrize(
    ("card", "code", "error", "message"),
    [
        ("h100", "x + torch.ones(4)", RuntimeError, "same device"),
        ("h100", "x.numpy()", TypeError, "cuda"),
        ("h100", "ids[None] @ ids[:, None]", NotImplementedError, "integers"),
        ("h100", "x.half() @ x", RuntimeError, "dtype"),
        ("h100", "with torch.cuda.Stream(): x + 1", Hazard, "races"),
        ("h100", "with torch.cuda.graph(torch.cuda.CUDAGraph()): x.sum().item()", RuntimeError, "capturing"),
        ("h100", "y = torch.ones(2).pin_memory(); y.to(device, non_blocking=True); y += 1; x.cpu()", Hazard, "changed"),
        ("t4", "x.bfloat16() @ x.bfloat16()", RuntimeError, "no bfloat16"),
        ("t4", "aten._scaled_dot_product_flash_attention(*[x.half()[None, None]] * 3)", RuntimeError, "Ampere"),
        ("t4", "torch.empty(16 * 10**9, dtype=torch.uint8, device=device)", torch.OutOfMemoryError, "out of memory"),
        ("mac", "x.double()", TypeError, "float64"),
        ("mac", "x.sum(dtype=torch.float64)", TypeError, "float64"),
        ("mac", "x.mode()", NotImplementedError, "MPS"),
        ("mac", "ids.scatter_reduce(0, ids, ids, 'amax')", RuntimeError, "int64"),
        ("mac", "in_another_thread(x.cpu)", Hazard, "thread"),
        ("mac", "torch.ones(2).to(device, non_blocking=True).cpu()", Hazard, "freed"),
    ],
)  # fmt: skip
def test_what_a_device_refuses(request, card, code, error, message):
    with pytest.raises(error, match=message):
        request.getfixturevalue(card).run(execute, code)


def test_threads_are_recorded(h100):
    _, record = h100.run(execute, "in_another_thread(x.cpu)")
    assert record.threads == {threading.main_thread().name, "other_0"}


def download():
    copy = torch.ones(2, device="cuda").to("cpu", non_blocking=True)
    early = copy.clone()
    torch.cuda.synchronize()
    return early, copy


def test_a_non_blocking_download_arrives_when_the_host_waits(h100):
    (early, late), _ = h100.run(download)
    assert early.isnan().all()
    assert late.tolist() == [1, 1]


def capture_and_replay():
    total, graph = torch.zeros(1, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        doubled = total.add_(1) * 2
    after_capture = total.item()
    graph.replay()
    graph.replay()
    return after_capture, doubled.item()


def test_a_graph_computes_when_it_is_replayed(h100):
    assert h100.run(capture_and_replay)[0] == (0, 4)


def attend_and_normalise(device, dtype, backend):
    generator = torch.Generator().manual_seed(0)
    inputs = [torch.randn(shape, generator=generator) for shape in [(2, 2, 9, 8)] * 3 + [(8,)]]
    q, k, v, weight = inputs = [x.to(device, dtype).requires_grad_() for x in inputs]
    with sdpa_kernel(SDPBackend(backend)):
        out = F.rms_norm(F.scaled_dot_product_attention(q, k, v, is_causal=True), [8], weight, 1e-5)
    return [x.float().cpu() for x in (out.detach(), *torch.autograd.grad(out, inputs, q.detach()))]


@pytest.mark.parametrize("kernel", ["flash", "efficient", "cudnn"])
def test_the_kernels_that_only_cuda_has_agree_with_the_cpu(h100, kernel):
    backend = int(getattr(SDPBackend, f"{kernel.upper()}_ATTENTION"))
    found, record = h100.run(attend_and_normalise, "cuda", torch.float16, backend)
    expected = attend_and_normalise("cpu", torch.float32, int(SDPBackend.MATH))
    torch.testing.assert_close(found, expected, rtol=0.02, atol=0.02)
    assert (
        record.launches(f"_scaled_dot_product_{kernel}_attention_backward", "_fused_rms_norm_backward") == 2
    )
