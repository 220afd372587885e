import math

import pytest
import torch
import transformers
from running import losses, weights

import kilnlm


def test_words_with_like_neighbours_start_close_together(tiny):
    run = kilnlm.train(
        tiny
        | {"tokenizer": "bpe:330", "train.counted_tokens": 10**6, "train.steps": 1, "optim.adam_lr": 1e-9}
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.model)
    ids = [tokenizer.encode(word) for word in (" sees", " likes", " finds", " cat", " hill", " food")]
    vectors = torch.nn.functional.normalize(
        weights(run.out)["model.embed_tokens.weight"][torch.tensor(ids)[:, 0]]
    )
    alike = vectors @ vectors.T
    assert alike[:3, :3].min() > 0.8 > 0.5 > alike[:3, 3:].max()
    assert losses(run.out)[0] == pytest.approx(math.log(len(tokenizer)), rel=0.15)
