"""Time to the same validation loss, against transformers' Llama with tuned AdamW and a cosine schedule.

python benchmarks/quality.py [docs] [wikitext] [wider]      the measure; all three by default
python benchmarks/quality.py tune-docs ...                  the search for a baseline's batch and learning rate
"""

import gzip
import json
import math
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from common import OUT, SMALL, in_child, last_tenth_apart, main, real_data, shape, train

LENGTH = 256
SEEDS = 3
CURVE_WINDOWS = 48


@dataclass(frozen=True)
class Case:
    shape: dict[str, Any]
    tokens: int
    batch: int
    lr: float
    first_try: int
    """kilnlm's tokens. They are raised until its loss is as low as the baseline's."""


WIDER = shape(4096, 192, 512, 4, 6, 6)
CASES = {
    "docs": Case(SMALL, 2_457_600, batch=8, lr=7e-3, first_try=820_000),
    "wikitext": Case(SMALL, 491_520, batch=2, lr=7e-3, first_try=115_000),
    "wider": Case(WIDER, 614_400, batch=2, lr=1.4e-3, first_try=135_000),
}
# The batches and learning rates from which each baseline was chosen.
GRIDS = {
    "docs": [(2, 2e-3), (4, 3e-3), (4, 5e-3), (6, 5e-3), (8, 5e-3), (8, 7e-3), (8, 1.2e-2), (12, 8e-3)],
    "wikitext": [
        (1, 1e-3),
        (1, 4e-3),
        (2, 1e-3),
        (2, 2e-3),
        (2, 4e-3),
        (2, 7e-3),
        (2, 1.2e-2),
        (3, 7e-3),
        (4, 2e-3),
        (4, 4e-3),
        (4, 8e-3),
    ],
    "wider": [(1, 7e-4), (1, 1.4e-3), (2, 7e-4), (2, 1.4e-3), (2, 2.8e-3), (4, 1.4e-3), (4, 2.8e-3)],
}


def data_of(name: str, folder: Path) -> dict[str, Any]:
    if name != "wikitext":
        files = ("train.jsonl.gz", "val.jsonl.gz", "tokenizer.json")
        return dict(
            zip(("data", "val", "tokenizer"), (real_data(f"pydocs/{file}") for file in files), strict=True)
        )
    from kilnlm.tokenizers.byte_level import train_bpe

    text, validation = last_tenth_apart("wikitext-2-valid.txt", folder)
    train_bpe([text.read_text("utf-8")], 4096).save(folder / "bpe")
    return {"data": text, "val": validation, "tokenizer": folder / "bpe/tokenizer.json"}


def windows(data: dict[str, str], part: str) -> Any:
    """[sequences, LENGTH + 1], with id 0 after each document. No code of kilnlm's takes part."""
    import torch
    from tokenizers import Tokenizer

    if data[part].endswith(".gz"):
        with gzip.open(data[part]) as lines:
            texts = [json.loads(line)["text"] for line in lines]
    else:
        texts = [Path(data[part]).read_text("utf-8")]
    encoded = Tokenizer.from_file(data["tokenizer"]).encode_batch_fast(texts)
    return torch.tensor([one for text in encoded for one in (*text.ids, 0)]).unfold(0, LENGTH + 1, LENGTH)


def mean_loss(model: Any, sequences: Any) -> Any:
    import torch

    logits = model(sequences[:, :-1], use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), sequences[:, 1:].flatten())


def validation_loss(model: Any, sequences: Any) -> float:
    import torch

    with torch.no_grad():
        return sum(mean_loss(model, some).item() * len(some) for some in sequences.split(4)) / len(sequences)


