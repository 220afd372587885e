import json
import shutil

import pytest
import torch
import transformers
from model_folders import Variation, write_model_folder
from running import same_weights, stopped, weights, without_shape

import kilnlm
from kilnlm import UserError
from kilnlm.tokenizers import load_tokenizer

SMALL = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
KINDS = {
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 32},
    "gemma2": SMALL | {"head_dim": 8, "final_logit_softcapping": 0.5},
    "mixtral": SMALL | {"num_local_experts": 4, "output_router_logits": True, "router_aux_loss_coef": 0.5},
    "mamba": {"hidden_size": 16, "num_hidden_layers": 1, "state_size": 4},
}
REMOTE_CODE = """
from pathlib import Path

from transformers import LlamaConfig, LlamaForCausalLM

Path({marker!r}).touch()


class OddConfig(LlamaConfig):
    model_type = "odd"


class OddForCausalLM(LlamaForCausalLM):
    config_class = OddConfig
"""


def hf_keys(tiny, tmp_path, kind):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind, "vocab_size": 100} | KINDS[kind]))
    return without_shape(tiny) | {
        "model.arch": "hf",
        "model.config": str(tmp_path / "config.json"),
        "train.steps": 6,
    }


@pytest.mark.parametrize("kind", KINDS)
def test_a_transformers_model_trains_resumes_and_keeps_its_own_loss(tiny, tmp_path, kind):
    keys = hf_keys(tiny, tmp_path, kind) | {"log.sample_tokens": 4}
    whole = kilnlm.train(keys | {"out": str(tmp_path / "whole")})
    stopped(keys, 3)
    (tmp_path / "config.json").unlink()
    assert same_weights(kilnlm.resume(keys["out"]).out, whole.out)

    ours, theirs = kilnlm.load(whole.out), transformers.AutoModelForCausalLM.from_pretrained(whole.model)
    ids = torch.randint(257, (2, 20), generator=torch.Generator().manual_seed(0))
    assert ours(ids[:, :-1], targets=ids[:, 1:]).loss.item() / 38 == pytest.approx(
        theirs(ids, labels=ids).loss.item(), abs=1e-5
    )
    assert ours(ids, targets=torch.full_like(ids, -100)).loss == 0
    greedy = (
        theirs.generate(
            torch.tensor([list(b"the")]), max_new_tokens=6, do_sample=False, output_router_logits=False
        )
        if kind == "mixtral"
        else theirs.generate(torch.tensor([list(b"the")]), max_new_tokens=6, do_sample=False)
    )
    assert kilnlm.generate(whole.out, "the", max_new_tokens=6, temperature=0) == bytes(
        greedy[0].tolist()
    ).decode(errors="replace")


def test_a_sequence_that_fills_the_positions_still_scores_its_last_target(tiny, tmp_path):
    model, ids = kilnlm.load(kilnlm.train(hf_keys(tiny, tmp_path, "gpt2")).out), torch.randint(257, (2, 33))
    plain = torch.nn.functional.cross_entropy(model(ids[:, :-1]).logits.mT, ids[:, 1:], reduction="sum")
    torch.testing.assert_close(model(ids[:, :-1], targets=ids[:, 1:]).loss, plain)


def test_overrides(tiny, tmp_path):
    keys, file = hf_keys(tiny, tmp_path, "gpt2"), tmp_path / "changes.json"
    with pytest.raises(UserError, match=r"changes\.json"):
        kilnlm.train(keys | {"model.overrides": str(file)})
    file.write_text('{"n_layr": 1}')
    with pytest.raises(UserError, match=r"Did you mean model\.n_layer"):
        kilnlm.train(keys | {"model.overrides": str(file)})
    with pytest.raises(UserError, match=r"Unknown key model\.depth"):
        kilnlm.train(keys | {"model.depth": 1})
    file.write_text('{"n_layer": 1, "vocab_size": 300}')
    stored = weights(kilnlm.train(keys | {"model.overrides": str(file), "model.hidden_size": "16"}).out)
    assert stored["transformer.wte.weight"].shape == (300, 16)
    assert not any(".h.1." in name for name in stored)


