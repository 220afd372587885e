import pytest
import torch
import transformers
from models.tiny_models import assert_alike, cached_logits, loss_and_gradients, random_ids, tiny_model

import kilnlm
from kilnlm.kernels import apply_kernels
from kilnlm.models import llama


@pytest.mark.parametrize(
    "keys",
    [
        {"model.num_key_value_heads": 4},
        {"model.tie_word_embeddings": False, "model.rope_theta": 1e6, "train.recompute": True},
        {"model.num_key_value_heads": 1, "model.rope_scaling": {"original_max_position_embeddings": 16}},
        {"model.arch": "qwen3", "model.head_dim": 16},
    ],
    ids=["full", "grouped untied", "multi-query scaled", "qwen3"],
)
def test_trained_logits_and_gradients_equal_transformers(tiny, keys):
    folder = kilnlm.train(tiny | keys | {"train.steps": 20}).model
    plain, fast = kilnlm.load(folder), kilnlm.load(folder)
    apply_kernels(fast)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(folder)
    ids = random_ids(plain, 3, 65)
    mean = theirs(ids, labels=ids).loss
    mean.backward()
    expected = {name: parameter.grad for name, parameter in theirs.named_parameters()}
    expected["loss"] = mean.detach()
    for ours in (plain, fast):
        assert (ours(ids).logits - theirs(ids).logits).abs().max() < 1e-4
        sums = loss_and_gradients(ours, ids)
        assert_alike({name: value / (3 * 64) for name, value in sums.items()}, expected)


@pytest.mark.parametrize("chunk_size", [1, 5])
@pytest.mark.parametrize("arch", ["llama", "qwen3"])
def test_cached_decoding_gives_the_full_logits(arch, chunk_size):
    model = tiny_model(arch).eval()
    ids = random_ids(model, 2, 23)
    torch.testing.assert_close(cached_logits(model, ids, chunk_size), model(ids).logits, rtol=0, atol=1e-4)


def test_rope_angles_stay_float32_under_a_cast():
    rotary = tiny_model(rope_theta=1e6).to(torch.bfloat16).model.rotary
    with torch.autocast("cpu", torch.bfloat16):
        cos = rotary(torch.zeros(1, 4096), None, 0).cos[0, :, 0]
    exact = (torch.arange(4096).double()[:, None] * 1e6 ** (-torch.arange(0, 8, 2).double() / 8)).cos()
    assert cos.dtype == rotary.frequencies().dtype == torch.float32
    assert (cos - exact).abs().max() < 1e-3


@pytest.mark.parametrize(
    "feature",
    [
        {"hidden_act": "gelu"},
        {"attention_bias": True},
        {"use_sliding_window": True},
        {"layer_types": ["full_attention", "sliding_attention"]},
        {"partial_rotary_factor": 0.5},
        {"rope_parameters": {"rope_theta": 1e4, "partial_rotary_factor": 0.5}},
        {"rope_scaling": {"type": "linear", "factor": 2.0}},
    ],
)
def test_a_config_with_a_feature_that_the_model_lacks_is_left_to_transformers(feature):
    saved = tiny_model().saved_config()
    assert llama.from_saved(saved).arch == "llama"
    assert llama.from_saved(saved | feature) is None
