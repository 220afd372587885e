"""Real gloo processes on loopback."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack

import psutil
import pytest
import torch
from faulty import faulty_keys
from running import (
    TINY,
    events,
    in_ranks,
    losses,
    options,
    rows,
    same_weights,
    wait_for_step,
    weights,
    without_shape,
)

import kilnlm
from kilnlm.runtime.launch import Placement, find_placement

BASE = TINY | {
    "train.steps": 20,
    "train.batch_size": 7,
    "eval.max_tokens": 32,
    "log.prompts": ["the"],
    "log.sample_tokens": 3,
}
KINDS = {
    "adamw": BASE
    | {"optim.name": "adamw", "data.layout": "rows", "train.seq_len": 80, "model.tie_word_embeddings": False},
    "muon": BASE,
    "sampled": BASE
    | {
        "model.hidden_size": 64,
        "model.num_attention_heads": 2,
        "model.num_key_value_heads": 1,
        "train.steps": 6,
    }
    | {"train.induction_init": True, "train.sampled_softmax": 24, "optim.sparse_embedding": True},
    "pmnet": BASE | {"model.arch": "pmnet", "model.memory_size": 8, "optim.name": "adamw", "train.steps": 6},
    "bit": without_shape(BASE)
    | {
        "model": {"arch": "bit", "d_model": 16, "num_layers": 2, "dropout": 0, "chunk_size": 8},
        "tokenizer": "bits",
    }
    | {"optim.name": "adamw", "train.steps": 6, "log.sample_tokens": 1},
    "hf": BASE
    | {
        "model": {"arch": "hf", "model_type": "mistral", "intermediate_size": 48},
        "optim.name": "adamw",
        "train.steps": 6,
    },
}
# Each is trained in parts, on these ranks and layouts. A run that is left unfinished ends in one process.
JOURNEYS = {
    f"{kind} {name}": (kind, legs)
    for kind in ("adamw", "muon")
    for name, legs in {
        "ddp 2": [(2, "ddp", None)],
        "fsdp 2, accumulating": [(2, "fsdp", None)],
        "ddp 3, accumulating": [(3, "ddp", None)],
        "fsdp 3": [(3, "fsdp", None)],
        "hsdp 2x2, accumulating": [(4, "hsdp", None)],
        "through every layout": [
            (1, "ddp", 2),
            (2, "fsdp", 5),
            (2, "ddp", 8),
            (3, "fsdp", 11),
            (4, "hsdp", 15),
        ],
    }.items()
} | {
    f"{kind} sharded": (kind, [(2, "fsdp", 2), (2, "ddp", 4), (2, "fsdp", None)])
    for kind in ("sampled", "pmnet", "bit", "hf")
}


@pytest.fixture(scope="module")
def runs(corpus, trained, tmp_path_factory):
    folder, jobs = tmp_path_factory.mktemp("ranks"), {count: [] for count in (1, 2, 3, 4)}
    for name, (kind, legs) in JOURNEYS.items():
        for count, parallel, stop in legs:
            keys = {
                "data": str(corpus),
                "out": str(folder / name),
                "train.parallel": parallel,
                "train.stop_at_step": stop,
            }
            jobs[count].append(
                KINDS[kind] | keys | ({"train.micro_batch_size": 1} if "accumulating" in name else {})
            )
    sharded = {"data": str(corpus), "train.parallel": "fsdp"}
    jobs[2] += [
        faulty_keys(folder, "nan gradient", out=str(folder / "nan"), **{"train.parallel": "fsdp"}),
        faulty_keys(folder, "spike", out=str(folder / "spike"), **{"guard.patience": 4, "train.steps": 34}),
        BASE | sharded | {"out": str(folder / "bf16"), "train.precision": "bf16"},
        BASE | sharded | {"out": str(folder / "fp16"), "train.precision": "fp16"},
        BASE
        | sharded
        | {"out": str(folder / "pretrained"), "model.init_from": str(trained), "tokenizer": None},
        BASE
        | {
            "data": str(corpus),
            "out": str(folder / "budget"),
            "train.steps": None,
            "budget": "10m",
            "data.max_rows": 8,
        },
        *(BASE | sharded | {"out": str(folder / "exact"), "train.stop_at_step": stop} for stop in (9, None)),
        BASE | sharded | {"out": str(folder / "unbroken")},
    ]
    for kind, keys in KINDS.items():
        kilnlm.train(keys, data=corpus, out=folder / kind)
    for keys in jobs.pop(1):
        with pytest.raises(kilnlm.Stopped):
            kilnlm.train(keys)
    for count, some in jobs.items():
        in_ranks(count, some, folder / f"jobs {count}")
    return folder


@pytest.mark.parametrize("name", JOURNEYS)
def test_any_layout_gives_the_losses_of_one_process(runs, name):
    kind = JOURNEYS[name][0]
    run, tolerance = kilnlm.resume(runs / name), 1e-3 if kind in ("muon", "sampled") else 1e-5
    for ours, alone in zip(rows(run.out / "metrics.jsonl"), rows(runs / kind / "metrics.jsonl"), strict=True):
        assert (ours["tokens"], ours["lr"]) == (alone["tokens"], alone["lr"])
        for key in alone.keys() & {"loss", "val_loss", "symbiosis"}:
            assert ours[key] == pytest.approx(alone[key], abs=tolerance)
        assert ours["grad_norm"] == pytest.approx(alone["grad_norm"], rel=100 * tolerance)
    torch.testing.assert_close(weights(run.out), weights(runs / kind), rtol=0, atol=5e-3)
    assert rows(run.out / "samples.jsonl")[-1]["text"] == rows(runs / kind / "samples.jsonl")[-1]["text"]


def test_a_sharded_resume_is_exact_and_each_rank_saves_a_share(runs):
    assert same_weights(runs / "exact", runs / "unbroken")
    sizes = [path.stat().st_size for path in runs.glob("exact/checkpoints/step-00000020/weights-*")]
    assert len(sizes) == 2 and max(sizes) < 0.6 * (runs / "exact/model/model.safetensors").stat().st_size


def test_a_fault_on_one_rank_is_met_by_all(runs):
    assert len(events(runs / "nan", "skip")) == len(events(runs / "spike", "rollback")) == 1
    assert losses(runs / "nan")[-1] < losses(runs / "nan")[0]
    assert max(losses(runs / "spike")) < 7


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_sharded_low_precision(runs, precision):
    assert losses(runs / precision) == pytest.approx(losses(runs / "muon"), abs=0.1)
    assert {tensor.dtype for tensor in weights(runs / precision).values()} == {torch.float32}


def test_shards_load_a_pretrained_model_and_ranks_keep_a_budget(runs):
    assert losses(runs / "pretrained")[0] < 1.5
    log = rows(runs / "budget/metrics.jsonl")
    assert log[-1]["lr"] < log[0]["lr"] and (runs / "budget/model").exists()


def test_two_nodes_finish_after_a_worker_is_killed_and_restarted(tiny, tmp_path):
    keys = tiny | {"train.steps": 100, "checkpoint.every": 5, "optim.name": "adamw", "train.timeout": "30s"}
    alone = kilnlm.train(keys | {"out": str(tmp_path / "alone")})
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{port}", "--local-addr=127.0.0.1"]
    words = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nnodes=2",
        "--max-restarts=3",
        *meeting,
        "-m",
        "kilnlm",
    ]
    with ExitStack() as stack:
        log = stack.enter_context((tmp_path / "log").open("w"))
        agents = [
            subprocess.Popen([*words, "train", *options(keys)], stdout=log, stderr=log) for _ in range(2)
        ]
        for agent in agents:
            stack.callback(agent.terminate)
        wait_for_step(keys["out"], 12, agents[0])
        psutil.Process(agents[1].pid).children()[0].kill()
        assert [agent.wait(200) for agent in agents] == [0, 0], (tmp_path / "log").read_text()
    assert events(keys["out"], "resume")
    assert losses(keys["out"]) == pytest.approx(losses(alone.out), abs=1e-4)


def test_slurms_variables_place_a_rank(monkeypatch):
    job = {
        "STEP_NUM_TASKS": 16,
        "STEP_NUM_NODES": 2,
        "PROCID": 9,
        "LOCALID": 1,
        "JOB_ID": 12345,
        "STEP_NODELIST": "gpu[07-08]",
    }
    monkeypatch.setattr(os, "environ", {f"SLURM_{key}": str(value) for key, value in job.items()})
    assert find_placement() == Placement(9, 16, 1, 8, "tcp://gpu07:22345")
