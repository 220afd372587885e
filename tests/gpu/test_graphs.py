"""Compilation and CUDA graphs on a real GPU."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from models.tiny_models import assert_alike, loss_and_gradients, random_ids, tiny_model
from running import events, losses, stopped

import kilnlm
from kilnlm.kernels import CapturedPass, Compilation, missing_compile_tool
from kilnlm.models.protocol import Output

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device"),
]
# 4,096 tokens a micro batch: above 3,072 the embedding's backward pass takes other kernels, which sort.
KEYS = {
    "train.device": "cuda",
    "devices": 1,
    "model.hidden_size": 128,
    "model.num_attention_heads": 2,
    "model.num_key_value_heads": 1,
    "train.seq_len": 128,
    "train.batch_size": 64,
    "train.micro_batch_size": 32,
    "train.context_warmup": 0.2,
    "eval.every": 4,
}
EAGER = {"train.compile": False, "train.cuda_graphs": False}


@pytest.fixture
def replays(monkeypatch):
    graphs, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(
        torch.cuda.CUDAGraph, "replay", lambda graph: graphs.append(id(graph)) or replay(graph)
    )
    return graphs


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"train.precision": "fp16", "train.sampled_softmax": 64},
        {"train.compile": True, "train.sampled_softmax": 64},
        {"train.compile": True, "data.mask_documents": True},
    ],
    ids=["replayed", "sampled in fp16", "sampled, compiled and replayed", "compiled with document masks"],
)
def test_graphs_train_as_eager_code_does_and_nothing_falls_back(tiny, tmp_path, replays, keys):
    if keys.get("train.compile") and (missing := missing_compile_tool(torch.device("cuda"))):
        pytest.skip(missing)
    keys = tiny | KEYS | {"train.cuda_graphs": True} | keys
    eager = kilnlm.train(keys | EAGER | {"out": str(tmp_path / "eager")}).out
    torch.compiler.reset()
    graphs_before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    stopped(keys, 7)
    run = kilnlm.train(keys).out
    notices = json.loads((run / "run.json").read_text())["notices"]
    assert [one for one in notices if "failed" in one["text"]] == events(run, "fallback") == []
    assert losses(run) == pytest.approx(losses(eager), abs=0.05)
    assert bool(replays) != ("data.mask_documents" in keys)
    graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"] - graphs_before
    assert graphs == (2 if keys.get("train.compile") else 0)


def test_a_compiled_reversible_model_draws_the_same_dropout_masks_in_both_passes():
    if missing := missing_compile_tool(torch.device("cuda")):
        pytest.skip(missing)
    model = tiny_model("bit", d_model=64, chunk_size=None, overlap=0, dropout=0.2).cuda()
    ids = random_ids(model, 2, 65).cuda()
    torch.manual_seed(0)
    eager = loss_and_gradients(model, ids)
    compilation = Compilation(model)
    torch.manual_seed(0)
    assert_alike(loss_and_gradients(model, ids), eager, 0.05)  # TF32 may be on
    assert compilation.failure is None


def test_the_gpu_works_on_after_cuda_has_voided_a_capture():
    """In a process of its own, which no other test needs afterwards."""
    script = f"import runpy; runpy.run_path({__file__!r})['void_a_capture']()"
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[1], check=True, timeout=120)


def void_a_capture():
    device = torch.device("cuda", 0)
    weight = torch.ones(4, device=device, requires_grad=True)

    def run(arguments, scale):
        loss = (weight * arguments["x"]).sum()
        (loss * scale).backward()
        if torch.cuda.is_current_stream_capturing():
            loss.item()
        return Output(loss=loss.detach())

    with pytest.raises(RuntimeError, match="captur"):
        CapturedPass(run, {"x": torch.ones(4, device=device)}, [weight], device)
    assert torch.cuda.current_stream(device) == torch.cuda.default_stream(device)
    assert torch.rand(1000, device=device).mean().item() == pytest.approx(0.5, abs=0.1)
    torch.cuda.empty_cache()
