import json
import math
from itertools import cycle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from data.kit import loaded, prose, word_level
from lm_eval.models.huggingface import HFLM
from model_folders import VARIATIONS, write_model_folder
from models.tiny_models import LLAMA, tiny_model
from running import random_model

from kilnlm import UserError
from kilnlm.inference.inference_model import InferenceModel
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
    return [SimpleNamespace(args=args, task_name="mine") for args in arguments]


def input_shapes(model):
    """A list that grows with each call of the model."""
    shapes = []
    model.register_forward_pre_hook(lambda module, args: shapes.append(tuple(args[0].shape)))
    return shapes


def test_only_the_continuation_is_scored_with_the_space_at_the_seam(harness_model):
    assert harness_model.loglikelihood(requests(("xa", "bc"), ("a", "bx"), ("a ", "!"), ("", "ab"))) == [
        (pytest.approx(2 * HIT), True),
        (pytest.approx(HIT + MISS), False),
        (pytest.approx(MISS + HIT), False),
        (pytest.approx(MISS + HIT), False),
    ]


def test_a_continuation_that_merges_into_the_contexts_last_token_is_not_free(model, tmp_path):
    tokenizer = loaded(tmp_path, word_level({"ab": 0, "a": 1, "b": 2, "c": 3, "ac": 4}, ["</s>"]))
    harness_model = HarnessModel(TextGenerator(model, tokenizer, 4, "eos"))
    assert harness_model.loglikelihood(requests(("a", "b"), ("a", "c"))) == [
        (pytest.approx(HIT), True),
        (pytest.approx(MISS), False),
    ]


def test_a_long_text_is_scored_once_in_full_windows(harness_model, model):
    shapes = input_shapes(model)
    assert harness_model.loglikelihood_rolling(requests(("abcdefghij",))) == [pytest.approx(MISS + 9 * HIT)]
    assert shapes == [(3, 4)]


def test_choices_of_one_token_share_a_sequence(harness_model, model):
    shapes = input_shapes(model)
    assert harness_model.loglikelihood(requests(("xa", "b"), ("xa", "c"), ("xa", ""))) == [
        (pytest.approx(HIT), True),
        (pytest.approx(MISS), False),
        (0, True),
    ]
    assert shapes == [(1, 2)]


@pytest.mark.parametrize("arch", ["llama", "pmnet"])
def test_batches_keep_to_their_size_and_answer_as_one_request_at_a_time(arch, monkeypatch):
    monkeypatch.setattr("kilnlm.inference.likelihood._LOGITS_PER_CHUNK", 7 * VOCAB_SIZE)
    model = tiny_model(arch, vocab_size=VOCAB_SIZE).eval()
    generator = TextGenerator(model, load_tokenizer("bytes"), 24, "eos")
    texts = [prose(20)[start : 2 * start + 1] for start in range(0, 36, 3)]
    settings = [{"max_gen_toks": 3}, {"max_gen_toks": 6, "until": "e"}, {"max_gen_toks": 4, "temperature": 1}]
    arguments = {
        "loglikelihood": [(text, text[:5]) for text in texts],
        "loglikelihood_rolling": [(text,) for text in texts],
        "generate_until": list(zip(texts, cycle(settings))),
    }
    shapes = input_shapes(model)
    for kind, args in arguments.items():
        torch.manual_seed(0)
        alone = [getattr(HarnessModel(generator), kind)([request])[0] for request in requests(*args)]
        passes_alone = len(shapes)
        shapes.clear()
        torch.manual_seed(0)
        batched = getattr(HarnessModel(generator, batch_tokens=100), kind)(requests(*args))
        if kind == "generate_until":
            assert batched == alone
        else:
            np.testing.assert_allclose(batched, alone, rtol=1e-5)
            assert len(shapes) < passes_alone
        assert max(rows for rows, _ in shapes) >= 4
        assert max(rows * length for rows, length in shapes) <= 100
        shapes.clear()


def test_a_longer_neighbour_does_not_change_longropes_angles():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
    definition = {
        "model_type": "phi3",
        "rope_scaling": rope,
        "original_max_position_embeddings": 8,
        "pad_token_id": 0,
    }
    model = random_model("hf", definition=json.dumps(definition), **LLAMA | {"vocab_size": VOCAB_SIZE}).eval()
    harness_model = HarnessModel(TextGenerator(model, load_tokenizer("bytes"), 24, "eos"))
    short, long = requests(("the tea", " i"), ("the tea", " is"))
    assert harness_model.loglikelihood([short, long])[0] == harness_model.loglikelihood([short])[0]


