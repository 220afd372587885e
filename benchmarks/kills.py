"""20 kills at random moments must change no bit of the result: python benchmarks/kills.py [one] [sharded]"""

import json
import random
import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from typing import Any

from common import main, options, random_ids, train

KILLS, STEPS = 20, 200


def kill_and_compare(name: str, placed: dict[str, Any], folder: Path) -> None:
    keys = (
        random_ids(folder / "ids.bin", 512, 200_000) | placed | {"data.val_fraction": 0.01, "eval.every": 20}
    )
    keys |= {
        "train.steps": STEPS,
        "train.seq_len": 64,
        "train.batch_size": 4,
        "log.every": 1,
        "checkpoint.every": 3,
    }
    whole, run, rng = train(keys | {"out": folder / f"{name}-whole"}), folder / name, random.Random(0)
    keys |= {"out": run}
    starting, in_a_write = whole["wall"] - whole["log"][-1]["seconds"], 0

    def logged() -> int:
        return (run / "metrics.jsonl").read_bytes().count(b"\n") if (run / "metrics.jsonl").exists() else 0

    for kill in range(1, KILLS + 1):
        command = [sys.executable, "-m", "kilnlm", "train", *options(keys)]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
            if kill % 5 == 1:  # while it starts, or reads its checkpoint
                time.sleep(rng.uniform(0.2, 0.7) * starting)
            elif kill == KILLS:  # in the export
                while not any(run.glob(".model.*")) and process.poll() is None:
                    time.sleep(0.001)
            else:
                while logged() < kill * STEPS // KILLS and process.poll() is None:
                    time.sleep(0.002)
                time.sleep(rng.uniform(0, 0.03))
            if process.poll() is not None:
                sys.exit(f"The run ended by itself, with status {process.returncode}, before kill {kill}.")
            process.kill()
        in_a_write += any(run.rglob("*.unfinished"))
    again = train(keys)
    same_log = [(row["step"], row["loss"]) for row in again["log"]] == [
        (row["step"], row["loss"]) for row in whole["log"]
    ]
    weights = [(out / "model/model.safetensors").read_bytes() for out in (run, folder / f"{name}-whole")]
    resumes = sum(
        json.loads(line)["event"] == "resume" for line in (run / "events.jsonl").read_text().splitlines()
    )
    if not same_log or weights[0] != weights[1]:
        sys.exit(f"{name}: the killed run differs from the unbroken one.")
    print(
        f"{name}: {KILLS} kills ({in_a_write} left a write unfinished), {resumes} resumes; identical weights and log"
    )


if __name__ == "__main__":
    layouts = {"one": {}, "sharded": {"devices": 2, "train.parallel": "fsdp"}}
    main({name: partial(kill_and_compare, name, placed) for name, placed in layouts.items()})
