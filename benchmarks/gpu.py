"""kilnlm against its targets on one GPU: python benchmarks/gpu.py [PART ...] [--tiny] [--KEY VALUE ...]

The parts are budget, apex-350m, arc-100m, pmnet-copy and bit-1b. Config keys change the recipes, for the peer too.
--tiny tries the script itself, on any device. Figures go to bench-gpu.jsonl as they come, and all that the runs
print to bench-gpu.log, in the folder that KILNLM_FIGURES names (default: benchmarks/out).

The budget takes five of the eight minutes, and compiling the other cases would take the rest. So they compile
while it runs, on other cores, and wait in their processes. Each is then timed with the GPU to itself.
"""

import json
import math
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import metadata
from itertools import takewhile
from pathlib import Path
from typing import Any

from common import OUT, figures_folder, options, run_figures, write_python_sources

from kilnlm.cli.options import parse_options
from kilnlm.config.values import parse_duration
from kilnlm.runtime.console import format_count

Figures = dict[str, Any]
Process = subprocess.Popen[bytes]
Line = tuple[str, str, bool | None]
"""A figure, its target, and whether that is met."""

DEADLINE_SECONDS = 465  # the rest of eight minutes is for cleaning up
WARM_UPS_AT_ONCE = 3  # so that all six end within the budget's run
WARM_UP_SECONDS = 200  # at most, so that one that hangs does not cost the other cases their turn
POLL_SECONDS = 0.1

# The targets, for an H100.
RECIPE_MFU = 0.45
RECIPE_SPEEDUP = 1.25
BUDGET_MFU = 0.35
BUDGET_TEXT_BYTES = 100e6
ON_TIME = (0.9, 1.02)  # of the budget

PARTS = {
    "budget": (),
    "apex-350m": ("kilnlm", "transformers"),
    "arc-100m": ("kilnlm", "transformers"),
    "pmnet-copy": ("resume",),
    "bit-1b": ("resume",),
}

_TINY_STEP = {"train.seq_len": 16, "train.batch_size": 2}
_TINY_DECODER = _TINY_STEP | {
    "model.hidden_size": 32,
    "model.intermediate_size": 32,
    "model.num_hidden_layers": 2,
}
_TINY_DECODER |= {"model.vocab_size": 384, "model.num_attention_heads": 2, "model.num_key_value_heads": 2}
TINY = {
    "budget": {"budget": "30s", "tokenizer": "bytes", "model.hidden_size": 32, "train.seq_len": 32},
    "apex-350m": _TINY_DECODER,
    "arc-100m": _TINY_DECODER,
    "pmnet-copy": _TINY_DECODER
    | {"data": "copy-paste:max_len=7,rows=64", "val": "copy-paste:max_len=7,rows=4", "model.memory_size": 8},
    "bit-1b": _TINY_STEP
    | {"model.d_model": 32, "model.nhead": 2, "model.num_layers": 2, "model.dim_feedforward": 32},
}
TINY_TEXT_BYTES = 2000


