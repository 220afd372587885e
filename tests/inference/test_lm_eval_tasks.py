import json
import math

import pytest
import torch
import transformers

import kilnlm
from kilnlm.tokenizers import load_tokenizer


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

    first = kilnlm.evaluate_tasks(trained, ["reading"], task_path=tmp_path, limit=1)["tasks"]["reading"]
    nats = model(texts[0], labels=texts[0]).loss.item() * (texts[0].numel() - 1)
    assert first["bits_per_byte"] == pytest.approx(nats / math.log(2) / len(examples[0]["text"]), rel=1e-4)
