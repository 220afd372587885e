import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from models.tiny_models import (
    assert_alike,
    cached_logits,
    documents_of,
    loss_and_gradients,
    random_ids,
    tiny_model,
)

from kilnlm.kernels import apply_kernels


@given(
    batch=st.integers(1, 3),
    seq_len=st.integers(1, 100),
    head_dim=st.sampled_from([2, 8, 20, 64]),
    kv_heads=st.sampled_from([1, 2, 4]),
    masked=st.booleans(),
)
def test_the_kernels_equal_the_plain_layer(c_kernels, batch, seq_len, head_dim, kv_heads, masked):
    model = tiny_model(head_dim=head_dim, num_key_value_heads=kv_heads)
    ids = random_ids(model, batch, seq_len + 1)
    documents = documents_of((ids[:, :-1] < 3).cumsum(1)) if masked else None
    plain = loss_and_gradients(model, ids, documents=documents)
    apply_kernels(model)
    assert_alike(loss_and_gradients(model, ids, documents=documents), plain)


@pytest.mark.parametrize("chunk_size", [1, 5])
@pytest.mark.parametrize(("arch", "batch", "head_dim"), [("llama", 2, 8), ("llama", 1, 8), ("qwen3", 1, 38)])
def test_cached_decoding_gives_the_plain_logits(arch, batch, head_dim, chunk_size, kernel_calls):
    model = tiny_model(arch, head_dim=head_dim).eval()
    ids = random_ids(model, batch, 23)
    plain = model(ids).logits
    apply_kernels(model)
    torch.testing.assert_close(cached_logits(model, ids, chunk_size), plain, rtol=0, atol=1e-4)
    assert kernel_calls["decode_layer"] == (2 * 23 if batch == chunk_size == 1 else 0)


def test_a_hook_on_a_layer_keeps_its_kernels_and_sees_untouched_tensors(kernel_calls):
    model, seen = tiny_model(), []
    ids = random_ids(model, 1, 40)
    model.blocks()[0].register_forward_hook(lambda _, inputs, output: seen.append((inputs[0], output)))
    cached_logits(model, ids[:, :1])
    apply_kernels(model)
    cached_logits(model, ids[:, :1])
    torch.testing.assert_close(seen[1], seen[0])
    model(ids)
    assert kernel_calls["decode_layer"] == kernel_calls["attention_forward"] == 2
    assert seen[2][1].shape == (1, 40, 32)
    assert seen[2][1]._base is None  # FSDP warns of a view


def test_the_fused_layer_saves_less_for_the_backward_pass(c_kernels):
    def saved_bytes():
        storages = {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            model(ids, targets=ids)
        return sum(storages.values())

    model = tiny_model()
    ids = random_ids(model, 4, 200)
    plain = saved_bytes()
    apply_kernels(model)
    assert saved_bytes() < 0.6 * plain
