"""Whole runs under `train.compile`: how many graphs they make, and what a failed compilation does to them."""

import json
from pathlib import Path

import pytest
import torch
from counting import CountingBackend, failing
from faulty import faulty_keys
from running import TINY, engine_for, events, in_ranks, losses, without_shape

import kilnlm
from kilnlm.training.engine import Engine
from kilnlm.training.state import State

# All that brings another shape: the warm-up, evaluation, sampling, and 7 sequences in micro batches of 2.
VARIED = TINY | {
    "train.compile": True,
    "train.seq_len": 64,
    "train.batch_size": 7,
    "train.micro_batch_size": 2,
    "train.context_warmup": 0.5,
    "train.steps": 4,
    "eval.every": 3,
    "eval.max_tokens": 64,
    "log.prompts": ["the"],
    "log.sample_tokens": 2,
}
PMNET = VARIED | {"model.arch": "pmnet", "model.memory_size": 8, "data.mask_documents": True}
BIT = without_shape(VARIED) | {"tokenizer": "bits", "model.arch": "bit", "model.d_model": 16}
BIT |= {"model.num_layers": 2, "model.chunk_size": 8}


@pytest.fixture
def backend(monkeypatch):
    return CountingBackend(monkeypatch)


@pytest.fixture
def train(corpus, tmp_path):
    return lambda keys, name="run": kilnlm.train(keys, data=str(corpus), out=str(tmp_path / name)).out


def compile_notices(run):
    notices = json.loads(Path(run, "run.json").read_text())["notices"]
    return [notice["text"] for notice in notices if "torch.compile" in notice["text"]]


@pytest.mark.parametrize(
    ("keys", "graphs"),
    [
        (VARIED | {"data.layout": "rows", "train.seq_len": 200}, 2),  # the block, and the loss
        (VARIED | {"model.arch": "qwen3", "train.recompute": True, "train.precision": "bf16"}, 2),
        (BIT | {"model.reversible": False, "train.recompute": True}, 2),
    ],
    ids=["llama on rows", "qwen3 recomputed", "bit recomputed"],
)
def test_a_few_static_graphs_are_made_before_step_1(train, backend, monkeypatch, keys, graphs):
    at_each_step, step = [], Engine.forward_backward

    def counted(*args, **options):
        at_each_step.append((len(backend.graphs), backend.calls))
        return step(*args, **options)

    monkeypatch.setattr(Engine, "forward_backward", counted)
    run = train(keys)
    assert len(backend.graphs) == at_each_step[0][0] == graphs
    assert backend.calls > at_each_step[-1][1]
    assert not backend.dynamic_shapes() and not compile_notices(run)


def test_runs_in_another_precision_or_without_kernels_share_no_cached_graph(monkeypatch):
    """Under the same tag, torch 2.11 would serve a graph in bf16 to a run in fp16."""
    tags = set()

    def note_tag(*args):
        tags.add(torch.compiler.config.cache_key_tag)
        return args[0]

    monkeypatch.setattr(torch, "compile", lambda *args, **options: note_tag)
    keys = BIT | {"model.reversible": False, "train.device": "cpu"}
    for changes in ({}, {}, {"train.precision": "bf16"}, {"train.kernels": False}):
        engine_for(keys | {"train.precision": "fp32"} | changes).prepare_for_training(State())
    assert len(tags) == 3


def test_rows_that_are_mostly_padding_are_trimmed_and_run_eagerly(train, backend):
    train(VARIED | {"data.layout": "rows", "train.seq_len": 512, "train.context_warmup": 0, "train.steps": 1})
    assert backend.calls == 3  # two blocks and the loss, before step 1


def test_a_long_warm_up_has_a_graph_for_each_length_and_trains_as_eager_code_does(
    train, backend, monkeypatch
):
    monkeypatch.setattr("kilnlm.training.graphs.static_shapes._MIN_WARMUP_TOKENS_TO_COMPILE", 100)
    compiled = train(VARIED)
    assert sum((4, 32, 32) in graph for graph in backend.graphs) == 1
    assert len(backend.graphs) == 3 and not backend.dynamic_shapes()
    assert losses(compiled) == pytest.approx(
        losses(train(VARIED | {"train.compile": False}, "eager")), abs=1e-4
    )


def test_the_last_batch_of_an_epoch_and_a_rollback_add_no_graph(tmp_path, backend):
    keys = {"train.compile": True, "train.steps": None, "train.epochs": 1, "train.batch_size": 7}
    run = kilnlm.train(faulty_keys(tmp_path, "nan weights", **keys)).out
    assert events(run, "rollback")
    assert len(backend.graphs) == 1 and not compile_notices(run)


@pytest.mark.parametrize("half", ["forward", "backward"])
def test_a_failed_compilation_gives_one_notice_and_the_eager_result(train, backend, capsys, half):
    backend.fails = failing(half)
    run = train(VARIED)
    assert capsys.readouterr().err.count("no luck") == len(compile_notices(run)) == 1
    assert losses(run) == pytest.approx(losses(train(VARIED | {"train.compile": False}, "eager")), abs=1e-4)


def test_a_compilation_that_fails_in_a_later_step_is_told_too(train, backend, monkeypatch):
    step = Engine.optimizer_step

    def then_hook(engine, state, *args):
        step(engine, state, *args)
        if state.step == 2:
            backend.fails = failing("forward")
            engine.model.blocks()[1].mlp.register_forward_hook(lambda *_: None)

    monkeypatch.setattr(Engine, "optimizer_step", then_hook)
    assert len(compile_notices(train(VARIED))) == 1


def test_running_out_of_memory_is_not_taken_for_a_failed_compilation(train, backend, capsys):
    backend.fails = failing("forward", "CUDA out of memory")
    with pytest.raises(kilnlm.KilnError, match="Out of memory"):
        train(VARIED)
    assert "torch.compile" not in capsys.readouterr().err


def test_ranks_make_the_same_few_graphs_and_outlast_a_failure_on_one(train, corpus, tmp_path):
    fsdp = {"train.parallel": "fsdp"}
    runs = {
        "ddp": (VARIED, 2),
        "pmnet": (PMNET | fsdp, 3),
        "bit": (BIT | fsdp, 4),  # two branches, each without and with gradients
        "failing": (VARIED | fsdp | {"train.recompute": True}, 2),
    }
    jobs = [keys | {"data": str(corpus), "out": str(tmp_path / name)} for name, (keys, _) in runs.items()]
    in_ranks(2, jobs, tmp_path / "ranks", script="counting_rank.py")
    for name, (_, graphs) in runs.items():
        assert len(compile_notices(tmp_path / name)) == (name == "failing")
        for rank in (0, 1):
            counts = json.loads((tmp_path / f"{name}.{rank}.json").read_text())
            assert counts == {"graphs": graphs, "dynamic": 0}, name
    expected = pytest.approx(losses(train(VARIED | {"train.compile": False})), abs=1e-4)
    assert losses(tmp_path / "ddp") == expected and losses(tmp_path / "failing") == expected
