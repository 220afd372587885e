import numpy as np
import pytest
import torch
from models.tiny_models import SHAPES, documents_of, random_ids, tiny_model
from torch.utils.flop_counter import FlopCounterMode

from kilnlm.models.attention import CausalAttention, SlidingWindowAttention


@pytest.mark.parametrize("arch", SHAPES)
def test_masked_documents_equal_each_document_alone(arch):
    model, lengths = tiny_model(arch), [7, 1, 40, 12]
    ids = random_ids(model, 1, 60)
    documents = documents_of([np.repeat(range(4), lengths)])
    together = model(ids, lengths=torch.tensor([60]), documents=documents).logits
    alone = torch.cat([model(document).logits for document in ids.split(lengths, 1)], 1)
    torch.testing.assert_close(together, alone, rtol=0, atol=2e-4)


def test_sliding_attention_costs_in_proportion_to_the_length():
    def flops(length):
        x = torch.randn(1, length, 2, 8)
        with FlopCounterMode(display=False) as counter:
            SlidingWindowAttention(16, dropout=0.1)(x, x, x, None)
        return counter.get_total_flops()

    assert flops(1024) == 8 * flops(128) > 0


@pytest.mark.parametrize("attention", [CausalAttention(0.5), SlidingWindowAttention(4, 0.5)])
def test_dropout_acts_in_training_alone(attention):
    x = torch.randn(1, 20, 2, 8)
    assert not attention.train()(x, x, x, None).equal(attention(x, x, x, None))
    assert attention.eval()(x, x, x, None).equal(attention(x, x, x, None))
