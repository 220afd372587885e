import json
import math
import shutil

import lm_eval
import pytest
import torch
import transformers
from data.kit import write_jsonl
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from model_folders import VARIATIONS, write_model_folder

import kilnlm
from kilnlm import UserError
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


def write_tasks(folder, **tasks):
    data = write_jsonl(folder / "a.jsonl", [{"start": "the tea", "text": " is hot"}])
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(folder)},
        "test_split": "test",
        "doc_to_text": "start",
        "doc_to_target": "text",
    }
    for name, task in tasks.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name} | common | task))
    return folder


def test_a_model_with_bos_scores_as_the_harnesss_own_model_does_also_as_a_module(tmp_path):
    folder = write_model_folder(tmp_path / "model", VARIATIONS["llama2"])
    tasks = write_tasks(tmp_path / "tasks", likely={"output_type": "loglikelihood"})
    expected = lm_eval.simple_evaluate(
        HFLM(str(folder), device="cpu", dtype="float32"),
        tasks=["likely"],
        task_manager=TaskManager(include_path=str(tasks), include_defaults=False),
        bootstrap_iters=0,
    )["results"]["likely"]["perplexity,none"]
    for model in (folder, kilnlm.load(folder)):
        found = kilnlm.evaluate_tasks(model, "likely", task_path=tasks)["tasks"]["likely"]
        assert found["perplexity"] == pytest.approx(expected, rel=1e-3)


def test_what_cannot_be_run_is_refused_before_any_task_is_scored(trained, tmp_path):
    tasks = write_tasks(
        tmp_path / "tasks",
        likely={"output_type": "loglikelihood"},
        beams={"generation_kwargs": {"num_beams": 4}},
        broken={"doc_to_text": "{{ missing }}"},
    )
    model = kilnlm.load(trained)
    model.register_forward_hook(lambda *_: pytest.fail("The model has run."))
    with pytest.raises(UserError, match="The task beams sets num_beams to 4"):
        kilnlm.evaluate_tasks(model, "likely,beams", task_path=tasks)
    with pytest.raises(UserError, match=r"cannot run likely, broken.*'missing' is undefined"):
        kilnlm.evaluate_tasks(model, "likely,broken", task_path=tasks)


def test_a_tokenizer_larger_than_the_model_is_refused(trained, tmp_path):
    folder = shutil.copytree(trained / "model", tmp_path / "model")
    load_tokenizer("byt5").save(tmp_path / "larger")
    shutil.copytree(tmp_path / "larger", folder, dirs_exist_ok=True)
    tasks = write_tasks(tmp_path / "tasks", likely={"output_type": "loglikelihood"})
    with pytest.raises(UserError, match="vocabulary size is 384, but the model's is 300"):
        kilnlm.evaluate_tasks(folder, "likely", task_path=tasks)
