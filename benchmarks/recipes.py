"""The recipes' models at full size: python benchmarks/recipes.py [steps] [reversible] [recall] [pretrained]"""

import json
import shutil
from pathlib import Path
from typing import Any

from common import OUT, engine_for, in_child, main, measure, options, real_data, stepper, train

BIT_1B_LAYERS = 24


def steps(folder: Path) -> None:
    """Real optimizer steps on the CPU, with a short sequence and batch."""
    text = {"data": real_data("wikitext-2-valid.txt"), "data.stream": False, "data.val_fraction": 0}
    llama = text | {
        "tokenizer": real_data("pydocs/tokenizer.json"),
        "train.seq_len": 256,
        "model.vocab_size": 32000,
    }
    copying = {
        "data": "copy-paste:min_len=256,max_len=256,rows=64",
        "data.val_fraction": 0,
        "train.seq_len": 512,
        "checkpoint.export": "last",
        "log.trackers": [],
    }
    changes = {
        "apex-350m": llama | {"model.vocab_size": 50304},
        "arc-100m": llama,
        "nanomind": llama,
        "pmnet-copy": copying,
        "pmnet-copy-no-memory": copying,
        "bit-1b": text | {"data.layout": "packed", "train.seq_len": 126, "log.prompts": []},
    }
    short = {
        "train.batch_size": 1,
        "train.steps": 3,
        "optim.warmup_steps": 1,
        "log.every": 1,
        "train.device": "cpu",
    }
    print(f"\n{'':<22}{'parameters':>14}{'tokens':>8}{'tokens/s':>10}{'peak':>9}{'planned':>9}  losses")
    for name, changed in changes.items():
        keys = changed | short | {"out": folder / name}
        while True:  # only bit-1b may be too large, and then loses layers until it fits
            plan = measure("-m", "kilnlm", "plan", name, "--json", *options(keys))
            if plan["fits"]:
                break
            layers = keys.get("model.num_layers", BIT_1B_LAYERS)
            print(f"{name} with {layers} layers: {plan['warnings'][0]}")
            keys["model.num_layers"] = layers - 1
        run = train(keys, name)
        print(
            f"{name:<22}{run['parameters']:>14,}{keys['train.seq_len']:>8}{run['log'][-1]['tokens_per_second']:>10.0f}"
            f"{run['peak'] / 1e9:>6.1f} GB{plan['peak_memory_bytes'] / 1e9:>6.1f} GB  "
            + ", ".join(f"{row['loss']:.2f}" for row in run["log"])
        )
        shutil.rmtree(folder / name)


def activations(depth: int, is_reversible: bool) -> dict[str, Any]:
    import torch

    sizes = {"arch": "bit", "d_model": 64, "dim_feedforward": 256, "chunk_size": 128, "num_layers": depth}
    step = stepper(
        engine_for(
            {"model": sizes | {"reversible": is_reversible}, "train.batch_size": 8, "optim.name": "adamw"}
        )
    )
    with torch.profiler.profile(profile_memory=True) as profile:
        step()
    allocated = peak = 0
    changes = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    for event in sorted(changes, key=lambda event: event.start_ns()):
        allocated += event.nbytes()
        peak = max(peak, allocated)
    return {"bytes": peak}


def reversible(folder: Path) -> None:
    print("\nPeak memory of a step of 8 x 512 bits, gradients included, at width 64")
    for is_reversible in (True, False):
        sizes = (
            f"{depth} layers {in_child(activations, depth, is_reversible)['bytes'] / 1e6:.0f} MB"
            for depth in (2, 8, 32)
        )
        print(f"  {'reversible' if is_reversible else 'plain':<12}{', '.join(sizes)}")


