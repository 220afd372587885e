import pytest
from data.kit import BYTES, GPT2, SMOL, T5, from_hub, llama_style, loaded, trained_bpe


@pytest.fixture(params=["bytes", "bpe", "llama", "metaspace", GPT2, SMOL, T5])
def tokenizer(request, tmp_path):
    if request.param == "bytes":
        return BYTES
    if request.param == "bpe":
        return trained_bpe()
    if request.param in ("llama", "metaspace"):
        return loaded(tmp_path / "source", llama_style(metaspace=request.param == "metaspace"))
    return from_hub(request.param)
