import json
import os
import re
import shlex
import shutil

import pytest
import tokenizers
import torch
import transformers
from huggingface_hub.utils import filter_repo_objects
from model_folders import (
    BOS,
    CHAT,
    EOS,
    TEXTS,
    VARIATIONS,
    Variation,
    edit_json,
    random_variation,
    write_model_folder,
)
from running import losses, stopped, weights, without_shape
from safetensors.torch import load_file, save_file

import kilnlm
from kilnlm import UserError
from kilnlm.models.llama import Llama
from kilnlm.runs.saved_model import find_model

STILL = {"optim.lr": 1e-9, "optim.adam_lr": 1e-9, "train.steps": 1}
IDS = torch.arange(3, 360, 9)[None]
SEEDS = range(int(os.environ.get("KILNLM_TEST_VARIATIONS", "8")))
GENERATION_KEYS = ("bos_token_id", "eos_token_id", "do_sample", "temperature", "top_p", "repetition_penalty")


def continued(tiny, origin, **keys):
    plain = {
        key: value for key, value in without_shape(tiny).items() if key not in ("tokenizer", "train.seq_len")
    }
    return kilnlm.train(plain | {"model.init_from": str(origin)} | keys)


def test_a_continued_run_starts_from_the_loss_of_its_origin(tiny, trained, tmp_path):
    half = kilnlm.export(trained, tmp_path / "half", dtype="bf16")
    run = continued(tiny, half)
    assert losses(run.out)[0] == pytest.approx(losses(trained)[-1], abs=0.2)
    assert {tensor.dtype for tensor in weights(run.out).values()} == {torch.float32}
    assert isinstance(kilnlm.load(run.out), Llama)
    assert kilnlm.resume(run.out).metrics == run.metrics


def test_a_larger_tokenizer_grows_the_embedding(tiny, trained, tmp_path):
    larger = tokenizers.Tokenizer.from_file(str(trained / "model/tokenizer.json"))
    larger.add_tokens(["<new>", "<newer>"])
    larger.save(str(tmp_path / "larger.json"))
    before = weights(trained)["model.embed_tokens.weight"]
    after = weights(continued(tiny, trained, tokenizer=str(tmp_path / "larger.json"), **STILL).out)[
        "model.embed_tokens.weight"
    ]
    torch.testing.assert_close(after, torch.cat([before, before.mean(0).expand(2, -1)]))


def test_another_shape_is_refused(tiny, trained):
    with pytest.raises(UserError, match=r"model\.num_attention_heads is 2, but .* has 4"):
        continued(tiny, trained, **{"model.num_attention_heads": 2})
    with pytest.raises(UserError, match="is a llama model"):
        continued(tiny, trained, **{"model.arch": "pmnet"})


@pytest.mark.parametrize(
    "feature",
    [
        {"attention_bias": True},
        {"hidden_act": "gelu"},
        {"rope_scaling": {"rope_type": "linear", "factor": 2.0}},
    ],
)
def test_a_feature_that_our_llama_lacks_takes_the_hf_route(tiny, trained, tmp_path, feature, capsys):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 4}
    theirs = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(vocab_size=300, initializer_range=0.3, **sizes, **feature)
    )
    theirs.save_pretrained(tmp_path / "theirs")
    shutil.copy(trained / "model/tokenizer.json", tmp_path / "theirs")
    run, ids = continued(tiny, tmp_path / "theirs", **STILL), torch.randint(300, (1, 30))
    assert "transformers runs it" in capsys.readouterr().err
    torch.testing.assert_close(kilnlm.load(run.out)(ids).logits, theirs(ids).logits, rtol=0, atol=1e-4)


def test_weights_that_the_config_does_not_explain_are_refused(tiny, tmp_path):
    folder = kilnlm.train(tiny | {"model.arch": "qwen3"}).model
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | {"model_type": "llama"})
    )
    with pytest.raises(UserError, match="leaves no place"):
        kilnlm.load(folder)


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2"])
def test_eval_of_a_hub_model_equals_transformers(name, real_data, tmp_path):
    (tmp_path / "a.txt").write_text(
        text := (real_data / "wikitext-2-valid.txt").read_text("utf-8")[:1200], "utf-8"
    )
    try:
        ours = kilnlm.evaluate(name, tmp_path / "a.txt")
    except UserError as error:
        if "could not be fetched" not in str(error):
            raise
        pytest.skip(f"{name} cannot be downloaded")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = torch.tensor([[*tokenizer.encode(text), tokenizer.eos_token_id]])
    with torch.no_grad():
        theirs = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)(
            ids, labels=ids
        ).loss
    assert (ours["tokens"], ours["loss"]) == (ids.numel() - 1, pytest.approx(theirs.item(), abs=1e-3))


