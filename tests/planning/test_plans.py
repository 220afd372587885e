import socket

import pytest
from running import rows

import kilnlm
from kilnlm import UserError
from kilnlm.api.inputs import as_config
from kilnlm.cli.options import parse_options


@pytest.fixture
def no_network(monkeypatch, tmp_path):
    def refuse(*arguments):
        pytest.fail("the network was asked")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "parameters", "tokens_per_step", "steps"),
    [
        ("apex-350m", 359_842_816, 512 * 256, 152_587),
        ("arc-100m", 124_668_672, 4096 * 48, None),
        ("nanomind", 148_679_424, 4096 * 256, 50_000),
        ("pmnet-copy", 14_791_936, 2048 * 256, 3907),
        ("pmnet-copy-no-memory", 14_791_936, 2048 * 256, 3907),
        ("bit-1b", 1_208_606_722, 512 * 128, 1000),
    ],
)
def test_recipes_are_planned_with_no_data_network_or_storage(
    name, parameters, tokens_per_step, steps, no_network, monkeypatch
):
    monkeypatch.setattr("kilnlm.models.build._materialise", None)
    plan = kilnlm.plan(name)
    assert (plan["parameters"], plan["tokens_per_step"], plan["steps"]) == (
        parameters,
        tokens_per_step,
        steps,
    )
    assert plan["peak_memory_bytes"] > 16 * parameters


def test_the_published_flags_of_nanomind():
    words = (
        "--data_path d --out_dir o --seq_len 8 --num_workers 2 "
        "--tokenizer_name n --tokenizer_dir t --vocab_size_override 99 "
        "--hidden_size 40 --n_layers 3 --n_heads 4 --n_kv_heads 2 --rope_theta 5 --max_position_embeddings 16 "
        "--global_batch_size 6 --micro_batch_size 3 --lr 0.1 --weight_decay 0.2 --warmup_steps 7 --max_steps 9 "
        "--save_every 4 --clip_grad 2 --bf16 --seed 1"
    )
    config = as_config("nanomind", parse_options(words.split()))
    model, train, optim = config.model.own, config.train, config.optim
    assert (config.data.train[0].path, config.out, config.tokenizer, config.data.workers, config.seed) == (
        "d",
        "o",
        "t",
        2,
        1,
    )
    assert [
        model[key] for key in ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads")
    ] == [99, 40, 3, 4]
    assert [model[key] for key in ("num_key_value_heads", "rope_theta", "max_position_embeddings")] == [
        2,
        5,
        16,
    ]
    assert (
        train.seq_len,
        train.batch_size,
        train.micro_batch_size,
        train.steps,
        config.checkpoint.every,
    ) == (8, 6, 3, 9, 4)
    assert (optim.lr, optim.weight_decay, optim.warmup_steps, optim.clip) == (0.1, 0.2, 7, 2)
    assert as_config("nanomind", {"model_name": "a/b"}).model.model_dump(exclude_unset=True) == {
        "init_from": "a/b"
    }
    with pytest.raises(UserError, match="Unknown key"):
        as_config("arc-100m", {"n_layers": 2})


def test_a_plan_describes_the_run_that_follows(tiny):
    keys = tiny | {"train.steps": None, "train.epochs": 5}
    plan, run = kilnlm.plan(keys), kilnlm.train(keys)
    assert plan["parameters"] == sum(parameter.numel() for parameter in kilnlm.load(run.out).parameters())
    assert (plan["steps"], plan["epochs"]) == (
        run.metrics["step"],
        rows(run.out / "metrics.jsonl")[-1]["epochs"],
    )
    assert plan["disk_bytes"] >= sum(path.stat().st_size for path in run.out.rglob("*.safetensors"))
    assert plan["fits"] and not plan["estimate"] and plan["seconds"] > 0
    assert [warning[:28] for warning in plan["warnings"]] == ["The data is repeated for 5 e"]


def test_warnings_say_what_to_change(tiny, no_network):
    assert "too few for" in kilnlm.plan(tiny)["warnings"][0]
    plan = kilnlm.plan("bit-1b", gpu="t4", checkpoint={"every": 1, "keep": "all"}, train={"steps": 10**6})
    assert (
        not plan["fits"]
        and "Shard it over 2 devices" in plan["warnings"][0]
        and "of disk" in plan["warnings"][-1]
    )
    assert kilnlm.plan("bit-1b", gpu="t4", devices=2)["fits"]


def test_a_named_gpu_gives_an_estimate_marked_as_such(no_network):
    one, eight = (kilnlm.plan("apex-350m", gpu="H100", devices=count) for count in (1, 8))
    flops = (6 * 359_842_816 + 12 * 24 * 1024 * 512) * one["tokens"]
    assert one["estimate"] and one["seconds"] == pytest.approx(flops / (0.4 * 989e12), rel=0.05)
    assert eight["seconds"] == pytest.approx(one["seconds"] / 8, rel=0.05)


@pytest.mark.parametrize(
    ("width", "depth", "tokens", "published"),
    [
        (512, 32, 2.6e9, (0.016, 0.0032, 0.95)),
        (768, 32, 6e9, (0.008, 0.0024, 0.98)),
        (1024, 32, 1e10, (0.008, 0.0024, 0.98)),
        (1536, 32, 2.4e10, (0.004, 0.0012, 0.98)),
    ],
)
def test_the_defaults_meet_the_published_settings_at_scale(width, depth, tokens, published):
    shape = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": depth}
    plan = kilnlm.plan(model=shape, train={"tokens": tokens})
    chosen = {key: one["value"] for key, one in plan["chosen"].items()}
    assert (chosen["optim.lr"], chosen["optim.adam_lr"]) == pytest.approx(published[:2], rel=0.3)
    assert (chosen["optim.momentum"], chosen["optim.betas"], chosen["optim.weight_decay"]) == (
        published[2],
        [0.8, 0.98],
        0.1,
    )
    assert 5e5 <= plan["tokens_per_step"] <= 1.1e6 and not chosen.keys() & {
        "optim.average",
        "train.context_warmup",
    }


def test_the_model_grows_with_the_tokens():
    sizes = [kilnlm.plan(train={"tokens": 10**power})["parameters"] for power in range(6, 12)]
    assert sizes == sorted(set(sizes)) and 15 < 10**11 / sizes[-1] < 25