def baseline(name: str, data: dict[str, str], seed: int) -> dict[str, Any]:
    import torch
    import transformers

    case, sequences, validation = CASES[name], windows(data, "data"), windows(data, "val")
    torch.manual_seed(seed)
    model, steps = (
        transformers.LlamaForCausalLM(transformers.LlamaConfig(**case.shape)),
        case.tokens // LENGTH // case.batch,
    )
    groups = [
        {"params": [p for p in model.parameters() if p.ndim == ndim], "weight_decay": decay}
        for ndim, decay in ((2, 0.1), (1, 0))
    ]
    optimizer = torch.optim.AdamW(groups, case.lr, betas=(0.9, 0.95), fused=True)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, steps // 10, steps)
    order = torch.cat(
        [torch.randperm(len(sequences)) for _ in range(math.ceil(steps * case.batch / len(sequences)))]
    )
    seconds, curve = 0.0, []
    for step, chosen in enumerate(order[: steps * case.batch].split(case.batch), 1):
        began = time.perf_counter()
        mean_loss(model, sequences[chosen]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        seconds += time.perf_counter() - began
        if step % (steps // 12) == 0:
            sample = validation[torch.arange(CURVE_WINDOWS) * (len(validation) + 1) // CURVE_WINDOWS]
            curve.append((seconds, validation_loss(model, sample)))
    return {"seconds": seconds, "loss": validation_loss(model, validation), "curve": curve}


def scored(folder: str, data: dict[str, str]) -> dict[str, float]:
    import transformers

    return {
        "loss": validation_loss(
            transformers.AutoModelForCausalLM.from_pretrained(folder), windows(data, "val")
        )
    }


def keys_of(case: Case, data: dict[str, Any], tokens: int, out: Path) -> dict[str, Any]:
    sizes = {f"model.{key}": value for key, value in case.shape.items()}
    return data | sizes | {"train.seq_len": LENGTH, "train.tokens": tokens, "out": out}


def ours(name: str, data: dict[str, Any], seed: int, target: float, folder: Path) -> dict[str, Any]:
    tokens = CASES[name].first_try
    while True:
        out = folder / f"{name}-{seed}-{tokens}"
        watching = {
            "seed": seed,
            "eval.max_tokens": CURVE_WINDOWS * LENGTH,
            "eval.every": 50,
            "log.prompts": [],
        }
        log = train(keys_of(CASES[name], data, tokens, out) | watching)["log"]
        loss = in_child(scored, out / "model", data)["loss"]
        if loss <= target:
            curve = [(row["seconds"], row["val_loss"]) for row in log if "val_loss" in row]
            return {"seconds": log[-1]["seconds"], "tokens": log[-1]["tokens"], "loss": loss, "curve": curve}
        print(f"          {tokens:,} tokens fall short, at {loss:.3f}")
        tokens = int(tokens * (1.03 + 1.7 * (loss - target)))


def plot(name: str, pairs: list[tuple[dict[str, Any], dict[str, Any]]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.6), dpi=120, layout="constrained")
    axes = figure.subplots()
    for side, (label, colour) in enumerate(
        (("transformers, tuned AdamW", "#57534e"), ("kilnlm, defaults", "#c2410c"))
    ):
        for seed, pair in enumerate(pairs):
            axes.plot(*zip(*pair[side]["curve"], strict=True), color=colour, label=None if seed else label)
    axes.set(xlabel="seconds of training", ylabel="loss on a sample of the validation text", xlim=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(OUT / f"quality-{name}.png")


def compare(name: str, folder: Path) -> None:
    case, data, pairs = CASES[name], data_of(name, folder), []
    print(
        f"\n{name}: the baseline takes {case.tokens:,} tokens, at batch {case.batch} and learning rate {case.lr}"
    )
    for seed in range(SEEDS):
        theirs = in_child(baseline, name, data, seed)
        mine = ours(name, data, seed, theirs["loss"], folder)
        pairs.append((theirs, mine))
        print(
            f"  seed {seed}: baseline {theirs['loss']:.3f} in {theirs['seconds']:.1f} s; kilnlm {mine['loss']:.3f} in "
            f"{mine['seconds']:.1f} s and {mine['tokens']:,} tokens; {theirs['seconds'] / mine['seconds']:.2f}x"
        )
        plot(name, pairs)
    print(f"  {fmean(a['seconds'] for a, _ in pairs) / fmean(b['seconds'] for _, b in pairs):.2f}x sooner")


def tune(name: str, folder: Path) -> None:
    """kilnlm's AdamW stands in for the baseline here: the tests show the two to be equal, and it is quicker."""
    case, data = CASES[name], data_of(name, folder)
    for batch, lr in GRIDS[name]:
        adamw = {
            "optim.name": "adamw",
            "optim.schedule": "cosine",
            "optim.warmup_fraction": 0.1,
            "optim.lr": lr,
        }
        adamw |= {"model.initializer_range": 0.02, "train.batch_size": batch, "eval.every": 10**6}
        run = train(keys_of(case, data, case.tokens, folder / f"{name}-{batch}-{lr}") | adamw)
        print(f"{name}: batch {batch}, learning rate {lr}: {run['metrics']['val_loss']:.3f}")


if __name__ == "__main__":
    parts = {name: partial(compare, name) for name in CASES}
    main(parts | {f"tune-{name}": partial(tune, name) for name in CASES}, default=list(parts))