def test_custom_code_runs_only_when_trusted(tiny, tmp_path):
    (folder := tmp_path / "odd").mkdir()
    (folder / "modeling_odd.py").write_text(REMOTE_CODE.format(marker=str(tmp_path / "ran")))
    code = {"AutoConfig": "modeling_odd.OddConfig", "AutoModelForCausalLM": "modeling_odd.OddForCausalLM"}
    (folder / "config.json").write_text(
        json.dumps({"model_type": "odd", "vocab_size": 257, "auto_map": code} | SMALL)
    )
    keys = without_shape(tiny) | {"model.arch": "hf", "model.config": str(folder), "train.steps": 2}
    with pytest.raises(UserError, match="trust_remote_code"):
        kilnlm.train(keys)
    assert not (tmp_path / "ran").exists()
    stopped(keys | {"model.trust_remote_code": True}, 1)
    shutil.rmtree(folder)
    run = kilnlm.resume(keys["out"], **{"model.trust_remote_code": True})
    branch = {"branch_from": keys["out"], "train.steps": 3, "out": str(tmp_path / "branch")}
    kilnlm.train(branch | {"model.trust_remote_code": True})
    with pytest.raises(UserError, match="trust-remote-code"):
        kilnlm.load(run.out)
    assert type(kilnlm.load(run.out, trust_remote_code=True).inner).__name__ == "OddForCausalLM"

    (run.model / "notes.py").write_text("password = 1")
    (run.model / "helper.py").write_text("")
    with (run.model / "modeling_odd.py").open("a") as file:
        file.write("from .helper import *\n")
    exported = kilnlm.export(run.model, tmp_path / "export", trust_remote_code=True)
    assert sorted(path.name for path in exported.glob("*.py")) == ["helper.py", "modeling_odd.py"]


@pytest.mark.parametrize("unset", [None, "auto"])
def test_an_unset_vocabulary_size_is_the_tokenizers(tiny, tmp_path, unset):
    run = kilnlm.train(hf_keys(tiny, tmp_path, "gpt2") | {"model.vocab_size": unset, "train.steps": 1})
    assert kilnlm.load(run.out).vocab_size == 257


@pytest.mark.parametrize("change", [{"model.n_embd": -4}, {"model.n_head": 0}, {"model.n_layer": "x"}])
def test_an_impossible_size_is_refused(tiny, tmp_path, change):
    with pytest.raises(UserError, match="Fix the model's keys"):
        kilnlm.train(hf_keys(tiny, tmp_path, "gpt2") | change)


def test_a_whole_number_may_have_an_exponent(tiny, tmp_path):
    run = kilnlm.train(hf_keys(tiny, tmp_path, "gpt2") | {"model.n_positions": "1e2", "train.steps": 1})
    assert kilnlm.load(run.out).max_length == 100


def test_an_infinite_value_in_the_config_survives_saving(tiny, tmp_path):
    sizes = {
        "hidden_size": 16,
        "num_heads": 4,
        "head_dim": 8,
        "n_groups": 1,
        "state_size": 4,
        "chunk_size": 8,
    }
    keys = {"arch": "hf", "model_type": "mamba2", "num_hidden_layers": 1, **sizes}
    run = kilnlm.train(without_shape(tiny) | {"model": keys, "train.steps": 1, "log.prompts": []})
    assert kilnlm.load(run.out).config.time_step_limit[1] == float("inf")


def test_a_tokenizer_that_transformers_would_overrule_is_reported(tiny, tmp_path, capsys):
    keys = without_shape(tiny) | {"model.arch": "hf", "tokenizer": "bpe:400", "train.steps": 1}
    keys |= {f"model.{key}": value for key, value in SMALL.items()} | {"model.vocab_size": 400}
    for kind in ("qwen2", "mistral"):
        folder = kilnlm.train(keys | {"model.model_type": kind, "out": str(tmp_path / kind)}).model
        ours = load_tokenizer(str(folder)).encode(text := "100: the cat.")
        differs = transformers.AutoTokenizer.from_pretrained(folder).encode(text) != ours
        assert ("AutoTokenizer splits text" in capsys.readouterr().err) == differs
        assert transformers.PreTrainedTokenizerFast.from_pretrained(folder).encode(text) == ours


def test_peft_wraps_a_transformers_model(tmp_path):
    import peft

    model = kilnlm.load(write_model_folder(tmp_path / "model", Variation(model_type="mistral")))
    ids = torch.arange(10)[None]
    plain = model(ids).logits
    lora = peft.LoraConfig(target_modules=["q_proj"], task_type="CAUSAL_LM", init_lora_weights=False)
    assert not torch.allclose(peft.get_peft_model(model, lora)(ids).logits, plain)
