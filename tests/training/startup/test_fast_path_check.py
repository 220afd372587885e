import json
import re

import pytest
import torch
import unreliable
from faulty import faulty_keys
from running import engine_for, events, in_ranks, losses, same_weights, setbacks, stopped, without_shape
from unreliable import FAULTS

import kilnlm
from kilnlm.kernels.fast_layers import FastLinear
from kilnlm.runs.folder import RunFolder
from kilnlm.training import job
from kilnlm.training.startup.fast_path_check import check_fast_path
from kilnlm.training.startup.trial_passes import fast_pass, random_batch

BF16 = {"train.precision": "bf16"}
BIT = {"model.arch": "bit", "tokenizer": "bits", "model.d_model": 32, "model.nhead": 2, "model.num_layers": 2}
PMNET = {"model.arch": "pmnet", "model.sliding_window": 8, "model.attention_dropout": 0.1}
MIXTRAL = {"model_type": "mixtral", "vocab_size": 300, "intermediate_size": 32, "output_router_logits": True}


@pytest.fixture(autouse=True)
def _checked_on_the_cpu(monkeypatch):
    monkeypatch.setattr(job, "CHECKED_DEVICES", ("cpu",))


@pytest.fixture
def eager_backend(monkeypatch):
    """Dynamo without Inductor. Returns a list of functions, which each graph's first output is put through."""
    changes = []

    def backend(graph, inputs):
        def run(*arguments):
            first, *others = graph(*arguments)
            for change in changes:
                first = change(first)
            return (first, *others)

        return run

    compile = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, **options: compile(function, backend=backend))
    yield changes
    torch.compiler.reset()


@pytest.mark.parametrize(
    ("model", "precision"),
    [
        ("llama", "fp16"),
        ("deep qwen3 with documents", "bf16"),
        ("pmnet", "bf16"),
        ("pmnet", "fp16"),
        ("bit", "bf16"),
        ("mixtral", "bf16"),
    ],
)
def test_honest_half_precision_passes_and_nothing_changes(tiny, tmp_path, model, precision):
    (tmp_path / "config.json").write_text(json.dumps(MIXTRAL))
    deep = {"model.arch": "qwen3", "model.num_hidden_layers": 24, "data.mask_documents": True}
    keys = {
        "llama": tiny,
        "deep qwen3 with documents": tiny | deep,
        "pmnet": tiny | PMNET,
        "bit": without_shape(tiny) | BIT,
        "mixtral": tiny | {"model.arch": "hf", "model.config": str(tmp_path)},
    }[model]
    engine = engine_for(keys | {"train.precision": precision})
    before = {name: tensor.clone() for name, tensor in engine.model.state_dict().items()}
    random_state = torch.get_rng_state()
    without_dropout = check_fast_path(engine, training=False)
    assert 0 < without_dropout.gradient_error < 0.1
    assert check_fast_path(engine, training=True).gradient_error is not None
    assert all(tensor.equal(before[name]) for name, tensor in engine.model.state_dict().items())
    assert torch.get_rng_state().equal(random_state) and engine.model.training
    assert all(parameter.grad is None for parameter in engine.model.parameters())


@pytest.mark.parametrize(
    ("fault", "finding"),
    [
        ("RoPE's sign", "its gradient of model.layers.*(q|k)_(proj|norm).weight is .*% off"),
        ("dropped gradient", "norm.weight is 100% off"),
        ("NaN gradient", "its gradient of .* is not finite"),
        ("not causal", "% off"),
        ("scaled loss", "its loss is 3% off"),
        ("NaN loss", "its loss is not finite"),
        ("exception", "RuntimeError: no kernel image"),
    ],
)
def test_a_planted_fault_is_found(tiny, monkeypatch, fault, finding):
    """With an untied head, every residual branch starts at zero, and would hide what feeds it."""
    monkeypatch.setattr(*FAULTS[fault])
    engine = engine_for(tiny | BF16 | {"model.tie_word_embeddings": False})
    assert re.search(finding, check_fast_path(engine, training=False).fault)


def test_routing_and_dropout_do_not_hide_a_fault(tiny, monkeypatch):
    monkeypatch.setattr(*FAULTS["RoPE's sign"])
    assert "self_attn" in check_fast_path(engine_for(tiny | PMNET | BF16), training=False).fault


def test_an_overflow_of_fp16_is_no_fault(tiny):
    engine = engine_for(tiny | {"train.precision": "fp16"})
    engine.model.model.norm.weight.data.normal_(0, 30)
    assert not fast_pass(engine, random_batch(engine, 32, 0), 2.0**8).is_finite()
    engine.optimizer.zero_grad()
    assert check_fast_path(engine, training=True).gradient_error is not None


def test_a_batch_that_does_not_fit_is_shortened(tiny, monkeypatch):
    def forward(self, x, plain=torch.nn.Linear.forward):
        return bytearray(2**60) if x.shape[1] > 16 else plain(self, x)

    monkeypatch.setattr(torch.nn.Linear, "forward", forward)
    monkeypatch.setattr(*FAULTS["scaled loss"])
    assert "its loss" in check_fast_path(engine_for(tiny | BF16), training=False).fault


