"""The tests that spend most of their time compiling. They come last, so that a deadline costs the fewest."""

import pytest
from running import losses, setbacks, without_shape

import kilnlm
from kilnlm.kernels import missing_compile_tool

pytestmark = pytest.mark.gpu


def test_doctor_finds_nothing_wrong(device, record_property):
    result = kilnlm.doctor()
    record_property("doctor", result)
    assert result["device"] == device and result["fixes"] == {} and result["mfu"] > 0


@pytest.mark.parametrize("model", ["recomputed llama", "bit", "pmnet"])
def test_a_compiled_model_passes_its_check_and_learns_as_an_eager_one(on_device, cuda, tmp_path, model):
    if missing := missing_compile_tool(cuda):
        pytest.skip(missing)
    bit = {"model.arch": "bit", "tokenizer": "bits", "model.chunk_size": 16}
    keys = {
        "recomputed llama": on_device | {"train.recompute": True},
        "bit": without_shape(on_device) | bit,
        "pmnet": on_device | {"model.arch": "pmnet", "model.sliding_window": 16},
    }[model]
    compiled = kilnlm.train(keys | {"train.compile": True}).out
    eager = kilnlm.train(keys | {"train.compile": False, "out": str(tmp_path / "eager")}).out
    assert setbacks(compiled) == [] and losses(compiled) == pytest.approx(losses(eager), abs=0.1)