class Bench:
    def __init__(self, scratch: Path, deadline: float) -> None:
        self.scratch = scratch
        self.deadline = deadline
        self.figures_file = figures_folder() / "bench-gpu.jsonl"
        self.log_file = figures_folder() / "bench-gpu.log"
        self.figures_file.write_text("")
        self.log_file.write_text("")
        self.processes: list[Process] = []
        self.overdue: set[Process] = set()

    def record(self, part: str, case: str, figures: Figures) -> None:
        with self.figures_file.open("a") as file:
            print(json.dumps({"part": part, "case": case} | figures), file=file)

    def start(self, *arguments: object, **variables: str) -> Process:
        environment = os.environ | {"KILNLM_CACHE": str(self.scratch / "cache"), "HF_HUB_OFFLINE": "1"}
        with self.log_file.open("a") as log:
            process = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                env=environment | variables,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
            )
        self.processes.append(process)
        return process

    def wait(self, process: Process, until: Callable[[], bool] = bool, limit: float = math.inf) -> str | None:
        """Until that holds or the process ends. Returns what went wrong, if anything did."""
        deadline = min(self.deadline, time.monotonic() + limit)
        while process.poll() is None and not until():
            if time.monotonic() > deadline:
                self.overdue.add(process)
                process.kill()
            time.sleep(POLL_SECONDS)
        if process in self.overdue:
            return "out of time"
        return f"ended with status {process.returncode}, see the log" if process.returncode else None

    def warm_up(self, part: str, case: str, keys: dict[str, Any]) -> Process:
        folder = self.scratch / f"{part}-{case}"
        folder.mkdir()
        arguments = json.dumps([case, part, str(folder), keys])
        # A few of the compiler's workers, so that the budget's run keeps its cores.
        process = self.start(
            Path(__file__).with_name("gpu_cases.py"), arguments, TORCHINDUCTOR_COMPILE_THREADS="4"
        )
        self.wait(process, until=(folder / "figures.jsonl").exists, limit=WARM_UP_SECONDS)
        return process

    def measure(self, part: str, case: str, process: Process) -> Figures:
        """What a case found before it failed is kept."""
        started = time.monotonic()
        with suppress(BrokenPipeError):
            os.write(process.stdin.fileno(), b"\n")
        error = self.wait(process)
        file = self.scratch / f"{part}-{case}" / "figures.jsonl"
        figures: Figures = {"wall_seconds": time.monotonic() - started}
        for line in file.read_text().splitlines() if file.exists() else []:
            figures |= json.loads(line)
        if error:
            figures["error"] = error
        self.record(part, case, figures)
        return figures

    def run_budget(
        self, keys: dict[str, Any], text_bytes: float, once_training: Callable[[], None]
    ) -> Figures:
        """A whole command, from raw text with an empty data cache to the exported model."""
        text, run = self.scratch / "python.jsonl", self.scratch / "budget"
        figures: Figures = {"text_bytes": write_python_sources(text, text_bytes)}
        keys = {"data": text, "budget": "5m", "devices": 1, "out": run} | keys
        started = time.monotonic()
        process = self.start("-m", "kilnlm", "train", *options(keys))
        self.wait(process, until=(run / "metrics.jsonl").exists)
        figures["start_seconds"] = time.monotonic() - started
        once_training()
        error = self.wait(process)
        figures |= {
            "wall_seconds": time.monotonic() - started,
            "budget_seconds": parse_duration(keys["budget"]),
        }
        figures |= {"error": error} if error else run_figures(run, 0)
        self.record("budget", "kilnlm", figures)
        return figures


def judge(part: str, cases: dict[str, Figures]) -> Iterator[Line]:
    ours = cases.get("kilnlm") or cases["resume"]
    if "tokens_per_second" in ours:
        way = f"{ours['precision']}, {'compiled' if ours['compile'] else 'eager'}"
        speed = f"{ours['tokens_per_second']:,.0f} tokens/s at micro batch {ours['micro_batch_size']}"
        yield f"{format_count(ours['parameters'])} parameters, {way}: {speed}", "", None
        if part == "budget":
            yield from judge_budget(ours)
        elif "resume" in cases:
            yield from judge_fit(ours)
        else:
            yield from judge_speed(ours, cases["transformers"])
        for notice in ours["notices"]:
            yield f"notice: {notice}", "", None
    for case, figures in cases.items():
        if "error" in figures:
            yield f"{case}: {figures['error']}", f"run it alone: make bench-gpu PARTS={part}", False


def judge_speed(ours: Figures, peer: Figures) -> Iterator[Line]:
    yield f"{ours['mfu']:.1%} MFU", f"{RECIPE_MFU:.0%}", ours["mfu"] >= RECIPE_MFU
    for name in ("compiled", "eager"):
        if speed := peer.get(f"{name}_tokens_per_second"):
            speedup = ours["tokens_per_second"] / speed
            target = (f"{RECIPE_SPEEDUP}x", speedup >= RECIPE_SPEEDUP) if name == "compiled" else ("", None)
            yield f"{speedup:.2f}x transformers, {name} ({speed:,.0f} tokens/s)", *target


def judge_budget(run: Figures) -> Iterator[Line]:
    megabytes = run["text_bytes"] / 1e6
    yield f"{megabytes:.0f} MB of installed Python sources", "100 MB", run["text_bytes"] >= BUDGET_TEXT_BYTES
    mfu = f"{run['mean_mfu']:.1%} MFU over {run['training_seconds']:.0f} s of steps (median {run['mfu']:.1%})"
    yield mfu, f"{BUDGET_MFU:.0%}", run["mean_mfu"] >= BUDGET_MFU
    whole_mfu = run["mean_mfu"] * run["training_seconds"] / run["wall_seconds"]
    yield f"{whole_mfu:.1%} over the whole command, {run['start_seconds']:.0f} s of it to start", "", None
    earliest, latest = (fraction * run["budget_seconds"] for fraction in ON_TIME)
    is_on_time = earliest <= run["wall_seconds"] <= latest
    yield f"ended after {run['wall_seconds']:.1f} s", f"{earliest:.0f} to {latest:.0f} s", is_on_time


