"""Budgets and plans: python benchmarks/budget.py [20s] [1m] [3m] [wikitext] [sweep] [plans]"""

import math
import shutil
from functools import partial
from pathlib import Path

from common import OUT, last_tenth_apart, main, measure, options, real_data, train

from kilnlm.config.values import parse_duration

NANOGPT = "nanoGPT publishes 2.71 for its CPU run, and 2.12 on an A100"
SWEEP_BUDGET = "20s"
WIKITEXT_TEST_WORDS = 245_569  # with an end mark for each line, as is usual
LSTMS = "GluonNLP publishes 101.6 for an LSTM of 200 units, and 86.9 for one of 650"


def described(run: dict) -> str:
    model, last = run["config"]["model"], run["metrics"]
    return (
        f"width {model['hidden_size']} x {model['num_hidden_layers']} layers, {run['config']['tokenizer']}, "
        f"{last['tokens'] / 1e6:.2f}M tokens, {last['epochs']:.1f} epochs, ended after {run['wall']:.1f} s"
    )


def shakespeare(budget: str, folder: Path) -> None:
    """With an empty cache. The last tenth is used for the score alone."""
    text, test = last_tenth_apart("tinyshakespeare.txt", folder)
    out = folder / f"shakespeare-{budget}"
    run = train({"data": text, "budget": budget, "out": out, "data.cache_dir": folder / f"cache-{budget}"})
    bits = measure("-m", "kilnlm", "eval", out, "--data", test, "--json")["bits_per_byte"]
    print(
        f"--budget {budget}: {bits:.3f} bits per byte, {bits * math.log(2):.3f} nats per character ({NANOGPT})"
    )
    print(f"  {described(run)} ({run['wall'] / parse_duration(budget):.1%} of the allowance)")
    shutil.copy(out / "report.html", OUT / f"{out.name}.html")


def wikitext(folder: Path) -> None:
    """With an empty cache."""
    out, text, test = (
        folder / "wikitext",
        real_data("wikitext-2/train.txt.gz"),
        real_data("wikitext-2/test.txt.gz"),
    )
    run = train({"data": text, "budget": "10m", "out": out, "data.cache_dir": folder / "cache-wikitext"})
    score = measure("-m", "kilnlm", "eval", out, "--data", test, "--stride", 64, "--json")
    perplexity = math.exp(score["loss"] * score["tokens"] / WIKITEXT_TEST_WORDS)
    print(
        f"WikiText-2, --budget 10m: test perplexity {perplexity:.1f} per word ({LSTMS})\n  {described(run)}"
    )


def sweep(folder: Path) -> None:
    from kilnlm.planning.rules.scaling import WIDTHS

    corpora = {
        "Python manual": (real_data("pydocs/train.jsonl.gz"), real_data("pydocs/val.jsonl.gz")),
        "WikiText-2": last_tenth_apart("wikitext-2-valid.txt", folder),
    }
    for name, (text, test) in corpora.items():
        print(f"\n{name}, --budget {SWEEP_BUDGET}")
        sizes, scores = [{}], []
        for number, size in enumerate(sizes):
            out = folder / f"{name} {number}"
            run = train(
                {"data": text, "budget": SWEEP_BUDGET, "out": out, "data.cache_dir": f"{out} cache"} | size
            )
            scores.append(measure("-m", "kilnlm", "eval", out, "--data", test, "--json")["bits_per_byte"])
            print(f"  {scores[-1]:.3f} bits per byte: {described(run)}{'' if size else ' (chosen)'}")
            if not size:
                chosen = run["config"]["model"]["hidden_size"]
                others = sorted((48, *WIDTHS), key=lambda width: abs(math.log(width / chosen)))[1:3]
                sizes += [{"model.hidden_size": width} for width in sorted(others)]
        print(f"  the chosen size is {scores[0] / min(scores) - 1:.1%} from the best")


def plans(folder: Path) -> None:
    text = {"data": real_data("pydocs/train.jsonl.gz"), "tokenizer": real_data("pydocs/tokenizer.json")}
    large = {
        "model.hidden_size": 512,
        "model.vocab_size": 32000,
        "train.batch_size": 2,
        "optim.name": "adamw",
    }
    cases = {
        "defaults, 300k tokens": text | {"train.tokens": 300_000},
        "width 256, batch 32": text | {"model.hidden_size": 256, "train.batch_size": 32, "train.steps": 6},
        "width 512, 32,000 ids": text | large | {"train.steps": 4, "eval.max_tokens": 4096},
    }
    print(f"\n{'Planned / measured':<26}{'seconds':>20}{'peak memory, GB':>24}")
    for name, keys in cases.items():
        keys |= {"out": folder / name}
        plan, run = measure("-m", "kilnlm", "plan", "--json", *options(keys)), train(keys)
        pairs = (plan["seconds"], run["wall"]), (plan["peak_memory_bytes"] / 1e9, run["peak"] / 1e9)
        print(
            f"{name:<26}"
            + "".join(f"{f'{ours:.3g} / {real:.3g}':>16} {ours / real - 1:+5.0%}" for ours, real in pairs)
        )


if __name__ == "__main__":
    main(
        {budget: partial(shakespeare, budget) for budget in ("20s", "1m", "3m")}
        | {"wikitext": wikitext, "sweep": sweep, "plans": plans}
    )