def from_folder(tiny, folder):
    keys = {key: value for key, value in without_shape(tiny).items() if key != "tokenizer"}
    return keys | STILL | {"model.init_from": str(folder), "log.prompts": []}


def behaviour(folder):
    """All that transformers does with a folder."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    templates = tokenizer.chat_template or {}
    names = list(templates) if isinstance(templates, dict) else [None]
    chats = {name: tokenizer.apply_chat_template(CHAT, chat_template=name, tokenize=False) for name in names}
    generation = model.generation_config.to_dict()
    facts = {
        "ids": [tokenizer.encode(text) for text in [*TEXTS, "a<|end|> b</s>c", *chats.values()]],
        "text": tokenizer.decode(tokenizer.encode(TEXTS[1])),
        "chats": chats,
        "special": set(tokenizer.all_special_tokens) - {"<s>", "</s>"},
        "turn": getattr(tokenizer, "turn_token", None),
        "eos": model.config.eos_token_id,
        "generation": [generation[key] for key in GENERATION_KEYS],
    }
    with torch.no_grad():
        return facts, model(IDS).logits


@pytest.mark.parametrize(
    "variation", [*VARIATIONS.values(), *map(random_variation, SEEDS)], ids=[*VARIATIONS, *map(str, SEEDS)]
)
def test_a_model_comes_out_as_it_went_in(tiny, tmp_path, variation):
    folder = write_model_folder(tmp_path / "source", variation)
    facts, logits = behaviour(folder)
    saved = find_model(folder)
    for text, ids in zip(TEXTS, facts["ids"], strict=False):
        assert [BOS] * (saved.marks == "bos_eos") + saved.tokenizer.encode(text) + [
            EOS
        ] * saved.adds_eos == ids
    torch.testing.assert_close(kilnlm.load(folder)(IDS).logits, logits, rtol=0, atol=1e-4)

    for result in (kilnlm.export(folder, tmp_path / "export"), kilnlm.train(from_folder(tiny, folder)).model):
        new_facts, new_logits = behaviour(result)
        assert new_facts == facts
        torch.testing.assert_close(new_logits, logits, rtol=0, atol=1e-4)
        assert find_model(result).stop_ids == saved.stop_ids


def test_a_run_keeps_it_all_once_the_pretrained_folder_is_gone(tiny, tmp_path, capsys):
    folder = write_model_folder(tmp_path / "source", VARIATIONS["llama3_instruct"])
    facts, _ = behaviour(folder)
    stopped(from_folder(tiny, folder) | {"train.steps": 3}, 1)
    reasons = json.loads((tmp_path / "run/run.json").read_text())["reasons"]
    assert reasons["data.marks"].startswith("the model's tokenizer adds BOS")
    shutil.rmtree(folder)

    from_checkpoint = kilnlm.export(tiny["out"], tmp_path / "export", verify=True)
    resumed = kilnlm.resume(tiny["out"]).model
    branch = kilnlm.train(
        {"branch_from": tiny["out"], "train.steps": 5, "out": str(tmp_path / "branch")}
    ).model
    again = kilnlm.train(from_folder(tiny, branch) | {"out": str(tmp_path / "again")}).model
    for result in (from_checkpoint, resumed, branch, again):
        assert behaviour(result)[0] == facts
    warnings = re.findall("Warning: .*", capsys.readouterr().err)
    assert [warning for warning in warnings if "optim.lr" not in warning] == []  # the weights are held still


@pytest.mark.parametrize("from_scratch", [False, True])
def test_the_export_adds_bos_only_where_training_did(tiny, tmp_path, from_scratch):
    folder = write_model_folder(tmp_path / "source", VARIATIONS["llama3_instruct"])
    keys = (
        tiny | STILL | {"tokenizer": str(folder)}
        if from_scratch
        else from_folder(tiny, folder) | {"data.marks": "eos"}
    )
    before, after = behaviour(folder)[0], behaviour(kilnlm.train(keys).model)[0]
    assert [[BOS, *ids] for ids in after["ids"]] == before["ids"]
    assert after["chats"] == before["chats"]


def test_another_tokenizer_does_not_take_the_models_stop_ids(tiny, tmp_path, capsys):
    folder = write_model_folder(tmp_path / "source", VARIATIONS["llama3_instruct"])
    run = kilnlm.train(from_folder(tiny, folder) | {"tokenizer": "bytes"})
    assert "stop ids and chat template are dropped" in capsys.readouterr().err
    assert find_model(run.model).stop_ids == [256]


def run_the_advice(error, monkeypatch, folder):
    python, flag, code = shlex.split(str(error.value).partition("use the new folder: ")[2])
    assert (python, flag) == ("python", "-c")
    monkeypatch.chdir(folder)
    exec(code, {})


def test_pickled_weights_are_refused_with_a_command_that_converts_them(tiny, tmp_path, monkeypatch):
    folder = write_model_folder(tmp_path / "it's $mine", VARIATIONS["llama3_instruct"])
    facts, logits = behaviour(folder)
    torch.save(load_file(folder / "model.safetensors"), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    with pytest.raises(UserError, match="Pickled weights") as error:
        kilnlm.train(from_folder(tiny, folder) | {"data.cache_dir": str(tmp_path / "cache")})
    assert not (tmp_path / "cache").exists()

    run_the_advice(error, monkeypatch, tmp_path)
    new_facts, new_logits = behaviour(kilnlm.train(from_folder(tiny, f"{folder}-safetensors")).model)
    assert new_facts == facts
    torch.testing.assert_close(new_logits, logits, rtol=0, atol=1e-4)


def test_an_adapter_is_refused_with_a_command_that_merges_it(tiny, tmp_path, monkeypatch):
    import peft

    base = transformers.AutoModelForCausalLM.from_pretrained(write_model_folder(tmp_path / "base"))
    adapted = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter")
    with pytest.raises(UserError, match="PEFT adapter") as error:
        kilnlm.train(from_folder(tiny, tmp_path / "adapter"))

    run_the_advice(error, monkeypatch, tmp_path)
    merged = kilnlm.train(from_folder(tiny, "adapter-merged")).model
    torch.testing.assert_close(kilnlm.load(merged)(IDS).logits, adapted(IDS).logits, rtol=0, atol=1e-4)


def as_int8(folder):
    file = folder / "model-00001-of-00002.safetensors"
    save_file({name: tensor.to(torch.int8) for name, tensor in load_file(file).items()}, file)


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda folder: (folder / "model-00002-of-00002.safetensors").unlink(), "model-00002-of-00002"),
        (lambda folder: edit_json(folder / "config.json", intermediate_size=48), "shape.*config.json"),
        (lambda folder: edit_json(folder / "config.json", num_hidden_layers=3), r"layers\.2\..*config\.json"),
        (lambda folder: edit_json(folder / "config.json", tie_word_embeddings=True), "tie_word_embeddings"),
        (lambda folder: edit_json(folder / "config.json", quantization_config={"bits": 4}), "is quantized"),
        (as_int8, "quantized to torch.int8"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "no tokenizer.json"),
    ],
)
def test_an_unusable_model_is_refused_before_the_data_is_tokenized(
    tiny, tmp_path, model_type, spoil, message
):
    folder = write_model_folder(tmp_path / "source", Variation(model_type=model_type, shards=2))
    spoil(folder)
    with pytest.raises(UserError, match=message):
        kilnlm.train(from_folder(tiny, folder) | {"data.cache_dir": str(tmp_path / "cache")})
    assert not (tmp_path / "cache").exists()


def test_a_hub_model_is_checked_without_its_weights_and_resumes_without_the_hub(tiny, tmp_path, monkeypatch):
    folder = write_model_folder(tmp_path / "snapshot", VARIATIONS["added_tokens_decoder"])
    facts, _ = behaviour(folder)
    listing = ["config.json", "pytorch_model.bin"]

    def snapshot_download(name, **patterns):
        files = [str(path.relative_to(folder)) for path in folder.rglob("*.*")]
        for file in filter_repo_objects(files, **patterns):
            (tmp_path / "cached" / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(folder / file, tmp_path / "cached" / file)
        return tmp_path / "cached"

    with monkeypatch.context() as patch:
        patch.setattr("huggingface_hub.snapshot_download", snapshot_download)
        patch.setattr("huggingface_hub.list_repo_files", lambda name: listing)
        patch.setattr("kilnlm.tokenizers.loading._download_from_hub", lambda name: tmp_path / "cached")
        with pytest.raises(UserError, match=r"Pickled weights.*from_pretrained\('org/model'\)"):
            kilnlm.train(from_folder(tiny, "org/model"))
        listing.append("model.safetensors")
        stopped(from_folder(tiny, "org/model") | {"train.steps": 2}, 1)
    shutil.rmtree(tmp_path / "cached")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert behaviour(kilnlm.resume(tiny["out"]).model)[0] == facts
