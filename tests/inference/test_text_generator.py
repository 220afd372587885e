import pytest
import transformers
from running import random_model

import kilnlm
from kilnlm import UserError
from kilnlm.inference.generation import SamplingParams
from kilnlm.inference.text_generator import TextGenerator, decode_stream
from kilnlm.tokenizers import load_tokenizer


def test_greedy_text_equals_transformers_and_arrives_in_chunks(trained):
    theirs = transformers.pipeline("text-generation", str(trained / "model"))(
        "a dog", do_sample=False, max_new_tokens=20
    )
    chunks = list(kilnlm.stream(trained, "a dog", temperature=0, max_new_tokens=20))
    assert len(chunks) > 3 and "a dog" + "".join(chunks) == theirs[0]["generated_text"]


def test_a_seed_decides_the_text(trained):
    texts = [kilnlm.generate(trained, "the", seed=seed, temperature=1.5) for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]


@pytest.mark.parametrize("narrowing", [{"top_k": 1}, {"top_p": 1e-6}])
def test_top_k_and_top_p_reach_the_sampler(trained, narrowing):
    greedy = kilnlm.generate(trained, "the", temperature=0, max_new_tokens=10)
    assert kilnlm.generate(trained, "the", temperature=5, max_new_tokens=10, **narrowing) == greedy


def test_a_long_prompt_is_truncated_with_a_warning(trained, capsys):
    prompt = "the cat sees the hill. " * 50 + "a dog"
    text = kilnlm.generate(trained, prompt, temperature=0, max_new_tokens=1)
    assert text.split()[-1] in ("sees", "likes", "finds")
    assert "sees only the last 64" in capsys.readouterr().err


def test_a_prompt_starts_as_a_document_did_in_training():
    tokenizer = load_tokenizer("bytes")
    tokenizer.bos_id = 7
    plain = TextGenerator(None, tokenizer, 8, "eos")
    assert (plain.encode_prompt("a"), plain.encode_prompt("")) == ([97], [tokenizer.eos_id])
    with_bos = TextGenerator(None, tokenizer, 8, "bos_eos")
    assert (with_bos.encode_prompt("a"), with_bos.encode_prompt("")) == ([7, 97], [7])
    with pytest.raises(UserError, match="Give a --prompt"):
        TextGenerator(None, load_tokenizer("bits"), 8, "eos").encode_prompt("")


def test_bits_are_generated_in_whole_bytes():
    generator = TextGenerator(random_model("bit", num_layers=1).eval(), load_tokenizer("bits"), 27, "eos")
    calls = []
    generator.model.register_forward_hook(lambda *_: calls.append(None))
    list(generator.continue_prompt("a", 10, SamplingParams()))
    assert len(calls) == 18


@pytest.mark.parametrize("name", ["bytes", "bits"])
def test_chunks_end_on_whole_characters(name):
    tokenizer = load_tokenizer(name)
    chunks = decode_stream(tokenizer, tokenizer.encode("é"), tokenizer.encode("a中🙂"))
    assert list(chunks) == ["a", "中", "🙂"]


def test_the_text_ends_at_eos_and_keeps_an_unfinished_character():
    tokenizer = load_tokenizer("bytes")
    ids = [*"a中".encode()[:2], tokenizer.eos_id, *b"next"]
    assert list(decode_stream(tokenizer, [], ids)) == ["a", "\ufffd"]
