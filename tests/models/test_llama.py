import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from hypothesis import given
from hypothesis import strategies as st
from running import random_model

import kilnlm
from kilnlm.data.sampling.batch import Batch
from kilnlm.kernels.compilation import compile_blocks
from kilnlm.kernels.cpu import library
from kilnlm.models import loss
from kilnlm.models.attention import Rotary
from kilnlm.models.protocol import model_arguments
from kilnlm.training.parallel import recompute_blocks

SHAPE = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 43,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "tie_word_embeddings": True,
}
CPU = torch.device("cpu")


def gradients(model, ids, **more):
    model.zero_grad()
    total = model(ids[:, :-1], targets=ids[:, 1:], **more).loss
    total.backward()
    return {"loss": total.detach()} | {name: parameter.grad for name, parameter in model.named_parameters()}


def assert_alike(ours, theirs, tolerance=1e-4):
    assert ours.keys() == theirs.keys()
    for name in ours:
        assert (ours[name] - theirs[name]).abs().max() <= tolerance * max(1, theirs[name].abs().max()), name


@pytest.mark.parametrize("kernels", [True, False])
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
def test_trained_logits_and_gradients_equal_transformers(tiny, keys, kernels, product_kernel, monkeypatch):
    if not kernels:
        monkeypatch.setattr(library, "library", lambda: None)
    folder = kilnlm.train(tiny | keys | {"train.steps": 20}).model
    ours, theirs = kilnlm.load(folder), transformers.AutoModelForCausalLM.from_pretrained(folder)
    ids = torch.randint(257, (3, 65), generator=torch.Generator().manual_seed(0))
    assert (ours(ids).logits - theirs(ids).logits).abs().max() < 1e-4
    mean = theirs(ids, labels=ids).loss
    mean.backward()
    expected = {"loss": mean.detach()} | {
        name: parameter.grad for name, parameter in theirs.named_parameters()
    }
    assert_alike({name: value / (3 * 64) for name, value in gradients(ours, ids).items()}, expected)


@given(
    st.integers(1, 3),
    st.integers(1, 100),
    st.sampled_from([2, 8, 20, 64]),
    st.sampled_from([1, 2, 4]),
    st.booleans(),
)
def test_the_kernels_equal_the_plain_path(rows, length, head_dim, kv_heads, masked):
    if library.library() is None:
        pytest.skip("no C compiler")
    model = random_model(**SHAPE | {"head_dim": head_dim, "num_key_value_heads": kv_heads})
    ids = np.random.RandomState(length).randint(50, size=(rows, length + 1))
    numbers = (ids[:, :-1] < 3).cumsum(1) if masked else None
    documents = model_arguments(Batch(ids, ids, np.full(rows, length), numbers), CPU)["documents"]
    fast = gradients(model, torch.tensor(ids), documents=documents)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(library, "library", lambda: None)
        assert_alike(fast, gradients(model, torch.tensor(ids), documents=documents))


@pytest.mark.skipif(library.library() is None, reason="no C compiler")
@pytest.mark.parametrize("compiler", ["no-such-compiler", "cc -include no-such-header.h"])
def test_a_build_that_fails_names_its_cause_and_leaves_the_plain_path(compiler, monkeypatch, capsys):
    monkeypatch.setenv("CC", compiler)
    assert library.library.__wrapped__() is None
    said = capsys.readouterr().err
    assert compiler.split()[-1] in said and "Command" not in said and "KILNLM_KERNELS=0" in said


def test_a_hook_on_the_attention_output_is_called(product_kernel):
    model, seen = random_model(**SHAPE), []
    model.model.layers[0].self_attn.o_proj.register_forward_hook(lambda _, x, y: seen.append(y.shape))
    model(torch.zeros(2, 40, dtype=torch.long))
    assert seen == [(80, 32)]


def test_the_fused_loss_equals_cross_entropy_and_never_holds_all_logits(monkeypatch):
    monkeypatch.setattr(loss, "loss_chunk_size", lambda *_: 16)
    hidden, weight = torch.randn(70, 8, requires_grad=True), torch.randn(301, 8, requires_grad=True)
    targets = torch.randint(301, (70,)).masked_fill(torch.arange(70) % 5 == 0, -100)
    plain = F.cross_entropy(hidden @ weight.T, targets, reduction="sum")
    with torch.profiler.profile(profile_memory=True) as profile:
        fused = loss.HeadLoss()(hidden, weight, targets)
        found = torch.autograd.grad(3 * fused, (hidden, weight))
    torch.testing.assert_close(
        (fused, *found), (plain, *torch.autograd.grad(3 * plain, (hidden, weight))), rtol=1e-4, atol=1e-4
    )
    assert 0 < max(event.self_cpu_memory_usage for event in profile.events()) <= 16 * 301 * 4


@pytest.mark.parametrize("chunk", [1, 5])
@pytest.mark.parametrize(("arch", "rows", "head_dim"), [("llama", 2, 8), ("llama", 1, 8), ("qwen3", 1, 38)])
def test_cached_decoding_gives_the_full_logits(arch, rows, head_dim, chunk):
    model = random_model(arch, **SHAPE | {"head_dim": head_dim}).eval()
    ids = torch.randint(50, (rows, 23), generator=torch.Generator().manual_seed(0))
    cache = model.new_cache()
    with torch.no_grad():
        pieces = [model(piece, cache=cache).logits for piece in ids.split(chunk, 1)]
        torch.testing.assert_close(torch.cat(pieces, 1), model(ids).logits, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("arch", "keys"),
    [
        ("llama", SHAPE),
        ("pmnet", SHAPE | {"sliding_window": 4, "memory_size": 8, "memory_write_period": 1}),
        ("bit", {"d_model": 16, "num_layers": 2, "chunk_size": 4, "overlap": 2, "dropout": 0}),
    ],
)
def test_masked_documents_equal_each_document_alone(arch, keys):
    model, sizes = random_model(arch, **keys), [7, 1, 40, 12]
    ids = np.random.RandomState(0).randint(model.vocab_size, size=(1, 60))
    batch = Batch(ids, ids, np.array([60]), np.repeat(range(4), sizes)[None])
    together = model(**model_arguments(batch, CPU) | {"targets": None}).logits
    alone = torch.cat([model(piece).logits for piece in torch.tensor(ids).split(sizes, 1)], 1)
    torch.testing.assert_close(together, alone, rtol=0, atol=2e-4)


def test_rope_angles_stay_float32_under_a_cast():
    model = random_model(**SHAPE | {"rope_theta": 1e6}).to(torch.bfloat16)
    with torch.autocast("cpu", torch.bfloat16):
        cos = model.rotary(torch.zeros(1, 4096), None, 0).cos[0, :, 0]
    exact = (torch.arange(4096).double()[:, None] * 1e6 ** (-torch.arange(0, 8, 2).double() / 8)).cos()
    assert cos.dtype == Rotary(8, 1e6).frequencies().dtype == torch.float32
    assert (cos - exact).abs().max() < 1e-3


def test_recomputation_and_compilation_change_nothing_and_break_no_graph():
    model, ids = random_model("qwen3", **SHAPE), torch.randint(50, (2, 40))
    names, plain = list(model.state_dict()), gradients(model, ids)
    recompute_blocks(model)
    assert_alike(gradients(model, ids), plain, 1e-6)
    compile_blocks(model, backend="aot_eager", fullgraph=True)
    assert_alike(gradients(model, ids), plain)
    assert list(model.state_dict()) == names
