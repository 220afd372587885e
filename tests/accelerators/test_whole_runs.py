"""Every architecture trains, resumes, evaluates, generates and exports as an H100, a T4 and a Mac."""

import json
import shutil
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import stand_in
import torch
from running import TINY, events, losses, rows, same_weights, weights, without_shape
from safetensors.torch import load_file

import kilnlm
from kilnlm.training.trainer import Trainer

STEPS = 4
COMMON = without_shape(TINY) | {
    "train.steps": STEPS,
    "train.batch_size": 4,
    "train.compile": False,
    "checkpoint.every": 2,
    "checkpoint.keep": "all",
    "eval.every": STEPS,
    "eval.max_tokens": 128,
    "log.sample_tokens": 3,
}
DECODER = {
    "model.hidden_size": 32,
    "model.intermediate_size": 48,
    "model.num_hidden_layers": 1,
    "model.num_attention_heads": 4,
    "model.num_key_value_heads": 2,
}
MASKS = {"data.mask_documents": True}
ACCUMULATION = {"train.micro_batch_size": 2}
ADAMW = {"optim.name": "adamw", "optim.lr": 0.01}
RECOMPUTE = {"train.recompute": True}
SAMPLED = {"train.sampled_softmax": 24}
PMNET = {
    "model.sliding_window": 8,
    "model.memory_size": 8,
    "model.num_memory": 2,
    "model.memory_write_period": 1,
}
BIT = {
    "model.d_model": 16,
    "model.nhead": 2,
    "model.num_layers": 1,
    "model.chunk_size": 8,
    "model.overlap": 4,
}
CUSTOM = f"{Path(__file__).parents[2]}/examples/own_model.py:ConvLM"
ARCHITECTURES = {
    "llama": DECODER | ACCUMULATION,
    "qwen3": DECODER | MASKS | ADAMW | RECOMPUTE | SAMPLED | {"model.arch": "qwen3"},
    "pmnet": DECODER | MASKS | PMNET | SAMPLED | {"model.arch": "pmnet", "model.num_hidden_layers": 2},
    "bit": BIT | ADAMW | {"model.arch": "bit", "tokenizer": "bits", "model.dropout": 0},
    "hf": DECODER | ACCUMULATION | {"model.arch": "hf", "model.config": "config.json"},
    "custom": RECOMPUTE | {"model.arch": CUSTOM, "model.width": 16, "model.depth": 1},
}
# A Mac's is otherwise chosen by a timed trial.
PRECISION_ON_MAC = {
    "llama": "bf16",
    "qwen3": "fp16",
    "pmnet": "fp32",
    "bit": "bf16",
    "hf": "fp32",
    "custom": "fp16",
}
DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
TOLERANCE = {"fp32": 1e-4, "fp16": 3e-3, "bf16": 1e-2}
TRUSTED = {"trust_remote_code": True}


@contextmanager
def recording_each_call(owner, name):
    records, method = [], getattr(owner, name)

    def recorded(*args, **kwargs):
        with stand_in.recording() as record:
            records.append(record)
            return method(*args, **kwargs)

    with patch.object(owner, name, recorded):
        yield records


def without_plots():
    return patch("kilnlm.reporting.page.draw_curves", lambda histories: b"Software\0kilnlm")


def use_model(run, data, device):
    score = kilnlm.evaluate(run, data=data, train={"device": device}, eval={"max_tokens": 128}, **TRUSTED)
    text = kilnlm.generate(run, "the", max_new_tokens=4, device=device, **TRUSTED)
    return score["loss"], text


def every_verb(keys):
    """On the stand-in. The resume starts from a checkpoint that was written while training went on."""
    run, resumed = Path(keys["out"]), Path(keys["out"]).with_name("resumed")
    with (
        without_plots(),
        recording_each_call(Trainer, "train_step") as steps,
        recording_each_call(Trainer, "evaluate") as evaluations,
    ):
        kilnlm.train(keys)
    last = f"step-{STEPS:08}"
    shutil.copytree(run, resumed, ignore=shutil.ignore_patterns(last, "model", "results.json"))
    with without_plots():
        kilnlm.resume(resumed)
    kilnlm.export(run, to=run.with_name("exported"), **TRUSTED)
    return steps, evaluations, use_model(run, keys["data"], keys["train.device"])


@pytest.fixture(scope="module")
def keys_of(corpus, tmp_path_factory):
    def keys_of(arch):
        folder = tmp_path_factory.mktemp(arch)
        keys = COMMON | ARCHITECTURES[arch] | {"data": str(corpus), "out": str(folder / "run")}
        if arch == "hf":
            keys["model.config"] = str(folder / "config.json")
            (folder / "config.json").write_text(json.dumps({"model_type": "mistral", "head_dim": 8}))
        return keys

    return keys_of


