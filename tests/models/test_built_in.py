"""A built-in model is plain PyTorch: hooks, peft, copying and pickling work on it."""

import copy
import io

import pytest
import torch
import transformers
from models.tiny_models import SHAPES, cached_logits, random_ids, tiny_model
from peft import LoraConfig, PeftModel, get_peft_model
from torch import nn

import kilnlm
from kilnlm.kernels import apply_kernels

with_and_without_kernels = pytest.mark.parametrize("kernels", [False, True], ids=["plain", "with kernels"])


def build(arch, kernels, **changes):
    model = tiny_model(arch, **changes).eval()
    if kernels:
        apply_kernels(model)
    return model


def test_a_loaded_model_is_plain(trained):
    modules = list(kilnlm.load(trained).modules())
    assert not any(type(module).__module__.startswith("kilnlm.kernels") for module in modules)
    assert sum(type(module) is nn.Linear for module in modules) == 2 * 7 + 1


@with_and_without_kernels
@pytest.mark.parametrize("arch", SHAPES)
def test_a_hook_on_any_one_module_fires_for_logits_loss_and_decoding(arch, kernels):
    model = build(arch, kernels)
    ids = random_ids(model, 2, 40)
    unused = ("head_loss", "full_attention")  # one runs only with targets, the other only without chunks
    for name, module in model.named_modules():
        if isinstance(module, nn.ModuleList | nn.ParameterList) or name.endswith(unused):
            continue
        outputs = []
        with module.register_forward_hook(lambda _, inputs, output, outputs=outputs: outputs.append(output)):
            model(ids)
            model(ids, targets=ids)
            cached_logits(model, ids[:1, :2])
        assert len(outputs) >= 4, name
        if isinstance(module, nn.Linear):
            assert [output.shape[:2] for output in outputs] == [(2, 40), (2, 40), (1, 1), (1, 1)], name


@with_and_without_kernels
@pytest.mark.parametrize("task_type", [None, "CAUSAL_LM"])
@pytest.mark.parametrize("arch", SHAPES)
def test_lora_on_all_linear_layers_trains_and_merges(arch, task_type, kernels):
    base = build(arch, kernels, **{} if arch == "bit" else {"tie_word_embeddings": False})
    ids = random_ids(base, 2, 40)
    before = base(ids).logits.detach()
    linear_layers = sum(isinstance(module, nn.Linear) for module in base.modules())
    torch.manual_seed(0)
    model = get_peft_model(base, LoraConfig(target_modules="all-linear", task_type=task_type))
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], 1e-3)
    losses = []
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(model(ids[:, :-1], targets=ids[:, 1:]).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0]
    trained = [weight.any() for name, weight in model.named_parameters() if "lora_B" in name]
    assert len(trained) == linear_layers and all(trained)

    after = model(ids).logits.detach()
    assert (after - before).abs().max() > 1e-2
    torch.testing.assert_close(cached_logits(model, ids[:1, :6]), after[:1, :6], rtol=0, atol=2e-4)
    torch.testing.assert_close(model.merge_and_unload()(ids).logits, after, rtol=0, atol=2e-4)


@pytest.mark.parametrize("targets", [["q_proj", "v_proj"], r".*_proj"])
def test_a_saved_adapter_gives_the_same_on_transformers_llama(trained, tmp_path, targets):
    torch.manual_seed(0)
    config = LoraConfig(target_modules=targets, init_lora_weights=False, task_type="CAUSAL_LM")
    ours = get_peft_model(kilnlm.load(trained), config)
    ours.save_pretrained(tmp_path)
    base = transformers.AutoModelForCausalLM.from_pretrained(trained / "model")
    ids = random_ids(ours, 2, 40)
    before = base(ids).logits
    theirs = PeftModel.from_pretrained(base, tmp_path)
    expected = theirs(ids).logits
    assert (expected - before).abs().max() > 1e-2
    for model in (ours, PeftModel.from_pretrained(kilnlm.load(trained), tmp_path)):
        torch.testing.assert_close(model(ids).logits, expected, rtol=0, atol=1e-4)
    torch.testing.assert_close(ours.merge_and_unload().state_dict(), theirs.merge_and_unload().state_dict())


def test_peft_warns_before_it_merges_into_a_tied_head():
    model = get_peft_model(tiny_model(), LoraConfig(target_modules="all-linear"))
    with pytest.warns(UserWarning, match="tie_word_embeddings"):
        model.merge_and_unload()


@pytest.mark.parametrize("arch", SHAPES)
def test_an_argument_of_transformers_is_refused_and_not_ignored(arch):
    model = tiny_model(arch)
    ids = random_ids(model, 1, 4)
    with pytest.raises(TypeError, match=r"does not take labels.*targets"):
        model(ids, labels=ids)


@with_and_without_kernels
@pytest.mark.parametrize("arch", SHAPES)
def test_a_copy_and_a_pickle_run_on_their_own_weights(arch, kernels):
    model = build(arch, kernels)
    ids = random_ids(model, 2, 40)
    expected = model(ids, targets=ids).loss
    file = io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    copies = [copy.deepcopy(model), torch.load(file, weights_only=False)]
    for parameter in model.parameters():
        parameter.detach().zero_()
    for duplicate in copies:
        assert duplicate(ids, targets=ids).loss == expected
        assert len(list(duplicate.parameters())) == len(list(model.parameters()))  # the head is still tied


@with_and_without_kernels
def test_no_negative_target_is_counted(kernels):
    model = build("llama", kernels)
    ids = random_ids(model, 1, 9)
    targets = ids.int()
    targets[0, 7:] = torch.tensor([-1, -100])
    torch.testing.assert_close(model(ids, targets=targets).loss, model(ids[:, :7], targets=ids[:, :7]).loss)


@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])  # the second as under FSDP
@pytest.mark.parametrize("arch", ["llama", "qwen3", "bit"])
def test_the_residual_stream_has_the_compute_dtype_unless_it_must_be_reversed(arch, weights):
    model = build(arch, kernels=True).to(weights)
    dtypes = []
    for layer in model.blocks():
        layer.register_forward_pre_hook(lambda _, inputs: dtypes.append(inputs[0].dtype))
    with torch.autocast("cpu", torch.bfloat16):
        model(random_ids(model, 1, 40))
    assert dtypes == [torch.float32 if arch == "bit" else torch.bfloat16] * 2
