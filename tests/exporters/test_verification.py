"""An export that went wrong is dropped."""

import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import kilnlm
from kilnlm import KilnError, UserError
from kilnlm.exporters import huggingface


def assert_dropped(model, parent, error, message, **options):
    with pytest.raises(error, match=message):
        kilnlm.export(model, parent / "exports/out", **options)
    assert list((parent / "exports").iterdir()) == []


def test_weights_that_were_written_wrongly(trained, tmp_path, monkeypatch):
    write = huggingface.write_tensors
    monkeypatch.setattr(
        huggingface, "write_tensors", lambda path, specs, read: write(path, specs, lambda name: -read(name))
    )
    assert_dropped(trained, tmp_path, KilnError, "differs from the source's")


def test_a_config_that_changes_the_logits(trained, tmp_path, monkeypatch):
    write = huggingface.write_json
    monkeypatch.setattr(
        huggingface, "write_json", lambda path, value: write(path, value | {"rms_norm_eps": 1})
    )
    assert_dropped(trained, tmp_path, KilnError, "other logits")


def test_logits_that_transformers_computes_differently(trained, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.models.llama.modeling_llama, "rotate_half", torch.zeros_like)
    assert_dropped(trained, tmp_path, KilnError, "logits differ by", verify=True)


@pytest.mark.parametrize("format", ["hf", "gguf"])
def test_weights_that_overflow_float16(trained, tmp_path, format):
    folder = shutil.copytree(trained / "model", tmp_path / "model")
    weights = load_file(trained / "model/model.safetensors")
    weights["model.embed_tokens.weight"] = weights["model.embed_tokens.weight"] + 1e5
    save_file(weights, folder / "model.safetensors")
    assert_dropped(folder, tmp_path, UserError, "overflows float16", dtype="f16", format=format)
