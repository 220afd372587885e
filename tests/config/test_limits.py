import json
import subprocess
import sys

import pytest

import kilnlm
from kilnlm import Config, UserError


@pytest.mark.parametrize(
    ("arch", "key"),
    [
        ("llama", "model.num_hidden_layers"),
        ("qwen3", "model.hidden_size"),
        ("pmnet", "model.memory_size"),
        ("bit", "model.num_layers"),
        ("hf", "model.n_layer"),
        ("hf", "model.text_config.num_local_experts"),
        ("mine.py:Net", "model.n_layers"),
        ("mine.py:Net", "train.seq_len"),
        ("llama", "train.threads"),
    ],
)
def test_an_absurd_size_is_refused_by_name(arch, key):
    with pytest.raises(UserError, match=f"{key} is '1000000000.*the limit is"):
        Config(**{"model.arch": arch, key: "1e9"})


def test_a_transformers_config_past_a_limit_is_refused_before_the_data_is_read(corpus, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "gpt2", "n_layer": 10**6}))
    data = {"train": corpus, "cache_dir": str(tmp_path / "cache")}
    with pytest.raises(UserError, match=r"model\.n_layer is '1000000'"):
        kilnlm.plan(data=data, model={"arch": "hf", "config": tmp_path / "config.json"})
    assert not list(tmp_path.rglob("*.shard"))


def test_a_huge_number_that_costs_nothing_is_taken():
    keys = {"train.steps": 10**15, "checkpoint.every": 10**15, "model.max_position_embeddings": 10**9}
    assert Config(**keys).given() == keys
    assert Config(model={"arch": "mine.py:Net", "num_experts": 2**20}).model.own == {"num_experts": 2**20}


def test_an_infinite_value_is_not_stored_as_null():
    with pytest.raises(UserError, match=r"model\.time_step_limit is 'inf'"):
        Config(model={"arch": "hf", "time_step_limit": ["0", "Infinity"]})


def test_a_refusal_does_not_wait_for_torch():
    code = (
        "import sys; from kilnlm.cli.main import run\n"
        "for verb in ('train', 'plan', 'prepare'):\n"
        "    assert run([verb, '--model.num_hidden_layers', '1e6']) == 2\n"
        "assert 'torch' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr
