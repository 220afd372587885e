"""Tiny runs, in this process or in real ones."""

import json
import os
import random
import re
import subprocess
import sys
import time
from pathlib import Path

TINY = {
    "tokenizer": "bytes",
    "model.hidden_size": 32,
    "model.num_hidden_layers": 2,
    "model.num_attention_heads": 4,
    "model.num_key_value_heads": 2,
    "train.seq_len": 32,
    "train.batch_size": 6,
    "train.steps": 12,
    "train.device": "cpu",
    "log.every": 1,
    "eval.max_tokens": 512,
}
COMMAND = [sys.executable, "-m", "kilnlm"]


def write_corpus(path, documents=200, seed=0):
    """Distinct documents of short sentences that a tiny model can learn."""
    rng = random.Random(seed)
    words = [
        ["the cat", "a dog", "one fox", "my owl"],
        ["sees", "likes", "finds"],
        ["the hill", "a river", "its food"],
    ]
    with Path(path).open("w") as file:
        for number in range(documents):
            sentences = [" ".join(map(rng.choice, words)) + "." for _ in range(rng.randint(2, 6))]
            file.write(json.dumps({"text": f"{number}: {' '.join(sentences)}"}) + "\n")
    return path


def options(keys):
    """Config keys as command-line words."""
    as_text = {
        key: json.dumps(value) if isinstance(value, list | dict) else str(value)
        for key, value in keys.items()
    }
    return [word for key, value in as_text.items() for word in (f"--{key}", value)]


def command(*words, env=None, timeout=240, **run):
    return subprocess.run(
        [*COMMAND, *map(str, words)],
        env=os.environ | (env or {}),
        capture_output=True,
        text=True,
        timeout=timeout,
        **run,
    )


def rows(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def losses(run):
    return [row["loss"] for row in rows(Path(run) / "metrics.jsonl")]


def weights(run):
    from safetensors.torch import load_file

    return load_file(Path(run) / "model" / "model.safetensors")


def same_weights(one, other):
    one, other = weights(one), weights(other)
    return one.keys() == other.keys() and all(one[name].equal(other[name]) for name in one)


def events(run, kind):
    return [row for row in rows(Path(run) / "events.jsonl") if row["event"] == kind]


def saved_steps(run):
    return sorted(int(path.name[5:]) for path in Path(run, "checkpoints").glob("step-*"))


def stopped(keys, step):
    """Train up to a step, and stop there."""
    import pytest

    import kilnlm

    with pytest.raises(kilnlm.Stopped):
        kilnlm.train(keys | {"train.stop_at_step": step})


def started(*words, env=None):
    return subprocess.Popen(
        [*COMMAND, *map(str, words)], env=os.environ | (env or {}), stderr=subprocess.PIPE, text=True
    )


def wait_for_step(run, step, process, timeout=120):
    log, deadline = Path(run) / "metrics.jsonl", time.monotonic() + timeout
    while not log.exists() or log.read_bytes().count(b"\n") < step:
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.005)


def without_shape(keys):
    return {key: value for key, value in keys.items() if not key.startswith("model.")}


def in_ranks(count, jobs, folder, script="rank.py"):
    """Run several trainings one after another on real ranks, which spares importing torch for each."""
    folder.mkdir()
    (folder / "jobs.json").write_text(json.dumps(jobs))
    ranks = [
        subprocess.Popen(
            [sys.executable, str(Path(__file__).parent / script), str(folder)],
            env=os.environ
            | {
                "RANK": str(rank),
                "LOCAL_RANK": str(rank),
                "WORLD_SIZE": str(count),
                "LOCAL_WORLD_SIZE": str(count),
            },
            stdin=subprocess.PIPE,
        )
        for rank in range(count)
    ]
    try:
        assert [rank.wait(300) for rank in ranks] == [0] * count
    finally:
        for rank in ranks:
            rank.kill()
            rank.communicate()


def random_model(arch="llama", spread=0.2, **keys):
    """With no weight left at zero or one."""
    import torch

    from kilnlm.config.model import ModelConfig
    from kilnlm.models.build import build_model

    model = build_model(ModelConfig(arch=arch, **keys), seed=0)
    generator = torch.Generator().manual_seed(1)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn(parameter.shape, generator=generator), alpha=spread)
    return model


def resolved_optim(**keys):
    from kilnlm.config.resolved import ResolvedAdamW

    plain = {"lr": 1, "betas": (0.9, 0.95), "weight_decay": 0}
    return ResolvedAdamW(name="adamw", **plain | {"final_lr_fraction": 0} | keys)


def chosen(*recipe, **keys):
    """The values that a plan derives."""
    import kilnlm

    return {key: choice["value"] for key, choice in kilnlm.plan(*recipe, **keys)["chosen"].items()}


def engine_for(keys):
    """As `train` would build it for these keys, with no data."""
    import torch

    from kilnlm import Config
    from kilnlm.planning.data_probe import EstimatedData
    from kilnlm.planning.machine import Machine
    from kilnlm.planning.resolve import resolve
    from kilnlm.runtime.distributed import World
    from kilnlm.training.engine import Engine

    world = World(torch.device(keys["train.device"], 0 if keys["train.device"] == "cuda" else None))
    given = Config(**{key: value for key, value in keys.items() if key != "data"})
    resolution = resolve(given, Machine.of(world), EstimatedData(None, may_download=False), world)
    return Engine(resolution.config, world)


def setbacks(run):
    """The notices which say that a run lost some of its fast path, or could not check it."""
    notices = json.loads((Path(run) / "run.json").read_text())["notices"]
    return [one["text"] for one in notices if re.search("fast path|failed|pinned", one["text"])]
