"""The speed of a step: python benchmarks/step.py [peers] [profile] [command] [large] [generation]"""

import importlib.util
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import fmean, median
from typing import Any, NamedTuple

from common import (
    SMALL,
    engine_for,
    in_child,
    main,
    measure,
    options,
    random_ids,
    shape,
    spread,
    stepper,
    timed,
    train,
)


class Case(NamedTuple):
    sizes: dict[str, Any]
    seq_len: int
    batch_size: int
    steps_per_round: int


CASES = {
    "small": Case(SMALL, 256, 16, 12),
    "wide vocabulary": Case(shape(50304, 256, 704, 4, 4, 4), 512, 8, 2),
    "125M": Case(shape(32000, 768, 2048, 12, 12, 4, tied=False), 1024, 2, 2),
}
# What a short run of the small shape gets.
DEFAULTS = {
    "optim.name": "muon",
    "train.batch_size": 4,
    "train.sampled_softmax": 512,
    "model.initializer_range": None,
}
ROUNDS = 3
LARGE_MATRIX = 2048
LARGE_STEPS = 3
GENERATED_TOKENS = 200


def plain_loop(
    model: Any, logits_of: Callable[[Any], Any], name: str, compiled: bool = False
) -> dict[str, Any]:
    import torch

    case = CASES[name]
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    ids = torch.randint(case.sizes["vocab_size"], (case.batch_size, case.seq_len + 1))

    def mean_loss(ids: Any) -> Any:
        return torch.nn.functional.cross_entropy(logits_of(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())

    loss_of = torch.compile(mean_loss) if compiled else mean_loss

    def step() -> None:
        loss_of(ids).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return {"times": timed(step, case.steps_per_round)}


def transformers(name: str, compiled: bool = False) -> dict[str, Any]:
    from transformers import LlamaConfig, LlamaForCausalLM

    model = LlamaForCausalLM(LlamaConfig(**CASES[name].sizes))
    return plain_loop(model, lambda ids: model(ids, use_cache=False).logits, name, compiled)


def compiled(name: str) -> dict[str, Any]:
    """transformers under `torch.compile`. The first step, which compiles, is not timed."""
    return transformers(name, compiled=True)


def litgpt(name: str) -> dict[str, Any]:
    from litgpt import GPT, Config

    sizes = CASES[name].sizes
    config = Config(
        block_size=CASES[name].seq_len,
        padded_vocab_size=sizes["vocab_size"],
        n_embd=sizes["hidden_size"],
        intermediate_size=sizes["intermediate_size"],
        n_layer=sizes["num_hidden_layers"],
        n_head=sizes["num_attention_heads"],
        n_query_groups=sizes["num_key_value_heads"],
        rotary_percentage=1.0,
        parallel_residual=False,
        bias=False,
        norm_class_name="RMSNorm",
        mlp_class_name="LLaMAMLP",
    )
    model = GPT(config)
    model.apply(model._init_weights)
    if sizes["tie_word_embeddings"]:
        model.lm_head.weight = model.transformer.wte.weight
    return plain_loop(model, model, name)


def keys_of(name: str) -> dict[str, Any]:
    case = CASES[name]
    keys = {
        "train.seq_len": case.seq_len,
        "train.batch_size": case.batch_size,
        "train.precision": "fp32",
        "optim.name": "adamw",
        "model.initializer_range": 0.02,
    }
    return keys | {f"model.{key}": value for key, value in case.sizes.items()}


def kilnlm(name: str) -> dict[str, Any]:
    return {"times": timed(stepper(engine_for(keys_of(name))), CASES[name].steps_per_round)}


def peers(folder: Path) -> None:
    contenders = [transformers, compiled, litgpt, kilnlm]
    if not importlib.util.find_spec("litgpt"):
        contenders.remove(litgpt)
    print("\nAdamW, float32, the same shape and batch; each in its own process, in turn")
    for name, case in CASES.items():
        rounds = [{contender: in_child(contender, name) for contender in contenders} for _ in range(ROUNDS)]
        for contender in contenders:
            seconds = [median(results[contender]["times"]) for results in rounds]
            ratios = [
                median(results[transformers]["times"]) / one
                for results, one in zip(rounds, seconds, strict=True)
            ]
            peak, usual_peak = (
                max(results[one]["peak"] for results in rounds) for one in (contender, transformers)
            )
            print(
                f"  {name:<16}{contender.__name__:<13}{case.seq_len * case.batch_size / median(seconds):8,.0f} "
                f"tokens/s, {spread(ratios)}x;{peak / 1e9:6.2f} GB, {peak / usual_peak:.2f}x"
            )


def add_time_of_calls(spent: Counter[str], owner: Any, attribute: str, label: Callable[..., str]) -> None:
    function = getattr(owner, attribute)

    def wrapper(*arguments: Any, **options: Any) -> Any:
        began = time.perf_counter()
        result = function(*arguments, **options)
        spent[label(*arguments)] += time.perf_counter() - began
        return result

    setattr(owner, attribute, wrapper)


def operators(name: str, keys: dict[str, Any]) -> dict[str, Any]:
    """The fraction of a step that each kind of kernel takes, and the FLOP/s of its matmuls."""
    import torch

    from kilnlm.kernels import fused_loss
    from kilnlm.kernels.cpu import autograd_functions
    from kilnlm.kernels.cpu.matmul import matmul

    spent = Counter[str]()
    flops = []
    time_calls = partial(add_time_of_calls, spent)

    def count_matmul(a: Any, b: Any, *_: Any) -> str:
        flops.append(2 * a.numel() * b.shape[-1])
        return "matmul"

    def kernel_family(kernel: str, *_: Any) -> str:
        return kernel.removeprefix("rms_").partition("_")[0]

    time_calls(autograd_functions, "matmul", count_matmul)
    time_calls(fused_loss, "matmul", count_matmul)
    time_calls(autograd_functions, "call_kernel", kernel_family)
    time_calls(fused_loss, "call_kernel", lambda *_: "loss")
    engine = engine_for(keys_of(name) | keys)
    time_calls(engine, "optimizer_step", lambda *_: "optimizer")
    step = stepper(engine)
    step()
    spent.clear()
    flops.clear()

    matrix = torch.randn(LARGE_MATRIX, LARGE_MATRIX)
    large_times = {matmul: [], torch.mm: []}
    total = 0.0
    for _ in range(max(4, CASES[name].steps_per_round)):
        total += timed(step, 1, warm_up=0)[0]
        for multiply, times in large_times.items():
            times += timed(partial(multiply, matrix, matrix), 1, warm_up=0)
    large_rates = [2 * LARGE_MATRIX**3 / median(times) for times in large_times.values()]
    return {
        "fractions": {part: seconds / total for part, seconds in spent.most_common()},
        "rates": [sum(flops) / spent["matmul"], *large_rates],
    }


def profile(folder: Path) -> None:
    for name, keys in (("small", DEFAULTS), *((name, {}) for name in CASES)):
        found = in_child(operators, name, keys)
        fractions = found["fractions"] | {"the rest": 1 - sum(found["fractions"].values())}
        print(f"\n{name}{', the defaults' if keys else ''}")
        print(f"  {', '.join(f'{part} {fraction:.0%}' for part, fraction in fractions.items())}")
        rates = (rate / 1e9 for rate in found["rates"])
        print("  GFLOP/s: the step's matmuls {:.0f}; a large one {:.0f}, or by torch {:.0f}".format(*rates))


def beside_bare_steps(keys: dict[str, Any]) -> dict[str, float]:
    """Five bare steps go between every five of a real run, so that the machine's drift falls on both alike."""
    from kilnlm import train as train_here
    from kilnlm.training.trainer import Trainer

    bare_step = stepper(engine_for(keys_of("small")))
    real_step = Trainer.train_step
    bare, real, began = [], [], []
    bare_step()

    def step(trainer: Trainer) -> Any:
        if trainer.state.step % 5 == 2:
            if began:
                real.append(time.perf_counter() - began[-1])
            bare.append(sum(timed(bare_step, 5, warm_up=0)))
            began.append(time.perf_counter())
        return real_step(trainer)

    Trainer.train_step = step
    train_here(keys)
    return {"fraction": fmean(bare) / fmean(real)}


def command(folder: Path) -> None:
    keys = keys_of("small") | random_ids(folder / "ids.bin", 4096, 10**6) | {"log.every": 1}
    saving = {"train.steps": 123, "checkpoint.every": 10, "out": folder / "run"}
    fraction = in_child(beside_bare_steps, keys | saving)["fraction"]
    print(f"\nLogging each step and saving every 10th, a run keeps {fraction:.1%} of the bare step's speed")
    delays = []
    for attempt in range(3):
        importing = measure("-c", "import torch, os; os._exit(0)")["wall"]
        out = folder / f"start-{attempt}"
        words = options(keys | {"train.steps": 100, "out": out})
        began = time.perf_counter()
        with subprocess.Popen(
            [sys.executable, "-m", "kilnlm", "train", *words], stderr=subprocess.DEVNULL
        ) as run:
            while not (out / "metrics.jsonl").exists() and run.poll() is None:
                time.sleep(0.02)
            delays.append(time.perf_counter() - began - importing)
            run.kill()
    print(f"Its first step ends {median(delays):.2f} s later than `import torch` does")


def phases(keys: dict[str, Any]) -> dict[str, Any]:
    from kilnlm import train as train_here
    from kilnlm.training import job
    from kilnlm.training.engine import Engine
    from kilnlm.training.trainer import Trainer

    spent = Counter[str]()
    for label, owner, attribute in (
        ("building the model", Engine, "__init__"),
        ("the preflight", job, "preflight"),
        ("the memory trial", job, "fitting_micro_batch_size"),
        ("forward and backward", Engine, "forward_backward"),
        ("the optimizer", Engine, "optimizer_step"),
        ("loop", Trainer, "train"),
    ):
        add_time_of_calls(spent, owner, attribute, lambda *_, label=label: label)
    train_here(keys)
    loop = spent.pop("loop")
    spent["saving and logging"] = loop - spent["forward and backward"] - spent["the optimizer"]
    return {"spent": spent}


def large(folder: Path) -> None:
    """Where a whole command's time goes at 125M."""
    keys = keys_of("125M") | random_ids(folder / "ids.bin", 32000, 10**6) | {"train.steps": LARGE_STEPS}
    bare = LARGE_STEPS * median(in_child(kilnlm, "125M")["times"])
    print(f"\n{LARGE_STEPS} steps at 125M, which take {bare:.1f} s as bare steps with AdamW")
    for optimizer in ("adamw", "muon"):
        found = in_child(phases, keys | {"optim.name": optimizer, "out": folder / optimizer})
        spent = found["spent"] | {"the rest": found["wall"] - sum(found["spent"].values())}
        parts = ", ".join(f"{part} {seconds:.1f}" for part, seconds in spent.items())
        print(f"  {optimizer}: {found['wall']:.1f} s; {parts}")


def generating(folder: str) -> dict[str, float]:
    import torch
    from transformers import AutoModelForCausalLM

    from kilnlm import load
    from kilnlm.inference.generation import Decoder, SamplingParams
    from kilnlm.kernels import apply_kernels

    ours = load(folder)
    apply_kernels(ours)  # as `kilnlm generate` does
    theirs = AutoModelForCausalLM.from_pretrained(folder)
    prompt = list(range(16))

    def by_transformers() -> list[int]:
        ids = theirs.generate(torch.tensor([prompt]), max_new_tokens=GENERATED_TOKENS, do_sample=False)
        return ids[0, len(prompt) :].tolist()

    def by_kilnlm() -> list[int]:
        return list(
            Decoder(ours, vocab_size=4096, context=256).generate(prompt, GENERATED_TOKENS, SamplingParams(0))
        )

    ways = {"transformers": by_transformers, "kilnlm": by_kilnlm}
    assert ways["kilnlm"]() == ways["transformers"]()
    rounds = [{name: timed(way, 1, warm_up=0)[0] for name, way in ways.items()} for _ in range(5)]
    return {name: GENERATED_TOKENS / median(times[name] for times in rounds) for name in ways}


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
    main({part.__name__: part for part in (peers, profile, command, large, generation)})
