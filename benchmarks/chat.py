"""Fine-tuning on conversations: python benchmarks/chat.py [trl] [tune-small] [tune-smollm2]

The conversations ask what a function of Python's standard library does, and its docstring is the reply. They are split
by module: the defaults and TRL's rate are chosen on one held-out part, and the comparison is scored on another.
"""

import ast
import json
import random
import shutil
import subprocess
import sys
import sysconfig
import time
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import Any

from common import OUT, in_child, main, real_data, train

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
TRL_FOLDER = OUT / "trl"
TRL_RATES_BY_EPOCHS = {3: (2e-4, 4e-4, 8e-4), 1: (6e-4, 1.2e-3, 2.4e-3)}  # three is its default
SEEDS = 3
QUESTIONS = ("What does {} do?", "Explain {}.", "What is {} for?", "I found {} in some code. What is it?")
REPLY_WORDS = range(5, 60)
MAX_PER_MODULE = 20


def write_conversations(folder: Path, training: int, held_out: int) -> dict[str, Path]:
    rng, parts = random.Random(0), {"train": [], "tune": [], "test": []}
    for number, file in enumerate(sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))):
        records = []
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.FunctionDef):
                words = (ast.get_docstring(node) or "").split("\n\n")[0].split()
                call = f"{file.stem}.{node.name}({', '.join(argument.arg for argument in node.args.args)})"
                if len(words) in REPLY_WORDS:
                    records.append(
                        {"prompt": rng.choice(QUESTIONS).format(call), "completion": " ".join(words)}
                    )
        part = {0: "tune", 1: "test"}.get(number % 7, "train")
        parts[part] += rng.sample(records, min(len(records), MAX_PER_MODULE))
    for name, records in parts.items():
        rng.shuffle(records)
        chosen = records[: training if name == "train" else held_out]
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in chosen))
    return {name: folder / f"{name}.jsonl" for name in parts}


def as_a_skill(files: dict[str, Path]) -> dict[str, Path]:
    """Replies that the prompt decides, so that all of them can be learnt."""
    for path in files.values():
        replies = [json.loads(line)["completion"].split()[:8] for line in path.read_text().splitlines()]
        records = [
            {
                "prompt": f"Swap the first two words: {' '.join(words)}",
                "completion": " ".join(words[1::-1] + words[2:]),
            }
            for words in replies
        ]
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return files


def small_base() -> Path:
    """It is kept between runs."""
    keys = {"data": real_data("pydocs/train.jsonl.gz"), "tokenizer": "bpe:4096", "model.hidden_size": 128}
    train(keys | {"train.tokens": 1_000_000, "out": OUT / "chat-base"})
    return OUT / "chat-base"


def as_messages(path: str) -> list[dict[str, Any]]:
    roles = {"prompt": "user", "completion": "assistant"}
    records = map(json.loads, Path(path).read_text().splitlines())
    return [
        {key: [{"role": roles[key], "content": text}] for key, text in record.items()} for record in records
    ]


