"""A model that Python gives as a class, a factory or an instance."""

import copy
import json

import pytest
import torch
import torch.nn.functional as F
import transformers
from running import losses, same_weights, weights, without_shape
from torch import nn

import kilnlm
from kilnlm import UserError


class Bigram(nn.Module):
    def __init__(self, vocab_size, width=16):
        super().__init__()
        self.embedding, self.dropout = nn.Embedding(vocab_size, width), nn.Dropout(0.1)
        self.head = nn.Linear(width, vocab_size)

    def forward(self, ids):
        return self.head(self.dropout(self.embedding(ids))), None


def seeded(build):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return build()


def gpt2():
    return transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=257, n_embd=16, n_layer=1, n_head=2)
    )


@pytest.fixture
def keys(tiny):
    return without_shape(tiny) | {"log.sample_tokens": 2}


@pytest.mark.parametrize(
    "make",
    [
        lambda: Bigram,
        lambda: lambda vocab_size: Bigram(vocab_size, 8),
        lambda: lambda: Bigram(300),
        lambda: seeded(lambda: Bigram(257)),
    ],
    ids=["class", "factory", "factory of one size", "instance"],
)
def test_it_learns_resumes_exactly_and_loads(keys, tmp_path, make):
    whole = kilnlm.train(keys, model=make(), out=str(tmp_path / "whole"))
    with pytest.raises(kilnlm.Stopped):
        kilnlm.train(keys | {"train.stop_at_step": 5}, model=make())
    resumed = kilnlm.resume(keys["out"], model=make())
    assert losses(resumed.out) == losses(whole.out) and same_weights(resumed.out, whole.out)
    assert losses(whole.out)[-1] < losses(whole.out)[0] - 0.5
    loaded = kilnlm.load(whole.out, architecture=make())
    torch.testing.assert_close(dict(loaded.state_dict()), weights(whole.out), atol=0, rtol=0)
    assert kilnlm.generate(loaded, "the", max_new_tokens=2).startswith("the")


def test_an_instance_starts_from_its_weights_and_gets_the_trained_ones(keys, tmp_path):
    (val := tmp_path / "val.txt").write_text("the cat sees the hill.")
    ids = torch.tensor([*val.read_bytes(), 256])
    model = Bigram(257).eval()
    model.embedding.requires_grad_(False)
    before = copy.deepcopy(model)
    run = kilnlm.train(keys, model=model, val=str(val))
    for row, module in ((run.history[0], before), (run.metrics, model)):
        assert row["val_loss"] == pytest.approx(
            F.cross_entropy(module(ids[:-1])[0], ids[1:]).item(), abs=1e-5
        )
    assert run.history[0]["step"] == 0 and not model.training
    assert model.embedding.weight.equal(before.embedding.weight) and not model.head.weight.equal(
        before.head.weight
    )


def test_a_stock_transformers_instance_is_exported_for_transformers(keys):
    model = gpt2()
    run = kilnlm.train(keys | {"train.steps": 2}, model=model)
    ids = torch.arange(9)[None]
    for loaded in (transformers.AutoModelForCausalLM.from_pretrained(run.model), kilnlm.load(run.out)):
        torch.testing.assert_close(loaded(ids).logits, model.eval()(ids).logits)


@pytest.mark.parametrize("family", ["transformers", "built-in"])
def test_a_model_with_a_replaced_part_is_not_exported_as_the_stock_one(keys, trained, family):
    if family == "transformers":
        model = gpt2()
        model.transformer.h[0].mlp.act = nn.Tanh()
    else:
        model = kilnlm.load(trained)
        model.model.norm = nn.Sequential(model.model.norm, nn.Tanh())
        keys |= {"tokenizer": str(trained / "model")}
    run = kilnlm.train(keys | {"train.steps": 2}, model=model)
    assert json.loads((run.model / "config.json").read_text())["model_type"] == "kilnlm_own"
    with pytest.raises(UserError, match=r"architecture=\.\.\. to kilnlm\.load"):
        kilnlm.load(run.out, trust_remote_code=True)
    ids = torch.arange(9)[None]
    torch.testing.assert_close(kilnlm.load(run.out, architecture=model)(ids).logits, model.eval()(ids).logits)


def test_a_loaded_model_keeps_its_weights_and_needs_its_tokenizer(keys, trained, capsys):
    del keys["tokenizer"]
    with pytest.raises(UserError, match="needs that tokenizer"):
        kilnlm.train(keys, model=kilnlm.load(trained))
    run = kilnlm.train(
        keys | {"train.steps": 1}, model=kilnlm.load(trained), tokenizer=str(trained / "model")
    )
    assert run.history[0]["val_loss"] < 2 and "those for a model from scratch" in capsys.readouterr().err
    assert json.loads((run.model / "config.json").read_text())["model_type"] == "llama"


def test_what_a_module_defines_is_found_again_by_name(keys):
    with pytest.raises(kilnlm.Stopped):
        kilnlm.train(keys | {"train.stop_at_step": 2, "model.width": 4}, model=Bigram)
    run = kilnlm.resume(keys["out"])
    assert kilnlm.load(run.out, trust_remote_code=True).head.in_features == 4
    assert kilnlm.plan(keys | {"model.width": 4}, model=Bigram)["parameters"] == 257 * 9


class LastOnly(Bigram):
    def forward(self, ids):
        return super().forward(ids[:, -1:])


class Peeks(Bigram):
    def forward(self, ids):
        return super().forward(ids.roll(-1, 1))


SHARED = Bigram(257)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": LastOnly}, "logits of every position"),
        ({"model": Peeks}, "not causal"),
        ({"model": lambda: SHARED}, "the same model each time"),
        ({"model": lambda: 3}, "should return a torch module"),
        ({"model": Bigram(257), "model.width": 8}, "built already"),
        ({"model": Bigram(100)}, "the tokenizer's vocabulary size is 257"),
        ({"model": Bigram, "model.arch": "llama"}, "Give only one"),
        ({"model": Bigram(257), "devices": 2}, "torchrun"),
    ],
)
def test_mistakes(keys, arguments, message):
    with pytest.raises(UserError, match=message):
        kilnlm.train(keys, **arguments)
