import warnings

import pytest
import torch
from running import losses, stopped, without_shape

import kilnlm
from kilnlm.training.engine import Engine

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device"),
]
CUDA = {"train.device": "cuda", "devices": 1}


@pytest.mark.parametrize(
    ("keys", "tolerance"),
    [
        ({"train.precision": "fp32"}, 0.02),
        ({"train.precision": "bf16"}, 0.1),
        ({"train.precision": "fp16"}, 0.1),
        ({"train.compile": True, "train.recompute": True}, 0.1),
        ({"data.mask_documents": True}, 0.1),
        ({"model.arch": "pmnet", "model.sliding_window": 8}, 0.1),
    ],
)
def test_the_gpu_learns_what_the_cpu_does_and_resumes(tiny, tmp_path, keys, tolerance):
    on_cpu = {"train.precision": "fp32", "train.compile": False, "out": str(tmp_path / "cpu")}
    stopped(tiny | keys | CUDA, 5)
    run = kilnlm.resume(tiny["out"])
    assert losses(run.out) == pytest.approx(losses(kilnlm.train(tiny | keys | on_cpu).out), abs=tolerance)
    assert kilnlm.generate(run.out, "the", device="cuda", max_new_tokens=4, temperature=0).startswith("the")


def test_the_reversible_model_learns_with_dropout(tiny):
    keys = without_shape(tiny) | CUDA | {"model.arch": "bit", "model.chunk_size": 16, "tokenizer": "bits"}
    assert kilnlm.train(keys | {"train.steps": 100}).metrics["val_loss"] < 0.62


def test_a_step_waits_for_the_device_once(tiny, monkeypatch):
    counts, forward_backward = [], Engine.forward_backward

    def counting(*arguments, **options):
        torch.cuda.set_sync_debug_mode("warn")
        with warnings.catch_warnings(record=True, action="always") as caught:
            outcome = forward_backward(*arguments, **options)
        torch.cuda.set_sync_debug_mode("default")
        counts.append(sum("synchroniz" in str(warning.message) for warning in caught))
        return outcome

    monkeypatch.setattr(Engine, "forward_backward", counting)
    kilnlm.train(tiny | CUDA | {"train.micro_batch_size": 2})
    assert set(counts[1:]) == {1}


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there is only one CUDA device")
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_two_gpus_give_the_losses_of_one(tiny, tmp_path, parallel):
    two = kilnlm.train(tiny | CUDA | {"devices": 2, "train.parallel": parallel})
    assert losses(two.out) == pytest.approx(
        losses(kilnlm.train(tiny | CUDA | {"out": str(tmp_path / "one")}).out), abs=0.1
    )