def scored(folder: str, path: str) -> dict[str, float]:
    """In stock transformers: the replies, and the token that ends each. `stop` is that token's mean probability."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    render = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template
    nats, count, stops = 0.0, 0, []
    for record in as_messages(path):
        ids = torch.tensor(render(record["prompt"] + record["completion"], return_dict=False)[:-1])
        start = len(render(record["prompt"], add_generation_prompt=True, return_dict=False))
        with torch.no_grad():
            logits = model(ids[None]).logits[0, start - 1 : -1]
        nats += torch.nn.functional.cross_entropy(logits, ids[start:], reduction="sum").item()
        count += len(logits)
        stops.append(logits[-1].softmax(-1)[ids[-1]].item())
    return {"loss": nats / count, "stop": fmean(stops)}


def sft_trainer(base: str, data: str, lr: float, epochs: int, seed: int, out: str) -> dict[str, float]:
    """Its defaults, but for what is slow on a CPU: bf16, gradient checkpointing and batches of unlike lengths."""
    sys.path.append(str(TRL_FOLDER))
    from contextlib import redirect_stdout

    import datasets
    import transformers
    import trl

    from kilnlm.tokenizers.chatml import TEMPLATE

    tokenizer = transformers.AutoTokenizer.from_pretrained(
        base, eos_token="<|im_end|>", pad_token="<|endoftext|>"
    )
    tokenizer.chat_template = TEMPLATE
    config = trl.SFTConfig(
        out,
        learning_rate=lr,
        num_train_epochs=epochs,
        seed=seed,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        train_sampling_strategy="group_by_length",
        save_strategy="no",
        report_to="none",
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    rows = datasets.Dataset.from_list(as_messages(data))
    with redirect_stdout(sys.stderr):
        trainer = trl.SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer)
        began = time.perf_counter()
        trainer.train()
        seconds = time.perf_counter() - began
        trainer.save_model(out)
    return {"seconds": seconds}


def trl(folder: Path) -> None:
    if not TRL_FOLDER.exists():
        install = [
            sys.executable,
            "-m",
            "pip",
            "install",
            "--quiet",
            "--no-deps",
            "--target",
            TRL_FOLDER,
            "trl",
        ]
        subprocess.run(install, check=True)
    base, files = small_base(), write_conversations(folder, 1000, 300)

    def theirs(lr: float, epochs: int, seed: int) -> dict[str, float]:
        out = folder / f"trl-{lr}-{epochs}-{seed}"
        seconds = in_child(sft_trainer, base / "model", files["train"], lr, epochs, seed, out)["seconds"]
        return {"seconds": seconds} | {
            part: in_child(scored, out, files[part])["loss"] for part in ("tune", "test")
        }

    def ours(seed: int) -> dict[str, float]:
        out = folder / f"ours-{seed}"
        run = train(
            {"model.init_from": base, "data": files["train"], "val": files["tune"], "seed": seed, "out": out}
        )
        return {
            "seconds": run["metrics"]["seconds"],
            "test": in_child(scored, out / "model", files["test"])["loss"],
        }

    best = {}
    for epochs, rates in TRL_RATES_BY_EPOCHS.items():
        grid = {lr: theirs(lr, epochs, 0)["tune"] for lr in rates}
        print(
            f"TRL for {epochs} epochs, on the tuning part:", {lr: round(loss, 3) for lr, loss in grid.items()}
        )
        best[epochs] = min(grid, key=grid.__getitem__)
    runs: dict[str, list[dict[str, float]]] = defaultdict(list)
    for seed in range(SEEDS):
        for epochs, lr in best.items():
            runs[f"TRL, {epochs} epochs"].append(theirs(lr, epochs, seed))
        runs["kilnlm"].append(ours(seed))
    for name, found in runs.items():
        losses, seconds = ([run[key] for run in found] for key in ("test", "seconds"))
        print(
            f"  {name:<20}loss {fmean(losses):.3f} ({min(losses):.3f} to {max(losses):.3f}) "
            f"in {fmean(seconds):.1f} s ({min(seconds):.1f} to {max(seconds):.1f})"
        )


def tune(
    name: str, base: str | Path, files: dict[str, Path], grid: list[dict[str, Any]], folder: Path
) -> None:
    """With the loss on plain text before and after, from the run's own probe."""
    plain = folder / "plain.txt"
    plain.write_text(real_data("wikitext-2-valid.txt").read_text("utf-8")[:4000], "utf-8")
    for number, keys in enumerate(grid):
        out = folder / f"{name} {number}"
        run = train(
            {
                "model.init_from": base,
                "data": files["train"],
                "val": [str(files["tune"]), str(plain)],
                "out": out,
            }
            | {"log.prompts": [], "checkpoint.export": "last"}
            | keys
        )
        events = map(json.loads, (out / "events.jsonl").read_text().splitlines())
        before, after = (event["plain_text"][plain.name] for event in events if event["event"] == "probe")
        losses, optim = [row["val_loss"] for row in run["log"] if "val_loss" in row], run["config"]["optim"]
        stop = in_child(scored, out / "model", files["tune"])["stop"]
        shutil.rmtree(out)
        print(
            f"{name}, {keys}: rates {optim['lr']} and {optim['adam_lr']}, stop {stop:.2f}, "
            f"loss {losses[-1]:.3f} (lowest {min(losses):.3f}) in "
            f"{run['metrics']['seconds']:.0f} s; on plain text {after - before:+.3f}"
        )


def tune_small(folder: Path) -> None:
    grid: list[dict[str, Any]] = [{"train.epochs": epochs} for epochs in (1, 2, 3, 6)]
    grid += [{"optim.lr": 0.0024 * factor, "optim.adam_lr": 0.0075 * factor} for factor in (0.25, 2)]
    grid += [{"optim.eps": 1e-8}, *({"optim.name": "adamw", "optim.lr": lr} for lr in (3e-4, 1.2e-3, 4e-3))]
    files = write_conversations(folder, 1000, 300)
    tune("docstrings", small_base(), files, grid, folder)
    tune("a skill", small_base(), as_a_skill(files), grid, folder)


def tune_smollm2(folder: Path) -> None:
    grid: list[dict[str, Any]] = [{}, {"train.epochs": 2}]
    grid += [{"optim.lr": 5.6e-4 * factor, "optim.adam_lr": 2e-3 * factor} for factor in (0.25, 2)]
    grid += [{"optim.name": "adamw"}]
    tune("SmolLM2", SMOLLM2, write_conversations(folder, 500, 80), grid, folder)


if __name__ == "__main__":
    main({"trl": trl, "tune-small": tune_small, "tune-smollm2": tune_smollm2}, default=["trl"])
