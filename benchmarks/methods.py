"""What each short-run method gains: python benchmarks/methods.py [short] [gpt2] [long]

Each is turned off alone, and the rules choose the rest. The score is of every 24th page of the manual's training set,
so that `quality.py`'s validation text plays no part in choosing a method.
"""

import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from common import SMALL, main, shape, train
from quality_cases import SEQ_LEN, documents_of, manual, manual_in_gpt2

from kilnlm.runtime.system.host import cores

SEEDS = 3
HELD_OUT_EVERY = 24

FULL_SOFTMAX = {"train.sampled_softmax": 0}
NO_INDUCTION = {"train.induction_init": False}
METHODS_OFF = {
    "no induction initialisation": NO_INDUCTION,
    "nor sequence-length warm-up": NO_INDUCTION | {"train.context_warmup": 0},
    "no bigram initialisation": {"train.counted_tokens": 0},
    "no weight EMA": {"optim.average": 0},
    "the full softmax": FULL_SOFTMAX,
}
HEAD_METHODS_OFF = {"dense AdamW": {"optim.sparse_embedding": False}, "the full softmax": FULL_SOFTMAX}
CASES = {
    "short": (manual, SMALL, 200_000, METHODS_OFF),
    "gpt2": (manual_in_gpt2, SMALL | {"vocab_size": 50257}, 60_000, HEAD_METHODS_OFF),
    "long": (manual, shape(4096, 64, 192, 2, 2, 2), 2_200_000, METHODS_OFF),  # 20 tokens a parameter
}


def tuning_split(files: dict[str, Path], folder: Path) -> dict[str, Path]:
    lines: dict[str, list[str]] = {"data": [], "val": []}
    for number, text in enumerate(documents_of(files["data"])):
        lines["data" if number % HELD_OUT_EVERY else "val"].append(json.dumps({"text": text}))
    split = {key: folder / f"tuning-{key}.jsonl" for key in lines}
    for key, path in split.items():
        path.write_text("\n".join(lines[key]))
    return files | split


def ablate(name: str, folder: Path) -> None:
    """The runs have one thread each, and go side by side."""
    corpus, sizes, tokens, variants = CASES[name]
    keys = tuning_split(corpus(folder), folder) | {f"model.{key}": value for key, value in sizes.items()}
    keys |= {"train.seq_len": SEQ_LEN, "train.tokens": tokens, "train.threads": 1}
    keys |= {"eval.every": 10**6, "eval.max_tokens": 50_000, "log.prompts": []}

    def run(variant: str, seed: int) -> dict[str, Any]:
        own = {"seed": seed, "out": folder / f"{name} {variant} {seed}"}
        return train(keys | variants.get(variant, {}) | own)["metrics"]

    with ThreadPoolExecutor(cores()) as pool:
        runs = {
            variant: [pool.submit(run, variant, seed) for seed in range(SEEDS)]
            for variant in ("defaults", *variants)
        }
        defaults = [future.result() for future in runs["defaults"]]
        print(f"\n{name}: the defaults reach {fmean(one['val_loss'] for one in defaults):.3f}")
        for variant in variants:
            pairs = [(future.result(), one) for future, one in zip(runs[variant], defaults, strict=True)]
            lost = [changed["val_loss"] - one["val_loss"] for changed, one in pairs]
            time = fmean(changed["seconds"] / one["seconds"] for changed, one in pairs)
            print(
                f"  {variant}: {fmean(lost):+.3f} nats ({min(lost):+.3f} to {max(lost):+.3f}), {time:.2f}x the time"
            )


if __name__ == "__main__":
    main({name: partial(ablate, name) for name in CASES})