@pytest.fixture(scope="module")
def cpu_run(keys_of):
    @cache
    def cpu_run(arch):
        with without_plots():
            return kilnlm.train(keys_of(arch) | {"train.precision": "fp32"}).out

    return cpu_run


@pytest.fixture(
    scope="module", params=[f"{card}-{arch}" for card in ("h100", "t4", "mac") for arch in ARCHITECTURES]
)
def case(request, keys_of):
    card, arch = request.param.split("-")
    process = request.getfixturevalue(card)
    keys = keys_of(arch) | {"train.device": process.card.type}
    precision = {"h100": "bf16", "t4": "fp16", "mac": PRECISION_ON_MAC[arch]}[card]
    if card == "mac":
        keys["train.precision"] = precision
    (steps, evaluations, used), record = process.run(every_verb, keys)
    return SimpleNamespace(
        card=card,
        arch=arch,
        precision=precision,
        run=Path(keys["out"]),
        steps=steps,
        evaluations=evaluations,
        used=used,
        record=record,
    )


def test_training_follows_the_cpu(case, cpu_run):
    reference, tolerance = cpu_run(case.arch), TOLERANCE[case.precision]
    ours, theirs = rows(case.run / "metrics.jsonl"), rows(reference / "metrics.jsonl")
    assert losses(case.run) == pytest.approx(losses(reference), rel=tolerance)
    assert ours[0]["grad_norm"] == pytest.approx(theirs[0]["grad_norm"], rel=3 * tolerance)
    assert ours[-1]["val_loss"] == pytest.approx(theirs[-1]["val_loss"], rel=tolerance)
    assert len(rows(case.run / "samples.jsonl")) == len(rows(reference / "samples.jsonl")) > 0


def test_nothing_falls_back(case, cpu_run):
    assert events(case.run, "fallback") == events(case.run, "skip") == []
    ours, theirs = (json.loads((run / "run.json").read_text()) for run in (case.run, cpu_run(case.arch)))
    assert ours["notices"] == theirs["notices"]


def test_a_resume_is_exact(case):
    resumed = case.run.with_name("resumed")
    assert 0 < events(resumed, "resume")[-1]["step"] < STEPS
    assert losses(resumed) == losses(case.run)
    assert same_weights(resumed, case.run)


def test_evaluation_and_generation_are_the_cpus(case, corpus):
    loss, text = use_model(case.run, str(corpus), "cpu")
    assert case.used == (pytest.approx(loss, rel=1e-4), text)


def test_the_export_holds_the_trained_weights_in_float32(case):
    exported = load_file(case.run.with_name("exported") / "model.safetensors")
    torch.testing.assert_close(exported, weights(case.run), rtol=0, atol=0)
    assert {tensor.dtype for tensor in exported.values()} == {torch.float32}


def syncs_of(record):
    """Less transformers' own, which looks at the position ids once in each call, and the rare one that MPS needs."""
    expected = ("masking_utils.py:", "cache_utils.py:", "transfers.py:_keep_until_read")
    return [sync for sync in record.syncs if not sync.where.startswith(expected)]


def test_a_step_waits_for_the_device_once(case):
    assert [len(syncs_of(step)) for step in case.steps] == [1] * STEPS, case.steps[-1].summary()


def test_a_step_uploads_its_batch_without_blocking(case):
    uploads = [transfer for step in case.steps for transfer in step.transfers if transfer.to == "device"]
    assert {(upload.blocking, upload.pinned) for upload in uploads} == {(False, case.card != "mac")}


def test_an_evaluation_waits_once_for_its_score_and_once_for_its_sample(case):
    (evaluation,) = case.evaluations
    has_telemetry = case.arch == "bit"
    assert len(syncs_of(evaluation)) == 2 + has_telemetry, evaluation.summary()


def test_only_the_training_thread_touches_the_device(case):
    assert case.record.threads == {"MainThread"}


def test_matmuls_run_in_the_cards_precision(case):
    assert case.steps[-1].dtypes_of("mm", "addmm") == {DTYPES[case.precision]}


def test_attention_takes_a_fused_kernel_where_the_card_has_one(case):
    kernels = {name for name, _ in case.steps[-1].operators if "attention" in name}
    # transformers passes grouped heads on as they are, and before Ampere only the plain operators take those.
    is_plain = case.card == "mac" or case.arch == "custom" or (case.card, case.arch) == ("t4", "hf")
    assert bool(kernels) != is_plain
    assert ("_flash_attention_forward" in kernels) == ((case.card, case.arch) == ("h100", "qwen3"))
