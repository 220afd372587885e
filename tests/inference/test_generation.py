import pytest
import torch

from kilnlm import UserError
from kilnlm.inference.generation import SamplingParams, generate_ids

GREEDY = SamplingParams(temperature=0)


def draw(sampling, probabilities, count):
    logits = torch.tensor(probabilities).log()
    rng = torch.Generator().manual_seed(0)
    return [sampling.sample_token(logits, rng) for _ in range(count)]


@pytest.mark.parametrize(
    ("narrowing", "allowed"),
    [
        ({}, {0, 1, 2, 3}),
        ({"top_k": 2}, {1, 3}),
        ({"top_k": 9}, {0, 1, 2, 3}),
        ({"top_p": 0.75}, {1, 3, 0}),
        ({"top_k": 2, "top_p": 0.5}, {1}),
    ],
)
def test_top_k_and_top_p_keep_the_likeliest(narrowing, allowed):
    assert set(draw(SamplingParams(1.0, **narrowing), [0.2, 0.4, 0.1, 0.3], 200)) == allowed


@pytest.mark.parametrize(("temperature", "frequency"), [(1e-50, 1), (0.5, 0.9), (1, 0.75), (1000, 0.5)])
def test_temperature_sharpens_or_flattens(temperature, frequency):
    tokens = draw(SamplingParams(temperature), [0.25, 0.75], 1000)
    assert sum(tokens) / len(tokens) == pytest.approx(frequency, abs=0.05)


@pytest.mark.parametrize("mistake", [{"temperature": -1}, {"top_k": -1}, {"top_p": 0}, {"top_p": 1.5}])
def test_a_setting_out_of_range_is_refused(mistake):
    (key,) = mistake
    with pytest.raises(UserError, match=f"--{key.replace('_', '-')} is"):
        SamplingParams(**mistake)


@pytest.mark.parametrize("has_cache", [False, True])
@pytest.mark.parametrize("ids_per_symbol", [1, 3])
def test_the_model_sees_the_latest_whole_symbols_and_never_more_than_its_context(
    counter, has_cache, ids_per_symbol
):
    model = counter(100, has_cache=has_cache)
    ids = generate_ids(
        model, range(15), 30, GREEDY, vocab_size=100, context=10, ids_per_symbol=ids_per_symbol
    )
    assert list(ids) == list(range(15, 45))
    for length_so_far, seen in enumerate(model.seen, 15):
        assert seen == list(range(length_so_far - len(seen), length_so_far))
        assert 3 <= len(seen) <= 10
        assert seen[0] % ids_per_symbol == 0


def test_the_padding_of_the_embedding_is_never_sampled(counter):
    assert max(generate_ids(counter(100), [9], 50, SamplingParams(1.0), vocab_size=10, context=8)) == 9
