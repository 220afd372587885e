import torch

from kilnlm.inference.samples import greedy_samples
from kilnlm.tokenizers import load_tokenizer


def test_the_text_ends_at_eos_but_the_forward_passes_do_not(counter):
    """The ranks of a sharded model must all make the same number of them."""
    tokenizer = load_tokenizer("byt5")  # the id of EOS is 1, so counting soon wraps round to it
    passes = []
    for vocab_size, text in ((tokenizer.vocab_size, "bcdefghi"), (tokenizer.encode("c")[0] + 1, "bc")):
        model = counter(vocab_size)
        rows = greedy_samples(model, tokenizer, ["a"], length=8, context=32, marks="eos")
        assert list(rows) == [{"prompt": "a", "text": text}]
        passes.append(len(model.seen))
    assert passes[0] == passes[1]


def test_a_models_own_figures_keep_their_types(counter):
    model = counter(257)
    figures = {"count": torch.tensor(2**40 + 1), "mean": torch.tensor(0.5).half(), "list": torch.zeros(2)}
    model.register_forward_hook(lambda _, __, output: output._replace(metrics=figures))
    (row,) = greedy_samples(model, load_tokenizer("bytes"), ["a"], length=1, context=8, marks="eos")
    assert row["telemetry"] == {"count": 2**40 + 1, "mean": 0.5}
