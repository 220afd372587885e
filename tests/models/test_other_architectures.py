import json
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from faulty import faulty_keys
from running import losses, same_weights, stopped, weights, without_shape

import kilnlm
from kilnlm import UserError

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


def test_a_row_that_fills_the_positions_still_scores_its_last_target(tiny, tmp_path):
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
    run = kilnlm.train(keys | {"model.trust_remote_code": True})
    shutil.rmtree(folder)
    with pytest.raises(UserError, match="trust-remote-code"):
        kilnlm.load(run.out)
    assert type(kilnlm.load(run.out, trust_remote_code=True).inner).__name__ == "OddForCausalLM"


def test_the_example_of_an_own_model(tiny, corpus, tmp_path):
    example = Path(__file__).parents[2] / "examples/own_model.py"
    assert len(example.read_text().splitlines()) < 60
    source = shutil.copy(example, tmp_path)
    keys = without_shape(tiny) | {"model.arch": f"{source}:ConvLM", "model.width": 32, "train.steps": 60}
    with pytest.raises(UserError, match=r"Did you mean model\.depth"):
        kilnlm.train(keys | {"model.dept": 2})
    stopped(keys, 30)
    run = kilnlm.resume(keys["out"])
    assert same_weights(run.out, kilnlm.train(keys | {"out": str(tmp_path / "whole")}).out)
    Path(source).unlink()
    with pytest.raises(UserError, match="trust-remote-code"):
        kilnlm.load(run.out)
    assert kilnlm.evaluate(run.out, corpus, trust_remote_code=True)["loss"] < losses(run.out)[0] / 4
    assert kilnlm.generate(run.out, "a dog lik", temperature=0, trust_remote_code=True).startswith(
        "a dog likes "
    )


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("leak", "not causal"),
        ("shift", "shifted already"),
        ("mean", "must return the sum"),
        ("loud", "smaller weights"),
        ("unused", "No gradient reaches spare"),
    ],
)
def test_preflight_refuses_a_model_that_would_learn_the_wrong_thing(tmp_path, fault, message):
    with pytest.raises(UserError, match=message):
        kilnlm.train(faulty_keys(tmp_path, fault))
    assert not (tmp_path / "run").exists()


def test_preflight_refuses_an_encoder_and_a_model_that_ignores_documents(tiny, tmp_path):
    encoder = {"model.arch": "hf", "model.model_type": "bert", "model.vocab_size": 257}
    sizes = {f"model.{key}": value for key, value in SMALL.items() if key != "num_key_value_heads"}
    with pytest.raises(UserError, match="not causal"):
        kilnlm.train(without_shape(tiny) | encoder | sizes)
    with pytest.raises(UserError, match="mask_documents"):
        kilnlm.train(faulty_keys(tmp_path, "none") | {"data.mask_documents": True})


def test_preflight_leaves_the_weights_as_they_were(tiny, tmp_path, monkeypatch):
    checked = kilnlm.train(tiny)
    monkeypatch.setattr("kilnlm.training.job.preflight", lambda engine: None)
    assert same_weights(checked.out, kilnlm.train(tiny | {"out": str(tmp_path / "unchecked")}).out)
