"""Time to the same validation loss, against transformers' Llama with tuned AdamW and a cosine schedule.

python benchmarks/quality.py [CASE ...]     the measure; by default for every case of quality_cases.py
python benchmarks/quality.py tune-CASE      the search for a baseline's batch and rate
python benchmarks/quality.py whole          a baseline's whole run, beside the time that a few of its steps give
"""

import math
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from common import OUT, in_child, main, train
from quality_baseline import (
    CURVE_POINTS,
    CURVE_SEQUENCES,
    baseline_loss,
    baseline_seconds,
    sequences_of,
    validation_loss,
)
from quality_cases import CASES, SEQ_LEN

SEEDS = 3
BASELINE_TIMED_SECONDS = 6  # before each of kilnlm's runs, and again after it


def scored(name: str, folder: str, files: dict[str, str]) -> dict[str, float]:
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    return {"loss": validation_loss(model, sequences_of(CASES[name], files, "val"))}


def our_run(name: str, files: dict[str, Path], seed: int, tokens: int, folder: Path) -> dict[str, Any]:
    from kilnlm.training.startup.token_counts import UNIGRAM_TOKENS

    out = folder / f"{name}-{seed}-{tokens}"
    watching = {"eval.max_tokens": CURVE_SEQUENCES * SEQ_LEN, "eval.every": 100, "log.prompts": []}
    run = train(files | CASES[name].keys(tokens) | watching | {"seed": seed, "out": out})
    settings = run["config"]["train"]
    return {
        "loss": in_child(scored, name, out / "model", files)["loss"],
        "seconds": run["log"][-1]["seconds"],
        "tokens": run["log"][-1]["tokens"],
        "counted_tokens": max(
            settings["counted_tokens"], UNIGRAM_TOKENS if settings["sampled_softmax"] else 0
        ),
        "curve": [(row["seconds"], row["val_loss"]) for row in run["log"] if "val_loss" in row],
    }


def run_to_loss(name: str, files: dict[str, Path], seed: int, loss: float, folder: Path) -> dict[str, Any]:
    tokens = CASES[name].first_try
    while (ours := our_run(name, files, seed, tokens, folder))["loss"] > loss:
        print(f"          {tokens:,} tokens fall short, at {ours['loss']:.3f}")
        tokens = int(tokens * (1.03 + 3 * (ours["loss"] - loss)))
    return ours


def race(name: str, files: dict[str, Path], folder: Path) -> Iterator[dict[str, Any]]:
    """For each seed. The baseline's steps are timed on both sides of kilnlm's runs, against the machine's drift."""

    def time_baseline() -> list[float]:
        timing = partial(in_child, baseline_seconds, name, files)
        return [timing(compiled, BASELINE_TIMED_SECONDS)["seconds"] for compiled in (False, True)]

    baselines = [in_child(baseline_loss, name, files, seed) for seed in range(SEEDS)]
    after = time_baseline()
    for seed, theirs in enumerate(baselines):
        before, ours, after = after, run_to_loss(name, files, seed, theirs["loss"], folder), time_baseline()
        eager, compiled = map(fmean, zip(before, after, strict=True))
        yield {"ours": ours, "theirs": theirs, "eager": eager, "compiled": compiled}


def plot(name: str, races: list[dict[str, Any]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.6), dpi=120, layout="constrained")
    axes = figure.subplots()
    for one in races:
        times = [one["eager"] * (point + 1) / CURVE_POINTS for point in range(CURVE_POINTS)]
        axes.plot(times, one["theirs"]["curve"], color="#57534e")
        axes.plot(*zip(*one["ours"]["curve"], strict=True), color="#c2410c")
    axes.set(xlabel="seconds of training", ylabel="loss on a sample of the validation text", xlim=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(["transformers, tuned AdamW", "kilnlm, defaults"], frameon=False)
    figure.savefig(OUT / f"quality-{name}.png")


def compare(name: str, folder: Path) -> None:
    case, races = CASES[name], []
    files = case.corpus(folder)
    print(
        f"\n{name}: the baseline takes {case.tokens:,} tokens, at batch {case.batch_size} and rate {case.lr}"
    )
    for seed, one in enumerate(race(name, files, folder)):
        races.append(one)
        ours = one["ours"]
        print(
            f"  seed {seed}: baseline {one['theirs']['loss']:.3f} in {one['eager']:.1f} s, or {one['compiled']:.1f} s "
            f"compiled; kilnlm {ours['loss']:.3f} in {ours['seconds']:.1f} s, with {ours['tokens']:,} tokens trained "
            f"on and up to {ours['counted_tokens']:,} counted"
        )
        plot(name, races)
    for kind in ("eager", "compiled"):
        ratio = fmean(one[kind] for one in races) / fmean(one["ours"]["seconds"] for one in races)
        ratios = [one[kind] / one["ours"]["seconds"] for one in races]
        print(f"  {ratio:.1f}x sooner than the {kind} baseline ({min(ratios):.1f} to {max(ratios):.1f})")


def tune(name: str, folder: Path) -> None:
    """kilnlm's AdamW stands in for the baseline here: the tests show the two to be equal, and it is quicker."""
    case = CASES[name]
    keys = case.corpus(folder) | case.keys(case.tokens)
    keys |= {"optim.name": "adamw", "optim.schedule": "cosine", "optim.warmup_fraction": 0.1}
    keys |= {"optim.betas": [0.9, case.beta2], "model.initializer_range": 0.02, "eval.every": 10**6}
    for batch_size, rates in case.grid.items():
        for lr in rates:
            out = folder / f"{name}-{batch_size}-{lr}"
            run = train(keys | {"optim.lr": lr, "train.batch_size": batch_size, "out": out})
            print(f"{name}: batch {batch_size}, learning rate {lr}: {run['metrics']['val_loss']:.3f}")


def whole(folder: Path) -> None:
    timing = partial(in_child, baseline_seconds, "wikitext", CASES["wikitext"].corpus(folder), False)
    before, every_step, after = (
        timing(seconds)["seconds"] for seconds in (BASELINE_TIMED_SECONDS, math.inf, BASELINE_TIMED_SECONDS)
    )
    print(f"wikitext: the baseline takes {every_step:.1f} s; a few steps give {fmean((before, after)):.1f} s")


if __name__ == "__main__":
    parts = {name: partial(compare, name) for name in CASES} | {"whole": whole}
    main(parts | {f"tune-{name}": partial(tune, name) for name in CASES}, default=list(CASES))
