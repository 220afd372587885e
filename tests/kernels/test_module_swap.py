"""The fast paths give the plain model's results, and are really taken."""

import pytest
from models.tiny_models import SHAPES, assert_alike, loss_and_gradients, random_ids, tiny_model
from torch import nn

import kilnlm
from kilnlm.config.model import ModelConfig
from kilnlm.kernels import apply_kernels, has_fused_loss
from kilnlm.models.build import build_model, build_on_meta

NORM = {"rms_norm_forward", "rms_norm_backward"}
LAYER = {
    "attention_scratch_size",
    "attention_forward",
    "attention_backward",
    "swiglu_forward",
    "swiglu_backward",
}
KERNELS_OF = {
    "llama": NORM | LAYER | {"cross_entropy"},
    "qwen3": NORM | LAYER | {"cross_entropy"},
    "pmnet": NORM | {"cross_entropy"},
    "bit": set(),
}


@pytest.mark.parametrize("arch", SHAPES)
def test_the_kernels_run_only_after_the_swap_and_change_no_result(arch, kernel_calls, gemm_at_any_size):
    model = tiny_model(arch)
    ids = random_ids(model, 2, 41)
    tensors = model.state_dict(keep_vars=True)
    plain = loss_and_gradients(model, ids) | {"logits": model(ids).logits}
    assert not kernel_calls

    apply_kernels(model)
    apply_kernels(model)
    assert_alike(loss_and_gradients(model, ids) | {"logits": model(ids).logits}, plain)
    assert kernel_calls.keys() - {"batched_gemm"} == KERNELS_OF[arch]
    after = model.state_dict(keep_vars=True)
    assert list(after) == list(tensors) and all(after[name] is tensors[name] for name in tensors)
    outline = build_on_meta(ModelConfig(arch=arch, **SHAPES[arch]))
    assert has_fused_loss(outline) == ("cross_entropy" in kernel_calls)


@pytest.mark.parametrize(
    ("arch", "matmuls"), [("llama", 2 * 4 + 1), ("pmnet", 2 * 14 + 1), ("bit", 2 * 4 + 1)]
)
def test_every_projection_takes_the_gemm_kernel(arch, matmuls, gemm_kernel, gemm_at_any_size, kernel_calls):
    model = tiny_model(arch)
    apply_kernels(model)
    model(random_ids(model, 2, 40))
    assert kernel_calls["batched_gemm"] == matmuls


@pytest.mark.parametrize("arch", ["llama", "qwen3", "pmnet"])
def test_the_fast_paths_agree_without_the_c_kernels(arch, monkeypatch):
    """As on a GPU, or with no compiler."""
    monkeypatch.setattr("kilnlm.kernels.cpu.library.load_library", lambda: None)
    model = tiny_model(arch)
    ids = random_ids(model, 2, 41)
    plain = loss_and_gradients(model, ids)
    apply_kernels(model)
    assert_alike(loss_and_gradients(model, ids), plain)


def test_a_layer_whose_class_fsdp_has_replaced_is_fused(kernel_calls):
    from torch.distributed.fsdp import FSDPModule

    model = tiny_model()
    layers = model.blocks()
    sharded_class = type("FSDPDecoderLayer", (FSDPModule, type(layers[0])), {})  # what `fully_shard` makes
    for layer in layers:
        layer.__class__ = sharded_class
    apply_kernels(model)
    apply_kernels(model)
    model(random_ids(model, 2, 40))
    assert kernel_calls["attention_forward"] == 2
    assert isinstance(layers[0], sharded_class) and type(layers[0]) is type(layers[1])


def test_a_model_of_transformers_is_left_as_it_is():
    definition = '{"model_type": "llama", "hidden_size": 32, "intermediate_size": 8, "num_hidden_layers": 1}'
    model = build_model(ModelConfig(arch="hf", definition=definition, vocab_size=9, num_attention_heads=2), 0)
    apply_kernels(model)
    assert type(model.lm_head) is nn.Linear and not has_fused_loss(model)


def test_training_takes_the_kernels(tiny, kernel_calls):
    kilnlm.train(tiny | {"train.steps": 5, "train.micro_batch_size": 6})
    assert kernel_calls.keys() >= KERNELS_OF["llama"] | {"decode_layer"}
    assert kernel_calls["attention_backward"] >= 5 * 2


def test_generation_and_evaluation_take_the_kernels(trained, corpus, kernel_calls):
    kilnlm.generate(trained, "the cat", max_new_tokens=4, temperature=0)
    assert kernel_calls["decode_layer"] >= 3 * 2
    kilnlm.evaluate(trained, corpus)
    assert kernel_calls["attention_forward"] and kernel_calls["cross_entropy"]
