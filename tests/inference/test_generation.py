import math
from dataclasses import replace

import pytest
import torch
from models.tiny_models import SHAPES, random_ids, tiny_model
from running import random_model

from kilnlm import UserError
from kilnlm.inference.generation import Decoder, SamplingParams

GREEDY = SamplingParams(temperature=0)


def draw(sampling, probabilities, count):
    logits = torch.tensor(probabilities).log()
    rng = torch.Generator().manual_seed(0)
    return sampling.sample(logits.expand(count, -1), [rng] * count).tolist()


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
    ids = Decoder(model, 100, context=10, ids_per_symbol=ids_per_symbol).generate(range(15), 30, GREEDY)
    assert list(ids) == list(range(15, 45))
    for length_so_far, seen in enumerate(model.seen, 15):
        assert seen == list(range(length_so_far - len(seen), length_so_far))
        assert 3 <= len(seen) <= 10
        assert seen[0] % ids_per_symbol == 0


def test_the_padding_of_the_embedding_is_never_sampled(counter):
    assert max(Decoder(counter(100), vocab_size=10, context=8).generate([9], 50, SamplingParams(1.0))) == 9


@pytest.mark.parametrize("narrowing", [{}, {"top_k": 3, "top_p": 0.9}])
@pytest.mark.parametrize(("ids", "value"), [(7, math.nan), (7, math.inf), (slice(None), -math.inf)])
def test_logits_that_are_not_finite_end_sampling_but_not_greedy_decoding(narrowing, ids, value):
    model = tiny_model().eval()
    model.register_forward_hook(lambda _, __, output: output.logits.__setitem__((..., ids), value))
    decoder = Decoder(model, model.vocab_size, context=8)
    with pytest.raises(UserError, match="logits are not finite"):
        # The host reads last, as on a GPU, so the model runs on after the first such step.
        list(decoder.generate([1], 3, SamplingParams(1.0, **narrowing), stream=False))
    assert len(list(decoder.generate([1], 3, GREEDY))) == 3


def test_an_id_that_the_model_rules_out_is_never_sampled():
    assert set(draw(SamplingParams(1.0), [0.5, 0.0, 0.5], 50)) == {0, 2}


def test_the_callers_default_device_and_dtype_change_nothing(counter):
    decoder = Decoder(counter(100), vocab_size=100, context=8)
    expected = list(decoder.generate([1], 20, SamplingParams(1.0)))
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.device("meta"):
            assert list(decoder.generate([1], 20, SamplingParams(1.0))) == expected
    finally:
        torch.set_default_dtype(torch.float32)


def test_a_seed_draws_what_torchs_multinomial_draws():
    probabilities = [0.2, 0.4, 0.1, 0.3]
    rng = torch.Generator().manual_seed(0)
    expected = [int(torch.multinomial(torch.tensor(probabilities), 1, generator=rng)) for _ in range(50)]
    assert draw(SamplingParams(1.0), probabilities, 50) == expected


@pytest.mark.parametrize("sampling", [GREEDY, SamplingParams(1.0, top_p=0.9)])
@pytest.mark.parametrize("arch", [*SHAPES, "hf"])
def test_prompts_of_any_lengths_get_in_a_batch_what_they_get_alone(arch, sampling):
    if arch == "hf":
        model = random_model("hf", definition='{"model_type": "mistral"}', **SHAPES["llama"]).eval()
    else:
        model = tiny_model(arch).eval()
    decoder = Decoder(model, model.vocab_size, context=12, ids_per_symbol=3 if arch == "bit" else 1)
    prompts = [ids.tolist() for ids in random_ids(model, 32).split([5, 1, 9, 17])]
    together = [[] for _ in prompts]
    for index, token in decoder.generate_batch(prompts, 10, sampling, seeds=range(4)):
        together[index].append(token)
    for seed, prompt in enumerate(prompts):
        assert together[seed][:10] == list(decoder.generate(prompt, 10, replace(sampling, seed=seed)))
