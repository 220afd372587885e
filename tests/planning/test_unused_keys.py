from pathlib import Path

import pytest

import kilnlm
from kilnlm.runtime import notices


def notes_of_unused_keys(*recipe, **keys):
    kilnlm.plan(*recipe, gpu="H100", **keys)
    return [notice.text for notice in notices.collected() if "no effect" in notice.text]


@pytest.mark.parametrize(
    ("key", "value", "beside"),
    [
        ("optim.momentum", 0.9, {"optim.name": "adamw"}),
        ("optim.decay_fraction", 0.1, {"optim.schedule": "cosine"}),
        ("optim.final_lr_fraction", 0.1, {"optim.schedule": "constant"}),
        ("optim.warmup_fraction", 0.1, {"optim.warmup_steps": 2}),
        ("train.shard_size", 2, {"train.parallel": "fsdp"}),
        ("data.shuffle_window", 1000, {"data.stream": False}),
        ("model.ffn_ratio", 2, {"model.intermediate_size": 96}),
        ("train.custom_gemm", True, {"train.device": "cuda"}),
        ("optim.sparse_embedding", True, {"train.sampled_softmax": 0}),
    ],
)
def test_a_key_that_another_leaves_without_effect_is_named(tiny, key, value, beside):
    (note,) = notes_of_unused_keys(tiny | beside | {key: value})
    assert note.startswith(f"{key} has no effect")


def test_a_branch_is_not_initialised_again(tiny, tmp_path, capsys):
    origin = kilnlm.train(tiny | {"train.steps": 1}).out
    kilnlm.train(branch_from=origin, out=tmp_path / "branch", train={"induction_init": True, "steps": 2})
    assert "train.induction_init has no effect" in capsys.readouterr().err


def test_a_default_or_a_key_in_use_is_not_named(tiny):
    keys = {
        "optim.schedule": "cosine",
        "optim.decay_fraction": 0.8,
        "optim.momentum": 0.9,
        "model.ffn_ratio": 2,
    }
    assert not notes_of_unused_keys(tiny | keys)


def test_a_recipe_and_a_stored_config_get_no_notice(trained):
    assert not notes_of_unused_keys("nanomind")
    assert not notes_of_unused_keys(Path(trained, "config.yaml"), optim={"name": "adamw"})
