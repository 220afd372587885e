"""What must hold on any real accelerator, CUDA or MPS."""

import pytest
import torch
import torch.nn.functional as F
from running import engine_for, events, losses, setbacks, stopped, without_shape
from unreliable import FAULTS

import kilnlm
from kilnlm.kernels.half_precision import RopeFunction, half_rms_norm
from kilnlm.models.rope import Rotary, apply_rope
from kilnlm.runtime import devices
from kilnlm.training.startup.fast_path_check import check_fast_path

pytestmark = pytest.mark.gpu

PMNET = {"model.arch": "pmnet", "model.sliding_window": 16, "model.attention_dropout": 0.1}
BIT = {
    "model.arch": "bit",
    "tokenizer": "bits",
    "model.d_model": 128,
    "model.nhead": 2,
    "model.num_layers": 2,
}


@pytest.fixture(params=["bf16", "fp16"])
def half(request, device):
    if request.param == "bf16" and devices.fast_precision(torch.device(device)) == "fp16":
        pytest.skip("this GPU has no bf16")
    return request.param


def error(found, exact):
    return ((found.cpu().double() - exact).norm() / exact.norm()).item()


def test_the_half_precision_layers_agree_with_float64(device, half, record_property):
    generator = torch.Generator().manual_seed(0)
    x, upstream = torch.randn(2, 2, 4096, 2, 64, generator=generator)
    x[0] *= 1000  # its squares overflow fp16
    weight = torch.randn(64, generator=generator)
    angles = Rotary(64, 1e4)(x[..., 0, 0], None, start=0)

    def results(layers, to):
        inputs = [to(x).requires_grad_(), to(weight).requires_grad_()]
        output = layers(*inputs)
        return [output.detach(), *torch.autograd.grad(output, inputs, to(upstream))]

    def fast(x, weight):
        cos, sin = (part.to(x) for part in angles)
        return RopeFunction.apply(half_rms_norm(x, weight, 1e-6), cos, sin, 1)

    exact = results(
        lambda x, weight: apply_rope(F.rms_norm(x, [64], weight, 1e-6), angles), torch.Tensor.double
    )
    found = results(fast, lambda tensor: tensor.to(device, devices.DTYPES[half]))
    errors = list(map(error, found, exact))
    record_property("errors", errors)
    assert all(one < 4 * torch.finfo(devices.DTYPES[half]).eps for one in errors)


@pytest.mark.parametrize("model", ["llama", "deep qwen3 with documents", "pmnet", "bit", "transformers"])
def test_the_fast_path_passes_its_check(on_device, tmp_path, half, model, record_property):
    (tmp_path / "config.json").write_text(
        '{"model_type": "mixtral", "vocab_size": 300, "intermediate_size": 64}'
    )
    deep = {"model.arch": "qwen3", "model.num_hidden_layers": 12, "data.mask_documents": True}
    keys = {
        "llama": on_device | {"model.vocab_size": 5001},
        "deep qwen3 with documents": on_device | deep,
        "pmnet": on_device | PMNET,
        "bit": without_shape(on_device) | BIT | {"model.chunk_size": 64},
        "transformers": on_device | {"model.arch": "hf", "model.config": str(tmp_path)},
    }[model]
    engine = engine_for(keys | {"train.precision": half, "train.seq_len": 256})
    verdicts = [check_fast_path(engine, training=training) for training in (False, True)]
    record_property("gradient_errors", [verdict.gradient_error for verdict in verdicts])
    assert [(verdict.fault, verdict.obstacle) for verdict in verdicts] == [(None, None)] * 2


def test_a_run_falls_back_from_a_wrong_kernel(on_device, monkeypatch):
    monkeypatch.setattr(*FAULTS["RoPE's sign"])
    run = kilnlm.train(on_device | {"train.precision": "fp16"}).out
    (setback,) = setbacks(run)
    assert "--train.kernels false" in setback and losses(run)[-1] < losses(run)[0]


@pytest.mark.parametrize(
    ("keys", "tolerance"),
    [
        ({"train.precision": "fp32"}, 0.02),
        ({}, 0.1),
        ({"train.recompute": True, "train.micro_batch_size": 4, "optim.name": "adamw"}, 0.1),
        ({"data.mask_documents": True}, 0.1),
        ({"train.kernels": False}, 0.1),
        (PMNET | {"model.attention_dropout": 0}, 0.1),
    ],
    ids=["fp32", "defaults", "recomputed and accumulated", "document masks", "no kernels", "pmnet"],
)
def test_it_learns_what_the_cpu_does_and_resumes(on_device, tmp_path, keys, tolerance, record_property):
    stopped(on_device | keys, 5)
    run = kilnlm.resume(on_device["out"]).out
    on_cpu = {"train.device": "cpu", "train.precision": "fp32", "out": str(tmp_path / "cpu")}
    expected = losses(kilnlm.train(on_device | keys | on_cpu).out)
    record_property(
        "loss_gap", max(abs(one - other) for one, other in zip(losses(run), expected, strict=True))
    )
    assert setbacks(run) == [] and losses(run) == pytest.approx(expected, abs=tolerance)


def test_fp16_finds_its_loss_scale_and_learns(on_device, record_property):
    run = kilnlm.train(on_device | {"train.precision": "fp16", "train.steps": 30}).out
    record_property("skipped_steps", len(events(run, "skip")))
    assert setbacks(run) == [] and len(events(run, "skip")) < 8 and losses(run)[-1] < 0.6 * losses(run)[0]


def test_the_reversible_model_learns_with_dropout(on_device):
    keys = without_shape(on_device) | BIT | {"model.chunk_size": 16, "train.steps": 100}
    run = kilnlm.train(keys)
    assert setbacks(run.out) == [] and run.metrics["val_loss"] < 0.65


def test_evaluation_and_generation_give_what_the_cpu_does(trained, corpus, device):
    def results(where):
        loss = kilnlm.evaluate(trained, str(corpus), **{"train.device": where, "train.precision": "fp32"})[
            "loss"
        ]
        return loss, kilnlm.generate(trained, "the cat", device=where, max_new_tokens=8, temperature=0)

    (loss, text), (cpu_loss, cpu_text) = results(device), results("cpu")
    assert loss == pytest.approx(cpu_loss, rel=1e-4) and text == cpu_text
    assert kilnlm.generate(trained, "the cat", device=device, top_p=0.9, top_k=5).startswith("the cat")


def test_running_out_of_memory_is_recognised(device):
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**42, dtype=torch.uint8, device=device)
    assert devices.is_out_of_memory(caught.value)
