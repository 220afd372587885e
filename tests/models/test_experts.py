import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from running import losses, same_weights, stopped, without_shape
from safetensors.torch import load_file
from torch.utils.flop_counter import FlopCounterMode
from transformers.models.mixtral.modeling_mixtral import load_balancing_loss_func

import kilnlm
from kilnlm.config.model import ModelConfig
from kilnlm.models.build import build_model
from kilnlm.models.external.experts import Experts
from kilnlm.models.external.hf import TransformersModel
from kilnlm.models.protocol import LanguageModel
from kilnlm.training.monitoring.expert_load import CollapseWatch, describe_collapse

SMALL = {"vocab_size": 257, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 4, "num_experts_per_tok": 2}
DEEPSEEK = {
    "n_routed_experts": 8,
    "moe_intermediate_size": 16,
    "n_group": 2,
    "topk_group": 1,
    "first_k_dense_replace": 0,
}
FAMILIES = {
    "mixtral": {"num_local_experts": 8},
    "qwen3_moe": {"num_experts": 8, "moe_intermediate_size": 16},
    "gpt_oss": {"num_local_experts": 8, "head_dim": 8},
    "deepseek_v3": DEEPSEEK
    | {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8},
}
IDS = torch.randint(257, (3, 17), generator=torch.Generator().manual_seed(0))


def model_of(family, **changes):
    definition = json.dumps({"model_type": family} | SMALL | FAMILIES[family] | changes)
    return build_model(ModelConfig(arch="hf", definition=definition), seed=0)


def keys_of(tiny, family="mixtral"):
    own = {"arch": "hf", "model_type": family} | SMALL | FAMILIES[family]
    return (
        without_shape(tiny) | {f"model.{key}": value for key, value in own.items()} | {"log.sample_tokens": 1}
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_each_expert_gets_an_orthogonal_update_of_its_own(tiny, tmp_path, family):
    keys = keys_of(tiny, family) | {"checkpoint.every": 1, "checkpoint.keep": "all", "train.batch_size": 16}
    stopped(keys | {"optim.weight_decay": 0, "optim.ns_steps": 8}, 2)
    first, second = (
        load_file(tmp_path / f"run/checkpoints/step-0000000{step}/weights-00000.safetensors")
        for step in (1, 2)
    )
    name = "model.layers.0.mlp.experts.down_proj"
    values = torch.linalg.svdvals(second[name] - first[name])
    assert (values[:, 7] > 0.5 * values[:, 0]).sum() >= 6 and values[:, 0].max() < 1.5 * values[:, 0].median()
    slots = load_file(tmp_path / "run/checkpoints/step-00000002/optimizer-00000.safetensors")
    assert not [slot for slot in slots if "bias.momentum" in slot]


def test_the_flops_are_those_that_torch_counts():
    model = model_of("mixtral")
    model.inner.set_experts_implementation("eager")
    model.inner.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        model(IDS).logits.sum().backward()
    assert model.flops_per_token(17) == pytest.approx(counter.get_total_flops() / IDS.numel(), rel=0.01)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "gpt_oss"])
def test_the_balancing_loss_is_transformers_own_for_each_layer_without_the_padding(family):
    model, lengths = (
        model_of(family, router_aux_loss_coef=0.5, initializer_range=0.3),
        torch.tensor([16, 5, 11]),
    )
    is_token = torch.arange(16) < lengths[:, None]
    targets = IDS[:, 1:].where(is_token, -100)
    ours = model(IDS[:, :-1], targets=targets, lengths=lengths).loss
    theirs = model.inner(input_ids=IDS[:, :-1], output_router_logits=True)
    each_layer = [load_balancing_loss_func((logits,), 8, 2, is_token) for logits in theirs.router_logits]
    expected = F.cross_entropy(theirs.logits.mT, targets, reduction="sum") + 0.5 * sum(each_layer) / 2 * 32
    torch.testing.assert_close(ours, expected)
    parameters = list(model.parameters())
    torch.testing.assert_close(
        *(torch.autograd.grad(loss, parameters) for loss in (ours, expected)), atol=1e-3, rtol=1e-3
    )


