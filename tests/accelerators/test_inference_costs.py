"""Host syncs, casts and TF32 in evaluation and generation."""

from types import SimpleNamespace

import pytest
import stand_in
import torch
from models.tiny_models import tiny_model
from torch.utils._python_dispatch import TorchDispatchMode

import kilnlm
from kilnlm.inference.generation import Decoder, SamplingParams
from kilnlm.inference.likelihood import Suffix, score_suffixes

CARDS = [("h100", "cuda"), ("mac", "mps")]


def syncs_of(record, *files):
    return sum(sync.where.partition(":")[0] in files for sync in record.syncs)


def score(run, data, device):
    keys = {
        "train.device": device,
        "train.micro_batch_size": 1,
        "eval.max_tokens": 400,
        "eval.by_distance": True,
    }
    return kilnlm.evaluate(run, data, **keys)


@pytest.mark.parametrize(("card", "device"), CARDS)
def test_validation_waits_only_after_its_last_batch(request, trained, corpus, card, device):
    scores, record = request.getfixturevalue(card).run(score, trained, corpus, device)
    assert syncs_of(record, "evaluation.py") == syncs_of(record, "recall.py") == 1
    on_cpu = score(trained, corpus, "cpu")
    assert (scores["loss"], scores["accuracy"]) == pytest.approx(
        (on_cpu["loss"], on_cpu["accuracy"]), rel=1e-4
    )


def decode(device, sampling, stream):
    """The ids, and the host syncs that they took, over a restart of the window."""
    model = tiny_model().to(device).eval()
    model(torch.zeros(1, 1, dtype=torch.int64, device=device))  # it uploads RoPE's frequencies once
    with stand_in.recording() as record:
        ids = list(
            Decoder(model, model.vocab_size, context=16).generate([1, 2, 3], 24, sampling, stream=stream)
        )
    return ids, len(record.syncs)


@pytest.mark.parametrize(("card", "device"), CARDS)
@pytest.mark.parametrize(
    ("sampling", "stream", "syncs"),
    [(SamplingParams(0), False, 1), (SamplingParams(1.0), True, 3), (SamplingParams(1.0, 20, 0.9), True, 3)],
)
def test_generation_reads_its_tokens_several_at_a_time(request, card, device, sampling, stream, syncs):
    found, _ = request.getfixturevalue(card).run(decode, device, sampling, stream)
    assert found == (decode("cpu", sampling, stream)[0], syncs)


def score_requests(device):
    model = tiny_model().to(device).eval()
    model(torch.zeros(1, 1, dtype=torch.int64, device=device))
    suffixes = [Suffix(range(start, start + 11), 2) for start in range(30)]
    with stand_in.recording() as record:
        scores = score_suffixes(model, suffixes, context=16, batch_tokens=150)
    return [log_likelihood for log_likelihood, _ in scores], record


@pytest.mark.parametrize(("card", "device"), CARDS)
def test_requests_cost_one_sync_a_batch_and_no_copy_of_the_logits(request, card, device):
    (scores, record), _ = request.getfixturevalue(card).run(score_requests, device)
    assert scores == pytest.approx(score_requests("cpu")[0], rel=1e-4)
    assert len(record.syncs) == 2
    whole_logits = [op for op, _, shape in record.allocations if torch.Size(shape).numel() == 150 * 50]
    assert whole_logits == ["mm"]


def sample_in_training(keys):
    from kilnlm.training.trainer import Trainer

    write_samples = Trainer._write_samples
    seen = SimpleNamespace()

    def recorded(trainer):
        with stand_in.recording() as seen.record:
            write_samples(trainer)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Trainer, "_write_samples", recorded)
        kilnlm.train(keys)
    return seen.record


def test_a_sample_in_training_casts_no_weights_and_waits_once(h100, tiny):
    keys = {"train.device": "cuda", "train.precision": "bf16", "train.steps": 1, "eval.max_tokens": 64}
    record, _ = h100.run(sample_in_training, tiny | keys | {"log.prompts": ["the"], "log.sample_tokens": 12})
    assert record.launches("mm") > 12
    assert not [dtypes for _, dtypes in record.operators if "bfloat16" in dtypes]
    assert len(record.syncs) == 1


class MatmulPrecisions(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.overloadpacket is torch.ops.aten.mm:
            self.seen.add(torch.backends.cuda.matmul.fp32_precision)
        return operator(*args, **kwargs or {})


def precisions_in_inference(run, data, setting):
    torch.set_float32_matmul_precision(setting)  # `train` leaves "high"
    with MatmulPrecisions() as precisions:
        kilnlm.evaluate(run, data, **{"eval.max_tokens": 64})
        kilnlm.generate(run, "the", max_new_tokens=2)
        score_suffixes(kilnlm.load(run, device="cuda"), [Suffix([1, 2], 1)], context=8, batch_tokens=8)
    return precisions.seen, torch.get_float32_matmul_precision()


@pytest.mark.parametrize("setting", ["highest", "high"])
def test_float32_is_not_tf32_and_the_callers_setting_stays(h100, trained, corpus, setting):
    found, _ = h100.run(precisions_in_inference, trained, corpus, setting)
    assert found == ({"ieee"}, setting)
