"""A model that Python gives as a class, a factory or an instance."""

import copy
import json
import math

import pytest
import torch
import torch.nn.functional as F
import transformers
from running import losses, same_weights, weights, without_shape
from safetensors.torch import load_file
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


@pytest.mark.parametrize("family", ["transformers", "hook", "built-in"])
def test_a_model_with_a_replaced_part_is_not_exported_as_the_stock_one(keys, trained, family):
    if family == "transformers":
        model = gpt2()
        model.transformer.h[0].mlp.act = nn.Tanh()
    elif family == "hook":
        model = gpt2()
        model.transformer.ln_f.register_forward_hook(lambda module, inputs, output: 4 * output)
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


class Stacked(Bigram):
    def __init__(self, vocab_size, activation=nn.ReLU):
        super().__init__(vocab_size)
        self.recurrent = nn.GRU(16, 16, batch_first=True)
        self.blocks = nn.Sequential(*(nn.Sequential(nn.Linear(16, 16), activation()) for _ in range(3)))
        self.temperature = 1.0

    def train(self, mode=True):
        super().train(mode)
        self.dropout.eval()
        return self

    def forward(self, ids):
        assert not self.dropout.training
        return self.head(self.blocks(self.recurrent(self.embedding(ids))[0])) / self.temperature


def test_muon_trains_every_hidden_matrix_and_a_callback_reaches_the_module(keys, tmp_path):
    class Flattens(kilnlm.Callback):
        def on_step(self, run):
            assert run.model.blocks() == list(run.model.inner.blocks)
            run.model.temperature *= 1e6

    run = kilnlm.train(keys | {"model": Stacked, "train.steps": 2}, callbacks=Flattens())
    assert run.metrics["loss"] == pytest.approx(math.log(257), abs=1e-4)
    slots = load_file(run.out / "checkpoints/step-00000002/optimizer-00000.safetensors")
    under_muon = {slot.removesuffix(".momentum") for slot in slots if slot.endswith(".momentum")}
    recurrent = {"recurrent.weight_ih_l0", "recurrent.weight_hh_l0"}
    assert under_muon == recurrent | {f"blocks.{index}.0.weight" for index in range(3)}


def test_a_learning_rate_that_reaches_no_weight_is_warned_of(keys, capsys):
    kilnlm.plan(keys | {"optim.lr": 0.1}, model=Bigram)
    assert "optim.lr has no effect" in capsys.readouterr().err


def test_another_model_of_the_same_name_and_shapes_is_refused(keys, capsys, monkeypatch):
    def train(activation, **more):
        return kilnlm.train(keys | more, model=lambda vocab_size: Stacked(vocab_size, activation))

    with pytest.raises(kilnlm.Stopped):
        train(nn.ReLU, **{"train.stop_at_step": 2})
    for _ in ("stopped", "finished"):
        with pytest.raises(UserError, match=r"had \(1\): ReLU\(\), where this one has \(1\): Tanh"):
            train(nn.Tanh)
        train(nn.ReLU)
    monkeypatch.setattr(kilnlm, "__version__", "99")
    train(nn.Tanh)
    assert "A library was upgraded" in capsys.readouterr().err


def test_a_transformers_instance_finds_its_finished_run(keys):
    model, keys = gpt2(), keys | {"train.steps": 2}
    assert kilnlm.train(keys, model=model) == kilnlm.train(keys, model=model)
    model.config.scale_attn_weights = False
    with pytest.raises(UserError, match="scale_attn_weights=False"):
        kilnlm.train(keys, model=model)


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
