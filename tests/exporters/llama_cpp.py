"""The real llama.cpp as an oracle, where it is on the PATH."""

import json
import re
import shutil
import subprocess

import numpy as np
import pytest

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-simple"), reason="llama.cpp is not on the PATH")


def run(program, *words):
    done = subprocess.run(
        [program, *map(str, words)], capture_output=True, stdin=subprocess.DEVNULL, timeout=120
    )
    assert done.returncode == 0, done.stderr.decode(errors="replace")[-2000:]
    return done


def tokenize(file, text, *words):
    done = run("llama-tokenize", "-m", file, "-p", text, "--ids", "--no-escape", "--log-disable", *words)
    return json.loads(done.stdout)


def complete(file, prompt, tokens):
    """The prompt with its BOS, and the greedy text. llama-completion's logging thread can garble its output."""
    return run("llama-simple", "-m", file, "-n", tokens, prompt).stdout.decode(errors="replace")


def ids_and_last_logits(file, prompt):
    float32_cache = ["-ctk", "f32", "-ctv", "f32", "-fa", "off"]
    output = ["--save-logits", "--logits-output-dir", file.parent]
    run("llama-debug", "-m", file, "-p", prompt, "-t", 1, "--no-warmup", *float32_cache, *output)
    stem = file.parent / f"llamacpp-{file.stem}"
    return np.fromfile(f"{stem}-tokens.bin", np.int32).tolist(), np.fromfile(f"{stem}.bin", np.float32)


def stop_ids(file):
    log = run("llama-tokenize", "-m", file, "-p", "a").stderr.decode(errors="replace")
    return {int(token_id) for token_id in re.findall(r"EOG token\s+= (\d+)", log)}
