import json
from pathlib import Path

import numpy as np
import pydantic
import pytest
from faulty import faulty_keys
from running import chosen, stopped, without_shape

import kilnlm
from kilnlm import Config
from kilnlm.config.keys import flatten
from kilnlm.config.resolved import ResolvedConfig
from kilnlm.config.schema import kind_of
from kilnlm.planning import resolve as resolving
from kilnlm.runs.folder import RunFolder

# Keys for which None is a value: a feature that is off, or an alternative that was not taken.
MAY_BE_NONE = {
    "budget",
    "branch_from",
    *(f"model.{key}" for key in ("init_from", "config", "overrides", "definition", "generation")),
    *(f"train.{key}" for key in ("tokens", "epochs", "shard_size", "time_limit", "stop_at_step")),
    "optim.warmup_fraction",
}


@pytest.fixture
def resolutions(monkeypatch):
    """What each call of `resolve` returned."""
    returned, resolve = [], resolving.resolve

    def recording(*arguments, **options):
        returned.append(resolve(*arguments, **options))
        return returned[-1]

    monkeypatch.setattr(resolving, "resolve", recording)
    monkeypatch.setattr("kilnlm.planning.planner.resolve", recording)
    return returned


def test_train_resume_branch_and_plan_each_resolve_once_and_train_on_the_result(
    resolutions, corpus, tmp_path
):
    keys = {"data": str(corpus), "train.steps": 6, "train.device": "cpu", "out": str(tmp_path / "run")}
    kilnlm.plan(keys)
    stopped(keys, 3)
    kilnlm.resume(keys["out"])
    branch = kilnlm.train(branch_from=keys["out"], out=tmp_path / "branch", train={"steps": 8})
    planned, started, resumed, branched = resolutions

    assert planned.config.values() == started.config.values() | {"train.stop_at_step": None}
    assert resumed.config.values() == planned.config.values() == RunFolder(keys["out"]).config().values()
    assert resumed.choices == {}
    assert {kind_of(key) for key in branched.choices.keys() - {"train.context_warmup"}} == {"hardware"}
    assert RunFolder(branch.out).config().values() == branched.config.values()
    reasons = json.loads(Path(keys["out"], "run.json").read_text())["reasons"]
    assert reasons == {key: choice.reason for key, choice in started.choices.items()}


def test_the_result_is_frozen_and_has_no_unset_value(resolutions, corpus, tmp_path):
    kilnlm.plan(data=corpus, out=tmp_path, train={"steps": 10**6})
    config = resolutions[0].config
    values = {
        key: value for key, value in flatten(config.model_dump()).items() if not key.startswith("data.")
    }
    assert {key for key, value in values.items() if value in (None, "auto")} == MAY_BE_NONE
    sections = [value for _, value in config if isinstance(value, pydantic.BaseModel)]
    assert len(sections) == 8
    for section in (config, *sections):
        with pytest.raises(pydantic.ValidationError, match="frozen"):
            setattr(section, next(iter(type(section).model_fields)), None)


@pytest.mark.parametrize(
    "key", ["train.seq_len", "train.micro_batch_size", "optim.ns_steps", "eval.every", "data.layout"]
)
def test_a_config_with_an_open_key_cannot_be_frozen(trained, key):
    stored = RunFolder(trained).config()
    assert ResolvedConfig.of(stored).values() == stored.values()
    with pytest.raises(kilnlm.UserError, match=key.partition(".")[2]):
        ResolvedConfig.of(stored, {key: None})


def test_a_resume_is_not_moved_by_rules_that_have_changed(tiny, monkeypatch):
    """As when a later release tunes the defaults, or a budget's new estimate would count as a short run."""
    with monkeypatch.context() as earlier:
        earlier.setattr("kilnlm.planning.rules.short_runs.strength", lambda tokens: 0)
        earlier.setattr("kilnlm.planning.rules.hyperparameters._MAX_MUON_LR", 0.005)
        stopped(tiny, 4)
    before = RunFolder(tiny["out"]).config()
    after = RunFolder(kilnlm.resume(tiny["out"]).out).config()
    assert (after.optim.lr, after.train.context_warmup, after.train.counted_tokens) == (0.005, None, None)
    assert after.optim == before.optim


def test_features_that_a_run_left_off_are_open_when_its_config_is_a_recipe(tiny):
    stopped(tiny | {"train.steps": 10**7}, 1)
    shorter = chosen(Path(tiny["out"], "config.yaml"), train={"steps": 8})
    assert shorter["train.context_warmup"] == 0.5 and shorter["train.counted_tokens"] > 0


def test_auto_leaves_a_key_open(tiny, trained, tmp_path):
    np.arange(3000, dtype="<u2").clip(max=99).tofile(tmp_path / "ids.bin")
    token_ids = {"data": str(tmp_path / "ids.bin"), "data.token_dtype": "uint16", "model.vocab_size": 100}
    assert "tokenizer" not in chosen(tiny | token_ids | {"tokenizer": "auto"}, gpu="T4")
    assert (
        chosen(faulty_keys(tmp_path, "none"), gpu="T4", model={"vocab_size": "auto"})["model.vocab_size"]
        == 257
    )
    pretrained = {"model.init_from": trained, "model.hidden_size": "auto", "tokenizer": None}
    assert chosen(without_shape(tiny) | pretrained, gpu="T4")["model.hidden_size"] == 32


def test_resolving_leaves_the_users_config_as_it_was(tiny):
    config = Config(**tiny)
    kilnlm.plan(config)
    assert config == Config(**tiny)