def test_the_load_is_of_the_experts_that_a_biased_router_chooses():
    model = model_of("deepseek_v3")
    model.model.layers[1].mlp.gate.e_score_correction_bias[[5, 6]] = 10
    output = model(IDS[:, :-1], targets=IDS[:, 1:])
    assert output.metrics["expert_load"][1].tolist() == [0, 0, 0, 0, 0, 0.5, 0.5, 0]
    assert output.loss - output.metrics["cross_entropy_sum"] > 0.001 * 48


def test_a_run_logs_the_load_resumes_exactly_and_recomputes_alike(tiny, tmp_path):
    keys = keys_of(tiny) | {"train.steps": 4, "train.micro_batch_size": 4}
    whole = kilnlm.train(keys | {"out": str(tmp_path / "whole")})
    stopped(keys, 2)
    assert same_weights(whole.out, kilnlm.resume(keys["out"]).out)
    recomputed = kilnlm.train(keys | {"train.recompute": True, "out": str(tmp_path / "recomputed")})
    assert losses(recomputed.out) == pytest.approx(losses(whole.out), abs=1e-4)
    load = np.array(whole.metrics["expert_load"])
    assert load.shape == (2, 8) and load.sum(1) == pytest.approx(1, abs=1e-3)
    assert whole.metrics["max_expert_load"] == pytest.approx(8 * load.max(), abs=1e-3)
    assert whole.metrics["aux_loss"] == pytest.approx(0.002, rel=0.6)
    assert "Expert load" in (whole.out / "report.html").read_text()
    assert not json.loads((whole.model / "config.json").read_text())["output_router_logits"]


def test_a_run_that_began_without_the_balancing_loss_is_told_of_it(tiny, monkeypatch, capsys):
    keys = keys_of(tiny)
    with monkeypatch.context() as earlier:
        earlier.setattr(Experts, "find", lambda model, settings: None)
        stopped(keys, 1)
    assert "a layout that kilnlm does not know" in capsys.readouterr().err
    stopped(keys, 2)
    assert "without the load-balancing loss" in capsys.readouterr().err
    stopped(keys, 3)
    assert "load-balancing" not in capsys.readouterr().err


def test_experts_under_other_names_are_found_too():
    sizes = {"num_local_experts": 8, "kv_channels": 8, "num_key_value_heads": 2}
    model = build_model(
        ModelConfig(arch="hf", definition=json.dumps({"model_type": "jetmoe"} | SMALL | sizes)), 0
    )
    stacked = {name for name, parameter in model.named_parameters() if parameter.ndim == 3}
    assert len(stacked) == 8 and {model.roles()[name] for name in stacked} == {"matrix"}
    output = model(IDS[:, :-1], targets=IDS[:, 1:])
    assert output.metrics["expert_load"].sum(1) == pytest.approx(1, abs=1e-5)


def test_a_run_whose_experts_were_under_adamw_resumes_so(tiny, tmp_path, monkeypatch):
    keys = keys_of(tiny, "gpt_oss") | {"train.steps": 4}
    with monkeypatch.context() as earlier:
        earlier.setattr(TransformersModel, "roles", LanguageModel.roles)
        whole = kilnlm.train(keys | {"out": str(tmp_path / "whole")})
        stopped(keys, 2)
    assert same_weights(whole.out, kilnlm.resume(keys["out"]).out)


def test_a_collapse_is_warned_of_at_the_end(tiny, capsys):
    model = model_of("deepseek_v3").inner
    model.model.layers[1].mlp.gate.e_score_correction_bias[[5, 6]] = 10
    run = kilnlm.train(without_shape(tiny) | {"train.steps": 2, "log.sample_tokens": 1}, model=model)
    assert "up to 6 of 8 experts" in capsys.readouterr().err
    assert "router has collapsed" in (run.out / "report.html").read_text()


def test_a_lasting_collapse_is_warned_of_once_and_a_passing_one_never(capsys):
    even, collapsed = [[0.25] * 4], [[0.5, 0.5, 0, 0]]
    assert describe_collapse(even) is None
    watch = CollapseWatch()
    for step, load in enumerate([collapsed] * 50 + [even] * 100):
        watch.add(step, load)
    assert capsys.readouterr().err == ""
    for step in range(600):
        watch.add(step, collapsed)
    assert capsys.readouterr().err.count("collapsed in 1 of 1 layers") == 1
