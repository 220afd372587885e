import copy
import io
import shutil

import pytest
import torch
from model_folders import VARIATIONS, Variation, write_model_folder
from peft import LoraConfig, get_peft_model
from torch import nn

import kilnlm
from kilnlm import Output, UserError


def greedy(model, **options):
    return kilnlm.generate(model, "the cat", temperature=0, max_new_tokens=12, **options)


def loss(model, corpus):
    return kilnlm.evaluate(model, corpus, eval={"max_tokens": 256})["loss"]


def test_a_loaded_module_gives_what_its_path_gives(trained, corpus):
    model = kilnlm.load(trained)
    assert greedy(model) == greedy(trained)
    assert loss(model, corpus) == pytest.approx(loss(trained, corpus), abs=1e-5)


@pytest.mark.parametrize("variation", [VARIATIONS["llama3_instruct"], Variation(model_type="mistral")])
def test_so_does_another_programs_model(tmp_path, variation):
    folder = write_model_folder(tmp_path / "model", variation)
    assert greedy(kilnlm.load(folder)) == greedy(folder)


def test_hooks_fire_on_every_linear_layer(trained, corpus):
    model = kilnlm.load(trained)
    layers = {module for module in model.modules() if isinstance(module, nn.Linear)}
    called = set()
    for layer in layers:
        layer.register_forward_hook(lambda module, *_: called.add(module))
    for use in (lambda: model(torch.tensor([[1, 2]])), lambda: greedy(model), lambda: loss(model, corpus)):
        called.clear()
        use()
        assert called == layers and len(layers) == 15


@pytest.mark.parametrize("task_type", [None, "CAUSAL_LM"])
def test_an_adapter_counts_and_the_module_is_left_as_it_was(trained, corpus, task_type):
    torch.manual_seed(0)
    config = LoraConfig(
        target_modules=r".*_proj", init_lora_weights=False, lora_dropout=0.9, task_type=task_type
    )
    model = get_peft_model(kilnlm.load(trained), config).train()
    model.blocks()[0].eval()

    def state():
        return [(type(module), module.training) for module in model.modules()]

    before = state()
    chunks = kilnlm.stream(model, "the cat")
    next(chunks)
    assert state() == before
    text, adapted_loss = greedy(model), loss(model, corpus)
    assert state() == before
    assert adapted_loss > loss(trained, corpus) + 0.1
    merged = model.merge_and_unload().eval()
    assert (text, adapted_loss) == (greedy(merged), pytest.approx(loss(merged, corpus), abs=1e-4))


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, input_ids, **options):
        return Output(logits=0 * self.inner(input_ids, **options).logits)


def test_a_wrapper_is_called_and_not_bypassed(trained, corpus):
    scored = kilnlm.evaluate(Wrapper(kilnlm.load(trained)), corpus, eval={"max_tokens": 64})
    assert scored["perplexity"] == pytest.approx(300)


def test_a_module_and_its_copies_keep_their_tokenizer(trained, tmp_path, monkeypatch):
    shutil.copytree(trained / "model", tmp_path / "model")
    monkeypatch.chdir(tmp_path)
    model = kilnlm.load("model")
    monkeypatch.chdir(trained)
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    assert greedy(torch.load(file, weights_only=False)) == greedy(trained)
    shutil.rmtree(tmp_path / "model")
    assert greedy(model) == greedy(copy.deepcopy(model)) == greedy(trained)


def test_a_module_that_cannot_be_used_gets_one_message(trained):
    with pytest.raises(UserError, match=r"holds 0 models from kilnlm\.load"):
        greedy(nn.Linear(2, 2))
    with pytest.raises(UserError, match=r"Sequential\.forward cannot stand in"):
        greedy(nn.Sequential(kilnlm.load(trained)))
    with pytest.raises(UserError, match="the module is on cpu"):
        greedy(kilnlm.load(trained), device="cuda")
