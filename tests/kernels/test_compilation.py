import pytest
import torch
from models.tiny_models import assert_alike, loss_and_gradients, random_ids, tiny_model

from kilnlm.kernels import apply_kernels, compile_blocks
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
    compile_blocks(model, backend="aot_eager", fullgraph=True)
    assert_alike(loss_and_gradients(model, ids), eager)
    assert list(model.state_dict()) == names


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
    compile_blocks(model, backend=record, fullgraph=True)
    loss_and_gradients(model, random_ids(model, 2, 40))
    loss_and_gradients(model.eval(), random_ids(model, 1, 7))
    linear = torch.nn.functional.linear
    assert [sum(node.target is linear for node in graph.graph.nodes) for graph in graphs] == linear_calls
