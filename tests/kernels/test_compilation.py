import os
import tempfile
from pathlib import Path

import pytest
import torch
from counting import CountingBackend, failing
from models.tiny_models import assert_alike, documents_of, loss_and_gradients, random_ids, tiny_model

from kilnlm.kernels import Compilation, apply_kernels
from kilnlm.training.parallel import apply_activation_checkpointing


@pytest.fixture(autouse=True)
def _nothing_compiled_yet():
    torch.compiler.reset()


def test_checkpointing_and_compilation_change_nothing_and_break_no_graph():
    model = tiny_model("qwen3")
    apply_kernels(model)
    ids = random_ids(model, 2, 40)
    names, eager = list(model.state_dict()), loss_and_gradients(model, ids)
    apply_activation_checkpointing(model)
    assert_alike(loss_and_gradients(model, ids), eager, 1e-6)
    compilation = Compilation(model, backend="aot_eager", fullgraph=True)
    assert_alike(loss_and_gradients(model, ids), eager)
    assert list(model.state_dict()) == names and compilation.failure is None


@pytest.mark.parametrize(
    ("arch", "changes", "linear_calls"),
    [
        ("llama", {}, [4, 0]),  # one fused layer for both, and the loss
        ("pmnet", {"max_window_layers": 0}, [14, 14, 0]),  # the first layer's phases have another shape
        ("bit", {"reversible": False}, [2, 2]),  # each branch
    ],
)
def test_layers_share_a_graph_and_evaluation_compiles_nothing(arch, changes, linear_calls):
    graphs = []

    def record(graph, inputs):
        graphs.append(graph)
        return graph

    model = tiny_model(arch, **changes)
    apply_kernels(model)
    Compilation(model, backend=record, fullgraph=True)
    loss_and_gradients(model, random_ids(model, 2, 40))
    loss_and_gradients(model.eval(), random_ids(model, 1, 7))
    linear = torch.nn.functional.linear
    assert [sum(node.target is linear for node in graph.graph.nodes) for graph in graphs] == linear_calls


def test_a_block_whose_weights_fsdp_has_cast_keeps_no_copy_of_them():
    """FSDP frees the weights after each block. A copy would stay until the backward pass, on every rank."""
    model = tiny_model(num_hidden_layers=1).bfloat16()
    apply_kernels(model)
    compilation = Compilation(model, backend="aot_eager", fullgraph=True)
    ids, saved = random_ids(model, 1, 41), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.detach()), lambda _: None):
        model(ids)
    weights = {weight.data_ptr() for weight in model.parameters()}
    matrices = [x for x in saved if x.ndim == 2 and ids.numel() not in x.shape]
    assert compilation.failure is None and matrices
    assert all(x.data_ptr() in weights for x in matrices)


def compiled_model(arch="llama", **changes):
    model = tiny_model(arch, **changes)
    apply_kernels(model)
    return model, Compilation(model)


def test_a_hook_on_a_later_layer_alone_is_called(monkeypatch):
    CountingBackend(monkeypatch)
    (model, compilation), plain = compiled_model(), tiny_model()
    for one in (model, plain):
        one.blocks()[1].mlp.up_proj.register_forward_hook(lambda module, inputs, output: 2 * output)
    ids = random_ids(model, 2, 40)
    assert_alike(loss_and_gradients(model, ids), loss_and_gradients(plain, ids))
    assert compilation.failure is None


def test_the_last_chunk_of_the_loss_has_a_static_graph_of_its_own(monkeypatch):
    backend = CountingBackend(monkeypatch)
    monkeypatch.setattr("kilnlm.kernels.fused_loss.loss_chunk_size", lambda *_: 32)
    model, _ = compiled_model()
    loss_and_gradients(model, random_ids(model, 2, 40))
    assert [graph[0] for graph in backend.graphs[1:]] in ([(32, 50), (14, 50)], [(32,), (14,)])


def test_any_number_of_documents_takes_one_graph(monkeypatch):
    def varlen_attn(q, k, v, cu_seq_q, *args, **options):
        return v + cu_seq_q.sum()  # the offsets become an input of the graph, as with FlashAttention

    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", varlen_attn)
    monkeypatch.setattr("kilnlm.kernels.varlen_attention.supports_flash_attention", lambda q: True)
    backend = CountingBackend(monkeypatch)
    model, compilation = compiled_model()
    ids = random_ids(model, 1, 41)
    for length in (40, 10, 5):
        loss_and_gradients(model, ids, documents=documents_of(torch.arange(40)[None] // length))
    assert len(backend.graphs) == 2 and compilation.failure is None
    assert [len(shape) for shape in backend.dynamic_shapes()] == [1]


def test_the_recompile_limit_is_reported_and_starts_anew_with_each_model(monkeypatch):
    backend = CountingBackend(monkeypatch)
    monkeypatch.setattr("kilnlm.kernels.compilation._MAX_GRAPHS", 2)
    monkeypatch.setitem(torch._dynamo.utils.counters["stats"], "unique_graphs", 0)

    def failure_after(*lengths):
        model = tiny_model(num_hidden_layers=1)
        compilation = Compilation(model)
        for length in lengths:
            loss_and_gradients(model, random_ids(model, 1, length))
        return compilation.failure

    assert "more than 2 graphs" in failure_after(3, 4, 5)
    assert failure_after(4, 5) is None and len(backend.graphs) == 3


@pytest.mark.parametrize("reversible", [True, False])
def test_a_failure_in_the_middle_of_a_pass_leaves_the_gradient_right(monkeypatch, reversible):
    """The second graph with a gradient fails: in a reversible backward pass, or in a layer that is recomputed."""
    backend = CountingBackend(monkeypatch)
    backend.fails = lambda half: len(backend.graphs) == (4 if reversible else 2) and failing("backward")(half)
    model = tiny_model("bit", reversible=reversible, dropout=0.2)
    if not reversible:
        apply_activation_checkpointing(model)
    ids = random_ids(model, 2, 17)
    torch.manual_seed(0)
    eager = loss_and_gradients(model, ids)
    compilation = Compilation(model)
    torch.manual_seed(0)
    assert_alike(loss_and_gradients(model, ids), eager)
    assert compilation.failure == "no luck"


@pytest.mark.parametrize("before", [None, f"{tempfile.gettempdir()}/torchinductor_someone", "my-cache"])
def test_the_cache_outlives_the_run_unless_the_user_has_placed_it(tmp_path, monkeypatch, before):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("platformdirs.user_cache_path", lambda name: tmp_path / name)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", before or "")
    if before is None:
        monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR")
    compiled_model()
    expected = before if before == "my-cache" else "kilnlm-kernels/inductor"
    assert Path(os.environ["TORCHINDUCTOR_CACHE_DIR"]).absolute() == tmp_path / expected
