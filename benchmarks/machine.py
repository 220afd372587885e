"""What the machine changes: python benchmarks/machine.py [busy] [matmuls]"""

import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

from common import engine_for, in_child, main, random_ids, spread, stepper, timed, train
from step import CASES, DEFAULTS, keys_of

BUSY_PROCESSES = (1, 2, 4)
TIMED_STEPS = 60
ROUNDS = 3
MATMULS = ("torch", "custom", "numpy")
IDLE_SECONDS = 0.15  # until OpenBLAS's threads stop spinning


def tokens_per_second(keys: dict[str, Any], busy_processes: int) -> float:
    """Of a whole run, less its first steps."""
    with ExitStack() as stack:
        for _ in range(busy_processes):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"]))
            stack.callback(process.kill)
        first, *_, last = train(keys | {"train.steps": 10 + TIMED_STEPS // (1 + busy_processes)})["log"]
    return (last["tokens"] - first["tokens"]) / (last["seconds"] - first["seconds"])


def busy(folder: Path) -> None:
    keys = keys_of("small") | DEFAULTS | random_ids(folder / "ids.bin", 4096, 10**6) | {"log.every": 5}
    rounds = [
        {
            count: tokens_per_second(keys | {"out": folder / f"{number}-{count}"}, count)
            for count in (0, *BUSY_PROCESSES)
        }
        for number in range(ROUNDS)
    ]
    print(
        f"\nAlone, the small shape with the defaults: {spread((row[0] for row in rounds), ',.0f')} tokens/s"
    )
    for count in BUSY_PROCESSES:
        kept = spread((row[count] / row[0] for row in rounds), ".0%")
        print(f"  beside {count} busy: {kept} of that; an equal share is {1 / (1 + count):.0%}")


def numpy_gemm(a: Any, b: Any, addend: Any, out: Any, alpha: float, beta: float) -> Any:
    """`custom_gemm` by NumPy's OpenBLAS, which takes no addend."""
    import numpy as np
    import torch

    if addend is None:
        out = a.new_empty(*a.shape[:-1], b.shape[-1]) if out is None else out
        np.matmul(a.detach().numpy(), b.detach().numpy(), out=out.detach().numpy())
        return out
    product = torch.from_numpy(a.detach().numpy() @ b.detach().numpy())
    return torch.add(addend if beta == 1 else beta * addend, product, alpha=alpha, out=out)


def step_times(name: str, keys: dict[str, Any]) -> dict[str, float]:
    """The matmuls take turns in one process, so that the machine's drift falls on all alike."""
    from kilnlm.kernels.cpu import matmul

    step, ours = stepper(engine_for(keys_of(name) | keys)), matmul.custom_gemm
    step()
    times: dict[str, list[float]] = {one: [] for one in MATMULS}
    for _ in range(CASES[name].steps_per_round):
        for one in MATMULS:
            matmul.select_gemm(one != "torch")
            matmul.custom_gemm = numpy_gemm if one == "numpy" else ours
            time.sleep(IDLE_SECONDS)
            times[one] += timed(step, 3 if keys else 1, warm_up=0)
    return {one: median(times[one]) for one in MATMULS}


def matmuls(folder: Path) -> None:
    print("\nThe speed of whole steps, over that with torch's matmul")
    cases = {name: (name, {}) for name in CASES}
    cases["small, the defaults"] = ("small", DEFAULTS)
    # OpenBLAS has a pool of threads of its own, which competes with torch's. On one thread there is none.
    cases["small, one thread"] = ("small", {"train.threads": 1, "train.batch_size": 4})
    for label, (name, keys) in cases.items():
        env = {"OPENBLAS_NUM_THREADS": "1"} if "train.threads" in keys else {}
        rounds = [in_child(step_times, name, keys, env=env) for _ in range(ROUNDS)]
        ratios = [f"{one} {spread(row['torch'] / row[one] for row in rounds)}" for one in MATMULS[1:]]
        print(f"  {label}: {'; '.join(ratios)}")


if __name__ == "__main__":
    main({"busy": busy, "matmuls": matmuls})
