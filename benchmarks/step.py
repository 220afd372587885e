"""The speed of a step: python benchmarks/step.py [peers] [profile] [command] [generation]"""

import importlib.util
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import Any

from common import (
    SMALL,
    engine_for,
    in_child,
    main,
    measure,
    options,
    random_ids,
    shape,
    stepper,
    timed,
    train,
)

# The model, the sequence length, the batch, and the steps to time in each round.
SHAPES = {
    "small": (SMALL, 256, 16, 12),
    "wide vocabulary": (shape(50304, 256, 704, 4, 4, 4), 512, 8, 2),
    "125M": (shape(32000, 768, 2048, 12, 12, 4, tied=False), 1024, 2, 2),
}
ROUNDS = 3


def plain_loop(model: Any, logits_of: Callable[[Any], Any], name: str) -> dict[str, Any]:
    import torch

    sizes, length, batch, steps = SHAPES[name]
    optimiser, ids = (
        torch.optim.AdamW(model.parameters(), 1e-4),
        torch.randint(sizes["vocab_size"], (batch, length + 1)),
    )

    def step() -> None:
        torch.nn.functional.cross_entropy(
            logits_of(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten()
        ).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()

    return {"times": timed(step, steps)}


def transformers(name: str) -> dict[str, Any]:
    from transformers import LlamaConfig, LlamaForCausalLM

    model = LlamaForCausalLM(LlamaConfig(**SHAPES[name][0]))
    return plain_loop(model, lambda ids: model(ids, use_cache=False).logits, name)


def litgpt(name: str) -> dict[str, Any]:
    from litgpt import GPT, Config

    (vocabulary, width, inner, depth, heads, groups, tied), length = SHAPES[name][0].values(), SHAPES[name][1]
    sizes = {
        "n_embd": width,
        "intermediate_size": inner,
        "n_layer": depth,
        "n_head": heads,
        "n_query_groups": groups,
    }
    llama = {"rotary_percentage": 1.0, "parallel_residual": False, "bias": False}
    classes = {"norm_class_name": "RMSNorm", "mlp_class_name": "LLaMAMLP"}
    model = GPT(Config(block_size=length, padded_vocab_size=vocabulary, **sizes, **llama, **classes))
    model.apply(model._init_weights)
    if tied:
        model.lm_head.weight = model.transformer.wte.weight
    return plain_loop(model, model, name)


def keys_of(name: str) -> dict[str, Any]:
    sizes, length, batch, _ = SHAPES[name]
    keys = {
        "train.seq_len": length,
        "train.batch_size": batch,
        "train.precision": "fp32",
        "optim.name": "adamw",
    }
    return keys | {f"model.{key}": value for key, value in sizes.items()} | {"model.initializer_range": 0.02}


def kilnlm(name: str) -> dict[str, Any]:
    return {"times": timed(stepper(engine_for(keys_of(name))), SHAPES[name][3])}


def peers(folder: Path) -> None:
    contenders = [transformers, *([litgpt] if importlib.util.find_spec("litgpt") else []), kilnlm]
    print("\nAdamW, float32, the same shape and batch; each in its own process, in turn")
    for name, (_, length, batch, _) in SHAPES.items():
        rounds = [[in_child(contender, name) for contender in contenders] for _ in range(ROUNDS)]
        figures = [
            (
                length * batch / median(took for run in runs for took in run["times"]),
                max(run["peak"] for run in runs),
            )
            for runs in zip(*rounds, strict=True)
        ]
        for contender, (speed, peak) in zip(contenders, figures, strict=True):
            print(
                f"  {name:<16}{contender.__name__:<13}{speed:8,.0f} tokens/s {speed / figures[0][0]:5.2f}x"
                f"{peak / 1e9:7.2f} GB {peak / figures[0][1]:5.2f}x"
            )


def operators(name: str, keys: dict[str, Any]) -> dict[str, Any]:
    import torch

    from kilnlm.kernels.cpu import functions
    from kilnlm.kernels.cpu.products import product
    from kilnlm.models import loss

    spent, flops = Counter[str](), []

    def time_calls(owner: Any, attribute: str, label: Callable[..., str]) -> None:
        plain = getattr(owner, attribute)

        def wrapper(*arguments: Any, **options: Any) -> Any:
            began, result = time.perf_counter(), plain(*arguments, **options)
            spent[label(*arguments)] += time.perf_counter() - began
            return result

        setattr(owner, attribute, wrapper)

    def counted(a: Any, b: Any, *_: Any) -> str:
        flops.append(2 * a.numel() * b.shape[-1])
        return "products"

    time_calls(functions, "product", counted)
    time_calls(loss, "product", counted)
    time_calls(functions, "call", lambda kernel, *_: kernel.partition("_")[0])
    time_calls(loss, "loss_and_gradient", lambda *_: "loss")
    engine = engine_for(keys_of(name) | keys)
    time_calls(engine, "update", lambda *_: "optimiser")
    step, matrix = stepper(engine), torch.randn(2048, 2048)
    step()
    spent.clear()
    flops.clear()
    total, large = 0.0, {product: [], torch.mm: []}
    for _ in range(max(4, SHAPES[name][3])):
        total += timed(step, 1, warm_up=0)[0]
        for multiply, times in large.items():
            times += timed(partial(multiply, matrix, matrix), 1, warm_up=0)
    return {
        "shares": [(part, seconds / total) for part, seconds in spent.most_common()],
        "rates": [sum(flops) / spent["products"], *(2 * 2048**3 / median(times) for times in large.values())],
    }


def profile(folder: Path) -> None:
    defaults = {"optim.name": "muon", "train.batch_size": 6, "model.initializer_range": None}
    for name, keys in (("small", defaults), *((name, {}) for name in SHAPES)):
        found = in_child(operators, name, keys)
        shares = [*found["shares"], ("the rest", 1 - sum(share for _, share in found["shares"]))]
        print(f"\n{name}{', Muon at batch 6' if keys else ''}")
        print(f"  {', '.join(f'{part} {share:.0%}' for part, share in shares)}")
        rates = (rate / 1e9 for rate in found["rates"])
        print("  GFLOP/s: the step's products {:.0f}; a large one {:.0f}, or by torch {:.0f}".format(*rates))


def beside_bare_steps(keys: dict[str, Any]) -> dict[str, float]:
    """Five bare steps go between every five of a real run, so that the machine's drift falls on both alike."""
    from kilnlm import train as train_here
    from kilnlm.training.trainer import Trainer

    bare_step, real_step = stepper(engine_for(keys_of("small"))), Trainer.step
    bare, real, began = [], [], []
    bare_step()

    def step(trainer: Trainer) -> Any:
        if trainer.state.step % 5 == 2:
            real.extend(time.perf_counter() - since for since in began[-1:])
            bare.append(sum(timed(bare_step, 5, warm_up=0)))
            began.append(time.perf_counter())
        return real_step(trainer)

    Trainer.step = step
    train_here(keys)
    return {"share": fmean(bare) / fmean(real)}


def command(folder: Path) -> None:
    keys = keys_of("small") | random_ids(folder / "ids.bin", 4096, 10**6) | {"log.every": 1}
    share = in_child(
        beside_bare_steps, keys | {"train.steps": 123, "checkpoint.every": 10, "out": folder / "run"}
    )["share"]
    print(f"\nLogging each step and saving every 10th, a run keeps {share:.1%} of the bare step's speed")
    delays = []
    for attempt in range(3):
        importing, out = measure("-c", "import torch, os; os._exit(0)")["wall"], folder / f"start-{attempt}"
        words, began = options(keys | {"train.steps": 100, "out": out}), time.perf_counter()
        with subprocess.Popen(
            [sys.executable, "-m", "kilnlm", "train", *words], stderr=subprocess.DEVNULL
        ) as run:
            while not (out / "metrics.jsonl").exists() and run.poll() is None:
                time.sleep(0.02)
            delays.append(time.perf_counter() - began - importing)
            run.kill()
    print(f"Its first step ends {median(delays):.2f} s later than `import torch` does")


def generating(folder: str) -> dict[str, float]:
    import torch
    from transformers import AutoModelForCausalLM

    from kilnlm import load
    from kilnlm.inference.generation import Sampling, continue_ids

    ours, theirs, prompt = load(folder), AutoModelForCausalLM.from_pretrained(folder), list(range(16))
    ways = {
        "transformers": lambda: theirs.generate(torch.tensor([prompt]), max_new_tokens=200, do_sample=False)[
            0, 16:
        ].tolist(),
        "kilnlm": lambda: list(continue_ids(ours, prompt, 200, Sampling(0), vocab_size=4096, context=256)),
    }
    assert ways["kilnlm"]() == ways["transformers"]()
    rounds = [{name: timed(way, 1, warm_up=0)[0] for name, way in ways.items()} for _ in range(5)]
    return {name: 200 / median(times[name] for times in rounds) for name in ways}


def generation(folder: Path) -> None:
    train(
        keys_of("small")
        | random_ids(folder / "ids.bin", 4096, 10**5)
        | {"train.steps": 2, "out": folder / "model"}
    )
    found = in_child(generating, folder / "model/model")
    print(
        f"\nGreedy generation, small shape: kilnlm {found['kilnlm']:.0f} tokens/s, transformers "
        f"{found['transformers']:.0f}; {found['kilnlm'] / found['transformers']:.2f}x"
    )


if __name__ == "__main__":
    main({part.__name__: part for part in (peers, profile, command, generation)})
