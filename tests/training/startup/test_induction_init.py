import numpy as np
import pytest
import torch
import transformers

import kilnlm

VOCAB_SIZE = 300


def untrained(tmp_path, **keys):
    """As transformers loads it, after a step that changes nothing, on ids in which there is nothing to learn."""
    np.random.default_rng(0).integers(VOCAB_SIZE, size=20_000).astype("<u2").tofile(tmp_path / "ids.bin")
    run = kilnlm.train(
        {
            "data": str(tmp_path / "ids.bin"),
            "data.token_dtype": "uint16",
            "model": {"vocab_size": VOCAB_SIZE, "hidden_size": 128, "num_hidden_layers": 3},
            "train": {"seq_len": 64, "steps": 1, "batch_size": 1, "counted_tokens": 20_000, "device": "cpu"},
            "optim": {"lr": 1e-9, "adam_lr": 1e-9},
            "eval.max_tokens": 64,
            "out": str(tmp_path / "run"),
        },
        **keys,
    )
    return transformers.AutoModelForCausalLM.from_pretrained(run.model, attn_implementation="eager")


def repeated_ids():
    generator = torch.Generator().manual_seed(0)
    return torch.stack([torch.randperm(VOCAB_SIZE, generator=generator)[:30].repeat(2) for _ in range(8)])


@pytest.mark.parametrize(
    "shape",
    [{}, {"num_key_value_heads": 1}, {"hidden_size": 64, "num_hidden_layers": 2}, {"num_attention_heads": 2}],
)
def test_a_new_model_attends_to_what_followed_this_token_before(tmp_path, shape):
    ids = repeated_ids()
    model = untrained(tmp_path, **{f"model.{key}": value for key, value in shape.items()})
    output = model(ids, output_attentions=True)
    first, second = output.attentions[:2]
    assert first[:, 0].diagonal(-1, 1, 2).mean() > 0.9  # the previous token
    assert second.diagonal(-29, 2, 3)[..., 1:].mean() > 0.6  # the one after the earlier occurrence
    losses = torch.nn.functional.cross_entropy(output.logits[:, :-1].mT, ids[:, 1:], reduction="none")
    assert losses[:, 30:].mean() < losses[:, :29].mean() - 0.5


def test_it_copies_without_the_bigram_initialisation_too(tmp_path):
    ids = repeated_ids()
    logits = untrained(tmp_path, **{"train.counted_tokens": 0})(ids).logits
    losses = torch.nn.functional.cross_entropy(logits[:, :-1].mT, ids[:, 1:], reduction="none")
    assert losses[:, 30:].mean() < losses[:, :29].mean() - 0.5


def test_it_can_be_turned_off(tmp_path):
    model = untrained(tmp_path, **{"train.induction_init": False})
    assert model(repeated_ids(), output_attentions=True).attentions[1].diagonal(-29, 2, 3).mean() < 0.1


@pytest.mark.parametrize(
    ("keys", "need"),
    [
        ({"model.arch": "qwen3"}, "the llama architecture"),
        ({"model.tie_word_embeddings": False}, "model.tie_word_embeddings"),
        ({"model.num_hidden_layers": 1}, "two layers"),
        ({"model.num_attention_heads": 8}, "heads of size 32"),
    ],
)
def test_it_is_refused_for_a_shape_that_has_no_room_for_it(tmp_path, keys, need):
    with pytest.raises(kilnlm.UserError, match=f"needs {need}"):
        untrained(tmp_path, **keys | {"train.induction_init": True})
