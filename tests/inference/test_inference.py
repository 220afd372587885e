import json
import math

import pytest
import torch
import transformers
from running import rows

import kilnlm
from kilnlm.inference.generation import Sampling
from kilnlm.inference.text_generator import decode_stream
from kilnlm.tokenizers import load_tokenizer


def test_eval_equals_transformers_in_windows_of_the_trained_length(trained, corpus):
    tokenizer = transformers.AutoTokenizer.from_pretrained(trained / "model")
    model, texts = (
        transformers.AutoModelForCausalLM.from_pretrained(trained / "model"),
        [row["text"] for row in rows(corpus)],
    )
    ids = torch.tensor([one for text in texts for one in (*tokenizer.encode(text), tokenizer.eos_token_id)])
    windows = [ids[None, start : start + 65] for start in range(0, len(ids) - 1, 64)]
    nats = sum(model(window, labels=window).loss.item() * (window.numel() - 1) for window in windows)
    scored = kilnlm.evaluate(trained, corpus)
    assert (scored["tokens"], scored["loss"]) == (
        len(ids) - 1,
        pytest.approx(nats / (len(ids) - 1), abs=1e-5),
    )
    assert scored["bits_per_byte"] == pytest.approx(nats / math.log(2) / sum(map(len, texts)), rel=1e-3)


def test_greedy_text_equals_transformers_and_arrives_in_pieces(trained):
    theirs = transformers.pipeline("text-generation", str(trained / "model"))(
        "a dog", do_sample=False, max_new_tokens=20
    )
    pieces = list(kilnlm.stream(trained, "a dog", temperature=0, max_new_tokens=20))
    assert len(pieces) > 3 and "a dog" + "".join(pieces) == theirs[0]["generated_text"]


def test_a_seed_decides_the_text_and_a_long_prompt_is_cut(trained):
    texts = [kilnlm.generate(trained, "the", seed=seed, temperature=1.5) for seed in (1, 1, 2)]
    assert texts[0] == texts[1] != texts[2]
    prompt = "the cat sees the hill. " * 50 + "a dog"
    assert kilnlm.generate(trained, prompt, temperature=0, max_new_tokens=1).split()[-1] in (
        "sees",
        "likes",
        "finds",
    )


@pytest.mark.parametrize(
    ("sampling", "allowed"), [({"top_k": 2}, {1, 3}), ({"top_p": 0.75}, {1, 3, 0}), ({}, {0, 1, 2, 3})]
)
def test_sampling_draws_from_the_likeliest(sampling, allowed):
    logits, generator = torch.tensor([0.2, 0.4, 0.1, 0.3]).log(), torch.Generator().manual_seed(0)
    assert {Sampling(1.0, **sampling).sample_token(logits, generator) for _ in range(200)} == allowed


@pytest.mark.parametrize("name", ["bytes", "bits"])
def test_pieces_end_on_whole_characters(name):
    tokenizer = load_tokenizer(name)
    assert list(decode_stream(tokenizer, tokenizer.encode("é"), tokenizer.encode("a中🙂"))) == [
        "a",
        "中",
        "🙂",
    ]


def test_the_harness_scores_local_tasks(trained, tmp_path):
    examples = [
        {
            "start": "the cat sees",
            "choices": ["the hill.", "sees sees"],
            "right": 0,
            "text": "a dog likes a river.",
        },
        {"start": "my owl", "choices": ["river the", "finds"], "right": 1, "text": "one fox sees its food."},
    ]
    for example in examples:
        example["greedy"] = kilnlm.generate(trained, example["start"], temperature=0).partition(".")[0][
            len(example["start"]) :
        ]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps(example) + "\n" for example in examples))
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "a.jsonl")}, "cache_dir": str(tmp_path)},
        "test_split": "test",
    }
    tasks = {
        "choosing": {
            "output_type": "multiple_choice",
            "doc_to_text": "start",
            "doc_to_choice": "choices",
            "doc_to_target": "right",
        },
        "reading": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"},
        "writing": {"doc_to_text": "start", "doc_to_target": "greedy", "generation_kwargs": {"until": ["."]}},
    }
    for name, task in tasks.items():
        (tmp_path / f"{name}.yaml").write_text(json.dumps({"task": name} | common | task))
    found = kilnlm.evaluate_tasks(trained, "choosing,reading,writing", task_path=tmp_path)["tasks"]
    assert found["choosing"]["acc"] == found["writing"]["exact_match"] == 1

    model, tokenizer = (
        transformers.AutoModelForCausalLM.from_pretrained(trained / "model"),
        load_tokenizer(str(trained / "model")),
    )
    texts = [torch.tensor([[tokenizer.eos_id, *tokenizer.encode(example["text"])]]) for example in examples]
    nats = sum(model(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in texts)
    assert found["reading"]["bits_per_byte"] == pytest.approx(nats / math.log(2) / 42, rel=1e-4)
