"""Wherever the real llama.cpp gives other ids, the export has warned; and what it warns of is true."""

import ast
import re
import shutil

import pytest
from exporters import llama_cpp
from exporters.llama_cpp import needs_llama_cpp
from exporters.tokenizer_variations import (
    BYTE_LEVEL,
    MARKED_TEXT,
    make_tokenizer,
    random_text,
    random_tokenizer,
)
from model_folders import Variation, write_model_folder
from tokenizers import AddedToken, Regex, Tokenizer, normalizers, pre_tokenizers

import kilnlm
from kilnlm import UserError
from kilnlm.runtime import notices
from kilnlm.tokenizers.byte_level import train_bpe

pytestmark = needs_llama_cpp
TEXTS = [random_text(0, 1500), " " + random_text(1, 20)]


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    """With room for any of the tokenizers."""
    folder = write_model_folder(tmp_path_factory.mktemp("weights") / "model", Variation(padding=300))
    for path in folder.glob("tokenizer*"):
        path.unlink()
    return folder


@pytest.fixture
def examples_warned_of(weights, tmp_path):
    def export_and_compare(backend):
        folder = shutil.copytree(weights, tmp_path / "model")
        backend.save(str(folder / "tokenizer.json"))
        file = kilnlm.export(folder, tmp_path / "model.gguf", format="gguf")
        found = [re.search(r"llama.cpp will .* such as ('.*'): it", one.text) for one in notices.collected()]
        examples = [ast.literal_eval(match[1]) for match in found if match]

        def differs(text):
            return llama_cpp.tokenize(file, text) != backend.encode(text).ids

        if examples:
            assert all(map(differs, examples))
        else:
            assert not any(map(differs, TEXTS))
        return examples

    return export_and_compare


COMMON = {family: (family, {}) for family in (*BYTE_LEVEL, "llama2")} | {
    "llama3 with ignore_merges": ("llama3", {"ignore_merges": True, "unmerged": "teat"}),
    "llama3 without it": ("llama3", {"unmerged": "teat"}),
    "an ignore_merges that changes nothing": ("gpt2", {"ignore_merges": True}),
    "plain added tokens": ("gpt2", {"added": ["<mask>", "naïve", "  ", "   "]}),
    "llama2 with special tokens": ("llama2", {"added": [AddedToken("<|end|>", special=True)]}),
}


@pytest.mark.parametrize(("family", "options"), COMMON.values(), ids=COMMON)
def test_a_common_tokenizer_gives_the_same_ids_with_no_warning(examples_warned_of, family, options):
    assert not examples_warned_of(make_tokenizer(family, **options))


def test_a_bpe_that_keeps_marks_with_their_letters_gives_the_same_ids(examples_warned_of, tmp_path):
    trained = train_bpe([MARKED_TEXT] * 9, 400)
    assert len(trained.encode("किताबें")) == 1
    trained.save(tmp_path / "trained")
    assert not examples_warned_of(Tokenizer.from_file(str(tmp_path / "trained/tokenizer.json")))


DIFFERENT = {
    option: ("gpt2", {"added": [AddedToken("<mask>", **{option: True})]})
    for option in ("lstrip", "rstrip", "single_word")
} | {
    "llama2 after add_tokens": ("llama2", {"added": ["<mask>"]}),
    "ignore_merges": ("gpt2", {"ignore_merges": True, "unmerged": "teat"}),
    "a token with no merge": ("llama2", {"unmerged": "a1"}),
    "NFC": ("qwen2", {"normalizer": normalizers.NFC()}),
    "Metaspace": ("llama2", {"normalizer": None, "pre_tokenizer": pre_tokenizers.Metaspace(split=False)}),
    "added tokens that overlap": ("gpt2", {"added": ["cat", "attic"]}),
    "an ordinary token with a special name": ("gpt2", {"unmerged": "<PAD>"}),
    "missing bytes": ("gpt2", {"has_all_bytes": False}),
}


@pytest.mark.parametrize(("family", "options"), DIFFERENT.values(), ids=DIFFERENT)
def test_an_option_that_llama_cpp_lacks_gets_a_warning_with_a_true_example(
    examples_warned_of, family, options
):
    assert examples_warned_of(make_tokenizer(family, **options))


@pytest.mark.parametrize("seed", range(20))
def test_any_mix_of_options_gives_the_same_ids_or_a_warning(examples_warned_of, seed):
    examples_warned_of(random_tokenizer(seed))


def test_rules_that_cannot_be_probed_are_refused(examples_warned_of):
    steps = [normalizers.Replace(" ", "▁"), normalizers.Replace(Regex("q+"), "k")]
    with pytest.raises(UserError, match=r"llama\.cpp has no match"):
        examples_warned_of(make_tokenizer("llama2", normalizer=normalizers.Sequence(steps)))
