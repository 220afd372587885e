"""A term beside the cross-entropy is trained on, but is no part of any loss that is shown."""

import json

import pytest
import torch
import torch.nn.functional as F
from running import rows, same_weights, without_shape
from torch import nn

import kilnlm
from kilnlm import LanguageModel, Output

SMALL = {
    "vocab_size": 257,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
MOE = SMALL | {"model_type": "mixtral", "num_local_experts": 4, "output_router_logits": True}
BAMBA = SMALL | {
    "model_type": "bamba",
    "attn_layer_indices": [0],
    "mamba_n_heads": 4,
    "time_step_limit": [0.0, 100.0],
}


class WithZLoss(LanguageModel):
    def __init__(self, vocab_size, weight, declares):
        super().__init__()
        self.weight, self.declares = weight, declares
        self.embedding, self.head = nn.Embedding(vocab_size, 16), nn.Linear(16, vocab_size)

    def forward(self, input_ids, *, targets=None, **unused):
        logits = self.head(self.embedding(input_ids))
        if targets is None:
            return Output(logits=logits)
        cross_entropy = F.cross_entropy(logits.mT, targets, reduction="sum")
        loss = cross_entropy + self.weight * logits.logsumexp(-1).square().sum()
        return Output(loss=loss, metrics={"cross_entropy_sum": cross_entropy} if self.declares else {})


def own_model(weight, declares=True):
    return {"model.arch": f"{__file__}:WithZLoss", "model.weight": weight, "model.declares": declares}


def hf_model(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return {"model.arch": "hf", "model.config": str(folder / "config.json")}


@pytest.mark.parametrize(
    "model",
    [
        lambda folder, weight: hf_model(folder, MOE | {"router_aux_loss_coef": 10 * weight}),
        lambda folder, weight: hf_model(folder, BAMBA | {"z_loss_coefficient": weight}),
        lambda folder, weight: own_model(weight),
    ],
    ids=["load balancing", "z-loss", "own model"],
)
def test_the_term_is_trained_on_and_logged_apart(tiny, tmp_path, model):
    keys = without_shape(tiny) | {"train.steps": 2, "train.micro_batch_size": 4, "log.sample_tokens": 1}
    plain = kilnlm.train(keys | model(tmp_path, 0.0) | {"out": str(tmp_path / "plain")}).out
    with_term = kilnlm.train(keys | model(tmp_path, 0.02)).out
    first, first_with_term = rows(plain / "metrics.jsonl")[0], rows(with_term / "metrics.jsonl")[0]
    for metric in ("loss", "perplexity"):
        assert first_with_term[metric] == pytest.approx(first[metric], rel=1e-4)
    assert first_with_term["aux_loss"] > 0.2
    assert not same_weights(plain, with_term)


@pytest.mark.parametrize(
    "model",
    [
        lambda folder: hf_model(folder, MOE | {"router_aux_loss_coef": 0.2}),
        lambda folder: own_model(0.02, False),
    ],
    ids=["load balancing", "a term that is not declared"],
)
def test_evaluation_gives_the_cross_entropy_of_the_logits(tiny, tmp_path, model):
    text = "the cat sees the hill."
    (tmp_path / "val.txt").write_text(text)
    keys = {"data.val": str(tmp_path / "val.txt"), "train.steps": 2, "log.sample_tokens": 1}
    run = kilnlm.train(without_shape(tiny) | keys | model(tmp_path))
    ids = torch.tensor([[*text.encode(), 256]])
    logits = kilnlm.load(run.out, trust_remote_code=True)(ids[:, :-1]).logits
    expected = F.cross_entropy(logits.mT, ids[:, 1:]).item()
    assert run.metrics["val_loss"] == pytest.approx(expected, abs=1e-4)
    scored = kilnlm.evaluate(run.out, data=keys["data.val"], trust_remote_code=True)
    assert scored["loss"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("weight", "declares", "is_told"), [(0.02, False, True), (0.02, True, False), (0, False, False)]
)
def test_a_term_that_is_not_declared_is_pointed_out(tiny, capsys, weight, declares, is_told):
    kilnlm.train(without_shape(tiny) | own_model(weight, declares) | {"train.steps": 1})
    assert ("terms beside the cross-entropy" in capsys.readouterr().err) == is_told
