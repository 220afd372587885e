"""The C kernels on more threads than this machine may have cores."""

from collections import defaultdict

import numpy as np
import pytest
import torch
from running import random_model

from kilnlm.data.sampling.batch import Batch
from kilnlm.kernels import apply_kernels
from kilnlm.kernels.cpu import autograd_functions, matmul
from kilnlm.models.protocol import model_arguments

pytestmark = pytest.mark.usefixtures("gemm_kernel", "gemm_at_any_size")


@pytest.fixture(autouse=True)
def _usual_threads():
    usual = torch.get_num_threads()
    yield
    torch.set_num_threads(usual)


def one_layer(width, heads, kv_heads, vocab_size):
    model = random_model(
        vocab_size=vocab_size,
        hidden_size=width,
        intermediate_size=11 * width // 4,
        num_hidden_layers=1,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=width // heads,
        tie_word_embeddings=False,
    )
    apply_kernels(model)
    return model


def loss_and_gradients(model, shape, has_documents=False):
    random = np.random.default_rng(0)
    inputs, targets = random.integers(model.vocab_size, size=(2, *shape))
    documents = np.sort(random.integers(3, size=shape)) if has_documents else None
    batch = Batch(inputs, targets, np.full(shape[0], shape[1]), documents)
    loss = model(**model_arguments(batch, torch.device("cpu"))).loss
    return loss, *torch.autograd.grad(loss, list(model.parameters()))


@pytest.mark.parametrize(("shape", "has_documents"), [((1, 301), True), ((2, 200), False)])
def test_from_1_to_32_threads_no_bit_changes(shape, has_documents):
    model, found = one_layer(48, 2, 1, 75), []
    for threads in (1, 2, 3, 4, 5, 7, 8, 12, 16, 23, 32):
        torch.set_num_threads(threads)
        found.append(loss_and_gradients(model, shape, has_documents))
    torch.testing.assert_close(found[1:], found[:1] * (len(found) - 1), rtol=0, atol=0)


def test_the_smallest_default_batch_gives_16_threads_a_task_each(monkeypatch):
    tasks, call_kernel = defaultdict(list), matmul.call_kernel

    def counting(name, *arguments):
        tasks[name].append(call_kernel(name, *arguments))
        return tasks[name][-1]

    monkeypatch.setattr(matmul, "call_kernel", counting)
    monkeypatch.setattr(autograd_functions, "call_kernel", counting)
    torch.set_num_threads(16)
    loss_and_gradients(one_layer(128, 4, 4, 512), (2, 256))
    assert len(tasks["batched_gemm"]) == 15
    assert min(min(tasks[name]) for name in ("batched_gemm", "attention_forward", "attention_backward")) >= 16