def test_a_sound_run_is_the_same_with_and_without_the_check(tiny, tmp_path, monkeypatch):
    keys = tiny | PMNET | BF16 | {"train.steps": 3}
    checked = kilnlm.train(keys).out
    monkeypatch.setattr(job, "CHECKED_DEVICES", ())
    assert same_weights(checked, kilnlm.train(keys | {"out": str(tmp_path / "unchecked")}).out)
    assert setbacks(checked) == []


def test_a_wrong_kernel_is_left_out_for_good(tiny, tmp_path, monkeypatch):
    """The preflight would blame this fault on the model."""
    keys = tiny | BF16 | {"train.steps": 4, "train.kernels": True}
    with monkeypatch.context() as patch:
        patch.setattr(*FAULTS["not causal"])
        stopped(keys, 2)
    run = kilnlm.train(keys).out  # the fault has gone, and the command asks for the kernels
    plain = kilnlm.train(keys | {"train.kernels": False, "out": str(tmp_path / "plain")}).out
    assert same_weights(run, plain)
    (warning,) = setbacks(run)
    assert "--train.kernels false" in warning and "--train.kernels false" in (run / "report.html").read_text()


def test_a_resume_is_checked_and_other_hardware_keys_try_again(tiny, monkeypatch):
    run = RunFolder(tiny["out"])
    stopped(tiny | BF16, 1)
    with monkeypatch.context() as patch:
        patch.setattr(*FAULTS["exception"])
        stopped(tiny | BF16, 2)
    assert not run.config().train.kernels and run.config().train.precision == "bf16"
    stopped(tiny | BF16 | {"train.kernels": True}, 3)
    assert run.config().train.kernels


def test_the_micro_batch_is_fitted_to_the_plain_path(tiny, monkeypatch):
    def forward(self, x, plain=torch.nn.Linear.forward):
        return bytearray(2**60) if len(x) > 3 else plain(self, x)

    monkeypatch.setattr(torch.nn.Linear, "forward", forward)
    monkeypatch.setattr(*FAULTS["NaN loss"])
    run = kilnlm.train(tiny | BF16 | {"train.micro_batch_size": 6, "train.steps": 2})
    assert RunFolder(run.out).config().train.micro_batch_size == 3


def test_wrong_half_precision_gives_float32_which_outlasts_a_rollback(tmp_path):
    keys = faulty_keys(tmp_path, "nan weights") | BF16
    run = kilnlm.train(keys | {"model.arch": f"{unreliable.__file__}:WrongInHalfPrecision"}).out
    train = RunFolder(run).config().train
    assert (train.precision, train.kernels) == ("fp32", True)
    assert len(events(run, "rollback")) == len(events(run, "fallback")) == 1


@pytest.mark.parametrize("fault", [None, "wrong", "raising in the backward pass"])
def test_a_wrong_graph_costs_only_the_compilation(tiny, eager_backend, fault):
    def change(output):
        if fault == "wrong":
            return 2 * output - output.detach()
        if fault and output.requires_grad:
            output.register_hook(lambda gradient: 1 / 0)
        return output

    eager_backend.append(change)
    run = kilnlm.train(tiny | BF16 | {"train.compile": True, "train.steps": 2}).out
    train = RunFolder(run).config().train
    assert (train.compile, train.kernels, train.precision) == (fault is None, True, "bf16")
    assert len(losses(run)) == 2


def test_a_device_that_fails_for_good_gets_one_message(tiny, monkeypatch):
    def fail(*arguments):
        raise torch.AcceleratorError("CUDA error: an illegal memory access was encountered")

    def break_the_device(*arguments):
        monkeypatch.setattr(torch.cpu, "synchronize", fail)
        fail()

    monkeypatch.setattr(FastLinear, "forward", break_the_device)
    with pytest.raises(kilnlm.KilnError, match=r"illegal memory access.*Add --train.kernels false"):
        kilnlm.train(tiny | BF16)


def test_ranks_decide_alike(tiny, tmp_path):
    wrong = without_shape(tiny) | {
        "model.arch": f"{unreliable.__file__}:WrongInHalfPrecision",
        "train.kernels": False,
    }
    jobs = {
        "wrong ddp": wrong | {"train.parallel": "ddp"},
        "wrong fsdp": wrong | {"train.parallel": "fsdp"},
        "sound fsdp": tiny | {"train.parallel": "fsdp", "train.recompute": True},
    }
    shared = BF16 | {"train.steps": 2}
    in_ranks(
        2, [keys | shared | {"out": str(tmp_path / name)} for name, keys in jobs.items()], tmp_path / "ranks"
    )
    for name in jobs:
        is_wrong = name.startswith("wrong")
        assert RunFolder(tmp_path / name).config().train.precision == ("fp32" if is_wrong else "bf16")
        assert len(setbacks(tmp_path / name)) == is_wrong