def test_a_batch_shrinks_with_the_free_memory(model, monkeypatch):
    monkeypatch.setattr("kilnlm.runtime.devices.free_memory", lambda device: 10**6)
    shapes = input_shapes(model)
    harness_model = HarnessModel(TextGenerator(model, load_tokenizer("bytes"), 4, "eos"))
    harness_model.loglikelihood_rolling(requests((prose(400),)))
    assert 1 < max(rows for rows, _ in shapes) < 10**6 / (4 * VOCAB_SIZE * 4) / 4


def test_a_users_own_cache_gets_one_sequence_at_a_time(counter):
    model = counter(VOCAB_SIZE, has_cache=True)
    shapes = input_shapes(model)
    harness_model = HarnessModel(TextGenerator(model, load_tokenizer("bytes"), 4, "eos"))
    options = {"max_gen_toks": 2}
    assert harness_model.generate_until(requests(("a", options), ("x", options))) == ["bc", "yz"]
    assert {rows for rows, _ in shapes} == {1}


@pytest.mark.parametrize("model_type", ["gpt_neox", "rwkv"])
def test_a_transformers_model_is_batched_only_if_that_changes_no_answer(model_type):
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "intermediate_size": 32, "vocab_size": VOCAB_SIZE}
    heads = {"num_attention_heads": 2} if model_type == "gpt_neox" else {}
    model = random_model("hf", definition=json.dumps({"model_type": model_type}), **sizes, **heads).eval()
    harness_model = HarnessModel(TextGenerator(model, load_tokenizer("bytes"), 16, "eos"))
    asked = requests(*((prompt, {"max_gen_toks": 3}) for prompt in ("a", "b", "c")))
    alone = [harness_model.generate_until([request])[0] for request in asked]
    shapes = input_shapes(model)
    assert harness_model.generate_until(asked) == alone
    assert model_type == "rwkv" or (3, 1) in shapes


def test_generation_ends_at_a_stop_string_or_at_the_length(harness_model):
    options = [{"until": "ef"}, {"until": ["x", "d"]}, {"max_gen_toks": 5}]
    assert harness_model.generate_until(requests(*(("a", one) for one in options))) == ["bcd", "bc", "bcdef"]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"max_new_tokens": 2}, "bc"),
        ({"max_tokens": 1, "num_beams": 1, "repetition_penalty": 1}, "b"),
        ({"max_gen_toks": 3, "max_new_tokens": 1}, "bcd"),
        ({"max_length": 3}, "bc"),
        ({"max_gen_toks": 3, "temperature": 9.0, "do_sample": False}, "bcd"),
        ({"max_gen_toks": 3, "do_sample": False, "top_k": -1, "top_p": 0}, "bcd"),
        ({"max_gen_toks": 3, "temperature": 9.0, "top_k": 1}, "bcd"),
    ],
)
def test_a_tasks_generation_arguments_are_honoured(harness_model, options, expected):
    assert harness_model.generate_until(requests(("a", options))) == [expected]


def test_a_temperature_alone_samples(harness_model):
    torch.manual_seed(0)
    assert (
        len(set(harness_model.generate_until(requests(*[("a", {"max_gen_toks": 3, "temperature": 1})] * 3))))
        == 3
    )


@pytest.mark.parametrize("key", ["num_beams", "repetition_penalty", "typical_p"])
def test_another_generation_argument_is_refused_by_name(harness_model, key):
    with pytest.raises(UserError, match=f"The task mine sets {key} to 2"):
        harness_model.generate_until(requests(("a", {key: 2})))


@pytest.mark.parametrize("name", ["plain", "llama2", "llama3_instruct"])
def test_every_kind_of_request_is_answered_as_by_the_harnesss_own_model(tmp_path, name):
    folder = write_model_folder(tmp_path / "model", VARIATIONS[name])
    opened = InferenceModel(folder, device="cpu", trusted=False)
    ours = HarnessModel(opened.text_generator(opened.require_tokenizer(None)))
    theirs = HFLM(str(folder), device="cpu", dtype="float32")
    long_text = prose(400)

    def compare(kind, *arguments):
        found = [getattr(model, kind)(requests(*arguments)) for model in (ours, theirs)]
        if kind == "generate_until":
            assert found[0] == found[1]
        else:
            np.testing.assert_allclose(*found, rtol=1e-4)

    pairs = [("the tea ", "is"), ("", "the tea"), ("", "<s>a"), ("<s>the", " tea</s>"), (long_text, " tea")]
    compare("loglikelihood", *pairs)
    prompts = ["the tea", "<s>the</s> tea", long_text]
    compare("generate_until", *((prompt, {"until": ["e"], "max_new_tokens": 9}) for prompt in prompts))
    theirs.add_bos_token = False  # else it scores a second BOS after its own
    compare("loglikelihood_rolling", ("the tea",), (long_text,))