def recall(folder: Path) -> None:
    """A tree of two levels against its ablation. Attention reaches 6 back, and the scored sequences are newly drawn."""
    from matplotlib.figure import Figure

    task = "copy-paste:symbols=16,min_len=2,max_len=10,rows="
    sizes = {
        "num_hidden_layers": 2,
        "memory_write_period": 1,
        "sliding_window": 4,
        "hidden_size": 32,
        "head_dim": 16,
        "intermediate_size": 64,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "memory_size": 32,
        "num_memory_read_heads": 2,
        "rope_theta": 10000,
        "attention_dropout": 0,
        "initializer_range": 0.1,
    }
    keys = {
        "data": f"{task}100000",
        "val": f"{task}4000",
        "model": sizes,
        "train.steps": 3000,
        "train.batch_size": 32,
        "train.seq_len": 20,
        "optim.lr": 3e-3,
        "eval.every": 3000,
        "log.trackers": [],
        "checkpoint.every": 3000,
    }
    figure = Figure(figsize=(6, 3.2), dpi=120, layout="constrained")
    axes = figure.subplots()
    for name, colour in (("pmnet-copy", "#c2410c"), ("pmnet-copy-no-memory", "#57534e")):
        found = train(keys | {"out": folder / f"recall-{name}"}, name)["metrics"]
        accuracy = {int(distance): one["accuracy"] for distance, one in found["val_by_distance"].items()}
        axes.plot(list(accuracy), list(accuracy.values()), "o-", color=colour, label=name)
        print(
            f"{name}: beyond the attention's reach, accuracy {found['val_accuracy_beyond_reach']:.3f} and exact match "
            f"{found['val_exact_match_beyond_reach']:.3f}; {json.dumps({n: round(a, 2) for n, a in accuracy.items()})}"
        )
    axes.axvspan(1.5, 6.5, color="#f5f5f4", zorder=0, label="within the attention's reach")
    axes.axhline(1 / 16, color="#a8a29e", linestyle=":", label="chance")
    axes.set(xlabel="distance of the copy", ylabel="token accuracy", ylim=(0, 1.05), xlim=(1.5, 10.5))
    axes.legend(frameon=False, loc="center left")
    figure.savefig(OUT / "recall.png")


def transformers_loss(name: str, path: str, length: int) -> dict[str, float]:
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(name)
    ids = torch.tensor([[*tokenizer.encode(Path(path).read_text("utf-8")), tokenizer.eos_token_id]])
    windows = [ids[:, start : start + length + 1] for start in range(0, ids.numel() - 1, length)]
    with torch.no_grad():
        nats = sum(model(window, labels=window).loss.item() * (window.numel() - 1) for window in windows)
    return {"loss": nats / (ids.numel() - 1)}


def pretrained(folder: Path) -> None:
    name = "HuggingFaceTB/SmolLM2-135M"
    text = real_data("wikitext-2-valid.txt").read_text("utf-8")
    validation = folder / "start.txt"
    validation.write_text(text[:20_000], "utf-8")
    rest = folder / "rest.txt"
    rest.write_text(text[-500_000:], "utf-8")
    ours = measure("-m", "kilnlm", "eval", name, "--data", validation, "--seq-len", 512, "--json")
    theirs = in_child(transformers_loss, name, validation, 512)
    print(
        f"\n{name} on {ours['tokens']:,} tokens: loss {ours['loss']:.5f}; in transformers {theirs['loss']:.5f}"
    )
    keys = {
        "model.init_from": name,
        "data": rest,
        "val": validation,
        "train.seq_len": 512,
        "train.batch_size": 1,
        "train.steps": 6,
        "log.every": 1,
        "log.prompts": [],
        "out": folder / "continued",
    }
    log = train(keys)["log"]
    losses = ", ".join(f"{row['loss']:.2f}" for row in log)
    print(
        f"  continued for 6 steps on other articles: losses {losses}; then {log[-1]['val_loss']:.5f} on those tokens"
    )


if __name__ == "__main__":
    main({part.__name__: part for part in (steps, reversible, recall, pretrained)})
