"""Sweeps and scaling laws: python benchmarks/experiments.py [python] [sharing] [wikitext] [manual]

python, wikitext, manual  on that text, a ladder of small runs predicts one with ten times the compute of the largest
sharing                   a sweep's time, its runs side by side and one after another
"""

import json
from pathlib import Path

from common import main, measure, options, real_data, train, write_python_sources

import kilnlm

TEXT_BYTES = 60e6
KEYS = {"tokenizer": "bpe:1024", "train.seq_len": 256, "train.device": "cpu"}
# From 1 to 12 tokens per parameter, around the target's 3. Below width 64 the induction initialisation is off.
LENGTHS_OF_WIDTH = {64: ("500k", "1M", "2M"), 96: ("500k", "1M", "2M"), 128: ("1M",)}
TARGET_WIDTH = 160
COMPUTE_FACTOR = 10
MAX_ERROR = 0.03


def text_in(folder: Path) -> dict[str, str]:
    if not (folder / "python.jsonl").exists():
        write_python_sources(folder / "python.jsonl", TEXT_BYTES)
    return {"data": str(folder / "python.jsonl")}


def python(folder: Path) -> None:
    ladder(folder / "python", text_in(folder))


def wikitext(folder: Path) -> None:
    """In bytes, so that no run repeats its data."""
    train_text, test_text = (str(real_data(f"wikitext-2/{name}.txt.gz")) for name in ("train", "test"))
    ladder(folder / "wikitext", {"data": train_text, "val": test_text, "tokenizer": "bytes"})


def manual(folder: Path) -> None:
    train_text, val_text = (str(real_data(f"pydocs/{name}.jsonl.gz")) for name in ("train", "val"))
    ladder(folder / "manual", {"data": train_text, "val": val_text, "tokenizer": "bytes"})


def ladder(folder: Path, text: dict[str, str]) -> None:
    keys = KEYS | text | {"eval.max_tokens": 260_000}
    rows = []
    for width, lengths in LENGTHS_OF_WIDTH.items():
        vary = {"model.hidden_size": [width], "train.tokens": lengths}
        rows += kilnlm.sweep(keys, vary=vary, out=folder / "ladder", quiet=True)["rows"]
    runs = [json.loads(Path(row["runs"][0], "results.json").read_text()) for row in rows]
    largest = max(run["parameters"] * run["tokens"] for run in runs)

    keys |= {"model.hidden_size": TARGET_WIDTH}
    parameters = kilnlm.plan(keys | {"train.tokens": "1M"})["parameters"]
    tokens = round(COMPUTE_FACTOR * largest / parameters)
    law = kilnlm.scaling(folder / "ladder", parameters=parameters, tokens=tokens)
    print(
        f"{len(runs)} runs, fitted within {law['rms_error']:.1%}: alpha {law['alpha']:.2f}, beta {law['beta']:.2f}"
    )
    print(f"{parameters:,} parameters on {tokens:,} tokens, {COMPUTE_FACTOR} times the largest run's compute")
    print(f"  predicted  {law['predicted']:.4f} ({law['low']:.4f} to {law['high']:.4f})")
    loss = train(keys | {"train.tokens": tokens, "out": folder / "target"})["metrics"]["val_loss"]
    error = law["predicted"] / loss - 1
    verdict = "met" if abs(error) <= MAX_ERROR else "MISSED"
    print(f"  reached    {loss:.4f}: off by {error:+.1%}, target {MAX_ERROR:.0%}, {verdict}")


def sharing(folder: Path) -> None:
    keys = KEYS | text_in(folder) | {"model.hidden_size": 64, "train.tokens": 500_000}
    measure("-m", "kilnlm", "prepare", *options(keys))
    sweep = [
        "-m",
        "kilnlm",
        "sweep",
        *options(keys),
        "--vary",
        "optim.lr=0.01,0.02,0.04",
        "--seeds",
        2,
        "--json",
    ]
    for name, flags in {"as chosen": [], "one at a time": ["--parallel", 1]}.items():
        result = measure(*sweep, *flags, "--out", folder / name)
        print(
            f"6 runs, {name}: {result['wall']:.0f} s, of which {result['planned_seconds']:.0f} s were planned"
        )


if __name__ == "__main__":
    main({"python": python, "sharing": sharing, "wikitext": wikitext, "manual": manual})