def judge_fit(run: Figures) -> Iterator[Line]:
    yield f"trained{', saved and resumed' if run['resumed'] else ''}", "resumes", run["resumed"]
    planned = f"plan: {run['planned_memory_bytes'] / 1e9:.1f} GB at {run['planned_micro_batch_size']}"
    fits = run["planned_fit"] and run["memory_bytes"] <= run["planned_memory_bytes"]
    is_as_planned = fits and run["micro_batch_size"] == run["planned_micro_batch_size"]
    yield (
        f"{run['memory_bytes'] / 1e9:.1f} GB at micro batch {run['micro_batch_size']}",
        planned,
        is_as_planned,
    )


def show(bench: Bench, part: str, cases: dict[str, Figures]) -> None:
    print(f"\n{part}")
    for figure, target, is_met in judge(part, cases):
        print(
            f"  {figure:<59} {target:<27} {'' if is_met is None else 'met' if is_met else 'MISSED'}".rstrip()
        )
        if is_met is not None:
            bench.record(part, "target", {"figure": figure, "target": target, "met": is_met})


def run_parts(bench: Bench, parts: list[str], changes: dict[str, Any], is_tiny: bool) -> bool:
    """Whether all ran to their end. A missed target is a figure, and no failure."""
    keys = {part: (TINY[part] if is_tiny else {}) | changes for part in parts}
    cases = [(part, case) for part in parts for case in PARTS[part]]
    found: dict[str, dict[str, Figures]] = {part: {} for part in parts}
    with ThreadPoolExecutor(WARM_UPS_AT_ONCE) as pool:
        warm_ups = {}

        def start_warm_ups() -> None:
            for part, case in cases:
                warm_ups[part, case] = pool.submit(bench.warm_up, part, case, keys[part])

        if "budget" in parts:
            text_bytes = TINY_TEXT_BYTES if is_tiny else BUDGET_TEXT_BYTES
            found["budget"]["kilnlm"] = bench.run_budget(keys["budget"], text_bytes, start_warm_ups)
            show(bench, "budget", found["budget"])
            if cases:
                print("  The other cases took some of its GPU to compile. PARTS=budget runs it alone.")
        else:
            start_warm_ups()
    for part, case in cases:
        found[part][case] = bench.measure(part, case, warm_ups[part, case].result())
        if case == PARTS[part][-1]:
            show(bench, part, found[part])
    return not any("error" in figures for of_part in found.values() for figures in of_part.values())


def main(words: list[str]) -> int:
    deadline = time.monotonic() + DEADLINE_SECONDS
    is_tiny = "--tiny" in words
    words = [word for word in words if word != "--tiny"]
    named = list(takewhile(lambda word: not word.startswith("--"), words))
    if unknown := set(named) - PARTS.keys():
        sys.exit(f"There is no part {unknown.pop()}. Give any of: {' '.join(PARTS)}")
    changes = parse_options(words[len(named) :])

    import torch

    if not (is_tiny or torch.cuda.is_available()):
        sys.exit("This needs a CUDA device. With --tiny it only tries the script, and runs anywhere.")
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "the CPU"
    try:
        versions = {name: metadata.version(name) for name in ("torch", "transformers")}
    except metadata.PackageNotFoundError as missing:
        sys.exit(f"This needs {missing.name}: pip install {missing.name}")
    OUT.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=OUT) as scratch:
        bench = Bench(Path(scratch).resolve(), deadline)
        bench.record("machine", device, versions | {"tiny": is_tiny, "changes": changes})
        print(
            f"{device}, torch {versions['torch']}. The targets are for an H100. Figures: {bench.figures_file}"
        )
        try:
            return int(
                not run_parts(bench, [part for part in PARTS if part in (named or PARTS)], changes, is_tiny)
            )
        finally:
            for process in bench.processes:
                process.kill()
                process.communicate()


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    sys.exit(main(sys.argv[1:]))
