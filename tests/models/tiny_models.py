"""Small built-in models with random weights, and comparing what they compute."""

from contextlib import contextmanager

import numpy as np
import torch
from running import random_model
from torch.utils._python_dispatch import TorchDispatchMode

from kilnlm.data.sampling.batch import Batch
from kilnlm.models.protocol import model_arguments

LLAMA = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 43,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "tie_word_embeddings": True,
}
SHAPES = {
    "llama": LLAMA,
    "qwen3": LLAMA,
    "pmnet": LLAMA
    | {"sliding_window": 4, "max_window_layers": 1, "memory_size": 8, "memory_write_period": 1},
    "bit": {"d_model": 16, "num_layers": 2, "chunk_size": 4, "overlap": 2, "dropout": 0},
}


def tiny_model(arch="llama", **changes):
    return random_model(arch, **SHAPES[arch] | changes)


def random_ids(model, *shape):
    return torch.randint(model.vocab_size, shape, generator=torch.Generator().manual_seed(0))


def documents_of(numbers):
    """The `documents` argument, from the number of each token's document, [batch, seq_len]."""
    numbers = np.asarray(numbers)
    batch = Batch(numbers, numbers, np.full(len(numbers), numbers.shape[1]), numbers)
    return model_arguments(batch, torch.device("cpu"))["documents"]


def loss_and_gradients(model, ids, **arguments):
    model.zero_grad()
    loss = model(ids[:, :-1], targets=ids[:, 1:], **arguments).loss
    loss.backward()
    return {"loss": loss.detach()} | {name: parameter.grad for name, parameter in model.named_parameters()}


@torch.no_grad()
def cached_logits(model, ids, chunk_size=1):
    cache = model.new_cache()
    return torch.cat([model(chunk, cache=cache).logits for chunk in ids.split(chunk_size, 1)], 1)


def assert_alike(ours, theirs, tolerance=1e-4):
    assert ours.keys() == theirs.keys()
    for name in ours:
        assert (ours[name] - theirs[name]).abs().max() <= tolerance * max(1, theirs[name].abs().max()), name


@contextmanager
def allocations():
    """The operator, dtype and shape of each result that is not a view."""
    made = []

    class Recording(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            if torch.is_tensor(result) and not operator.is_view:
                made.append((operator.__name__, result.dtype, tuple(result.shape)))
            return result

    with Recording():
        yield made
