import pytest
import torch
import transformers
from model_folders import VARIATIONS, Variation, edit_json, random_variation, write_model_folder
from running import random_model

import kilnlm
from kilnlm import UserError
from kilnlm.inference.generation import SamplingParams
from kilnlm.inference.inference_model import InferenceModel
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


GREEDY = SamplingParams(temperature=0)
FOLDERS = VARIATIONS | {f"random {seed}": random_variation(seed) for seed in range(8)}


def transformers_continuation(model, tokenizer, prompt):
    """Without the EOS that some tokenizers append, and without a repetition penalty: both get a notice."""
    ids = tokenizer.encode(prompt)
    if tokenizer.encode("a")[-1] == tokenizer.eos_token_id:
        ids.pop()
    inputs = torch.tensor([ids]) if ids else None
    output = model.generate(
        inputs,
        attention_mask=torch.ones_like(inputs) if ids else None,
        do_sample=False,
        max_new_tokens=8,
        repetition_penalty=1.0,
        suppress_tokens=list(range(len(tokenizer), model.config.vocab_size)) or None,
    )[0]
    return output.tolist(), len(ids) or 1


@pytest.mark.parametrize("variation", FOLDERS.values(), ids=FOLDERS)
def test_greedy_ids_equal_transformers_for_any_folder(tmp_path, variation):
    folder = write_model_folder(tmp_path / "model", variation)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    loaded = InferenceModel(folder, device="cpu", trusted=False)
    generator = loaded.text_generator(loaded.require_tokenizer(None))
    for prompt in ("", " the tea", "<s>the</s> tea <|end|> <extra>", "is hot, 12 é中"):
        expected, prompt_length = transformers_continuation(model, tokenizer, prompt)
        ids = generator.encode_prompt(prompt)
        assert ids == expected[:prompt_length]
        assert [*ids, *generator.generate_ids(ids, len(expected) - len(ids), GREEDY)] == expected


def test_generation_stops_at_each_stop_id(tmp_path):
    folder = write_model_folder(tmp_path / "model", VARIATIONS["llama3_instruct"])
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids, start = transformers_continuation(model, tokenizer, "the")
    whole = tokenizer.decode(ids, skip_special_tokens=True)
    assert kilnlm.generate(folder, "the", temperature=0, max_new_tokens=8) == whole
    edit_json(folder / "generation_config.json", eos_token_id=[2, ids[start + 4]])
    stopped = tokenizer.decode(ids[: ids.index(ids[start + 4], start)], skip_special_tokens=True)
    assert kilnlm.generate(folder, "the", temperature=0, max_new_tokens=8) == stopped != whole


def test_a_generation_config_that_changes_greedy_text_gets_a_warning(tmp_path, capsys):
    options = {"repetition_penalty": 1.1, "num_beams": 1, "temperature": 0.6}
    kilnlm.stream(write_model_folder(tmp_path / "model", Variation(generation_config=options)))
    assert "sets repetition_penalty, which" in capsys.readouterr().err


def test_byte_fallback_goes_on_after_a_prompt_of_several_characters(tmp_path):
    tokenizer = load_tokenizer(str(write_model_folder(tmp_path / "model", Variation("llama"))))
    ids = tokenizer.encode("日本語文字")
    assert "".join(decode_stream(tokenizer, ids[:-6], ids[-6:])) == "文字"
