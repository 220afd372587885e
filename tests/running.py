"""Tiny runs, in this process or in real ones."""

import json
import os
import random
import subprocess
import sys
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
