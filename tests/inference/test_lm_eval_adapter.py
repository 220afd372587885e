import math
from types import SimpleNamespace

import pytest

from kilnlm.inference.lm_eval_adapter import HarnessModel
from kilnlm.inference.text_generator import TextGenerator
from kilnlm.tokenizers import load_tokenizer

VOCAB_SIZE = 257
# The counter gives the next byte a logit of 3, and every other 0.
MISS = -math.log(math.exp(3) + VOCAB_SIZE - 1)
HIT = 3 + MISS


@pytest.fixture
def model(counter):
    return counter(VOCAB_SIZE)


@pytest.fixture
def harness_model(model):
    return HarnessModel(TextGenerator(model, load_tokenizer("bytes"), 4, "eos"))


def requests(*arguments):
    return [SimpleNamespace(args=args) for args in arguments]


def test_only_the_continuation_is_scored_with_the_space_at_the_seam(harness_model):
    assert harness_model.loglikelihood(requests(("xa", "bc"), ("a", "bx"), ("a ", "!"), ("", "ab"))) == [
        (pytest.approx(2 * HIT), True),
        (pytest.approx(HIT + MISS), False),
        (pytest.approx(MISS + HIT), False),
        (pytest.approx(MISS + HIT), False),
    ]


def test_a_long_text_is_scored_once_in_full_windows(harness_model, model):
    assert harness_model.loglikelihood_rolling(requests(("abcdefghij",))) == [pytest.approx(MISS + 9 * HIT)]
    assert [len(seen) for seen in model.seen] == [4, 4, 4]


def test_generation_ends_at_a_stop_string_or_at_the_length(harness_model):
    options = [{"until": "ef"}, {"until": ["x", "d"]}, {"max_gen_toks": 5}]
    assert harness_model.generate_until(requests(*(("a", one) for one in options))) == ["bcd", "bc", "bcdef"]
