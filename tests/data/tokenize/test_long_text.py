import json

import pytest
from data.kit import from_hub, llama_style, loaded, prose

from kilnlm.data.tokenize.long_text import split_long_text
from kilnlm.tokenizers.byte_level import train_bpe


@pytest.mark.parametrize("kind", ["bpe", "llama", "metaspace", "threes", "google-t5/t5-small"])
def test_a_long_text_is_cut_only_where_the_ids_stay_the_same(kind, tmp_path):
    text = prose(3000) + "7" * 5000 + " " * 3000 + "t" * 5001 + "中文，" * 2000 + prose(2000, 1)  # noqa: RUF001
    tokenizer = train_bpe([text], 500)
    if kind == "threes":  # as Llama 3 splits digits
        tokenizer.save(tmp_path)
        spec = json.loads((tmp_path / "tokenizer.json").read_text())
        threes = {"type": "Split", "pattern": {"Regex": r"\d{1,3}"}, "behavior": "Isolated", "invert": False}
        spec["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [threes, spec["pre_tokenizer"]]}
        tokenizer = loaded(tmp_path, json.dumps(spec))
    elif kind != "bpe":
        tokenizer = from_hub(kind) if "/" in kind else loaded(tmp_path, llama_style(kind == "metaspace"))
    pieces = list(split_long_text((text[at : at + 2500] for at in range(0, len(text), 2500)), tokenizer))
    ids = [
        i
        for context, one in pieces
        for i in tokenizer.encode(context + one)[len(tokenizer.encode(context)) :]
    ]
    assert ids == tokenizer.encode(text) and len(pieces) > 10
