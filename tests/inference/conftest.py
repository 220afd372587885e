import pytest
import torch
import torch.nn.functional as F

from kilnlm import LanguageModel, Output


class Counter(LanguageModel):
    """Predicts each id's successor, and records the ids that each call can see."""

    def __init__(self, vocab_size, *, has_cache=False):
        super().__init__()
        self.vocab_size = vocab_size
        self.has_cache = has_cache
        self.scale = torch.nn.Parameter(torch.tensor(3.0))
        self.seen = []

    def new_cache(self):
        return [] if self.has_cache else None

    def forward(self, input_ids, *, cache=None, **unused):
        visible = [] if cache is None else cache
        visible += input_ids[0].tolist()
        self.seen.append(list(visible))
        return Output(logits=self.scale * F.one_hot((input_ids + 1) % self.vocab_size, self.vocab_size))


@pytest.fixture
def counter():
    return Counter
