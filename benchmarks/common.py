"""What the benchmarks share: shapes, real text, and measuring a process of its own."""

import json
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from statistics import median
from typing import Any

OUT = Path(__file__).parent / "out"
_SIZES = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
)


def shape(*sizes: int, tied: bool = True) -> dict[str, Any]:
    return dict(zip(_SIZES, sizes, strict=True)) | {"tie_word_embeddings": tied}


SMALL = shape(4096, 128, 352, 4, 4, 4)


def real_data(name: str) -> Path:
    if not (folder := os.environ.get("KILNLM_TEST_DATA")):
        print(
            f"Skipped: this needs {name} in the folder that KILNLM_TEST_DATA names. See docs/performance.md."
        )
        sys.exit(0)
    return Path(folder, name).resolve()


def last_tenth_apart(name: str, folder: Path) -> tuple[Path, Path]:
    text, parts = real_data(name).read_text("utf-8"), (folder / f"train-{name}", folder / f"test-{name}")
    cut = int(0.9 * len(text))
    for path, part in zip(parts, (text[:cut], text[cut:]), strict=True):
        path.write_text(part, "utf-8")
    return parts


def write_python_sources(path: Path, wanted_bytes: float) -> int:
    """Text that every machine has: the .py files of the installed packages, and of the standard library."""
    folders = dict.fromkeys(sysconfig.get_path(name) for name in ("purelib", "stdlib"))
    files = (file for folder in folders for file in sorted(Path(folder).rglob("*.py")) if file.is_file())
    written = 0
    with path.open("w") as out:
        for file in files:
            source = file.read_text("utf-8", "ignore")[: int(wanted_bytes)]
            if source.strip():
                print(json.dumps({"text": source}), file=out)
                written += len(source.encode())
            if written >= wanted_bytes:
                break
    return written


def random_ids(path: Path, vocab_size: int, count: int) -> dict[str, Any]:
    """The keys that train on a file of random ids, for benchmarks in which the text does not matter."""
    import numpy as np

    np.random.default_rng(0).integers(vocab_size, size=count).astype("<u2").tofile(path)
    return {
        "data": str(path),
        "data.token_dtype": "uint16",
        "data.val_fraction": 0,
        "model.vocab_size": vocab_size,
    }


def options(keys: dict[str, Any]) -> list[str]:
    return [
        f"--{key}={value if isinstance(value, str | Path) else json.dumps(value)}"
        for key, value in keys.items()
    ]


def measure(*arguments: object, env: dict[str, str] | None = None) -> dict[str, Any]:
    """What a Python process prints as JSON, its seconds from start to exit, and the largest peak memory in its tree."""
    command = [sys.executable, *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        began = time.perf_counter()
        child = subprocess.Popen(command, stdout=out, stderr=err, env=os.environ | (env or {}))
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode, seconds = status, time.perf_counter() - began
        out.seek(0)
        err.seek(0)
        if status:
            sys.exit(f"{' '.join(command)} failed:\n{err.read()}")
        printed, peak = out.read(), usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    result = json.loads(printed) if printed.startswith("{") else {}
    return result | {"wall": seconds, "cpu": usage.ru_utime + usage.ru_stime, "peak": peak}


def train(keys: dict[str, Any], *recipe: str) -> dict[str, Any]:
    """The measurement of a whole `kilnlm train`, with its log and its results."""
    measured, run = measure("-m", "kilnlm", "train", *recipe, *options(keys)), Path(keys["out"])
    log = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    return measured | {"log": log} | json.loads((run / "results.json").read_text())


def figures_folder() -> Path:
    folder = Path(os.environ.get("KILNLM_FIGURES") or OUT)
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def run_figures(path: Path, untimed_rows: int) -> dict[str, Any]:
    """Speed, memory and mishaps, from the files of a run that need not have finished. Without a rating, MFU is 0."""
    from kilnlm.runs.folder import RunFolder

    run = RunFolder(path)
    record, train, rows = run.record(), run.config().train, list(run.metrics)
    last = rows[-1]
    speed = median(row["tokens_per_second"] for row in rows[untimed_rows:])
    mfu_per_speed = last.get("mfu", 0) / last["tokens_per_second"]
    return {
        "tokens_per_second": speed,
        "mfu": speed * mfu_per_speed,
        "mean_mfu": last["tokens"] / last["seconds"] * mfu_per_speed,
        "training_seconds": last["seconds"],
        "parameters": record.parameters,
        "resumed_at": [event["step"] for event in run.events_of("resume") if event["step"]],
        "notices": [notice["text"] for notice in record.notices],
        **{
            key: last.get(key)
            for key in ("step", "tokens", "loss", "val_bpb", "memory_bytes", "waited_seconds")
        },
        **train.model_dump(include={"precision", "compile", "cuda_graphs", "kernels", "micro_batch_size"}),
    }


def in_child(
    function: Callable[..., Any], *arguments: Any, env: dict[str, str] | None = None
) -> dict[str, Any]:
    """Call a function of the running script in a new process. That script must end by calling `main`."""
    return measure(sys.argv[0], "--child", function.__name__, json.dumps(arguments, default=str), env=env)


def main(parts: dict[str, Callable[[Path], None]], default: list[str] | None = None) -> None:
    """Run the parts that the command line names, each with a scratch folder."""
    if sys.argv[1:2] == ["--child"]:
        print(json.dumps(getattr(sys.modules["__main__"], sys.argv[2])(*json.loads(sys.argv[3]))))
        return
    if unknown := set(sys.argv[1:]) - parts.keys():
        sys.exit(f"There is no part {unknown.pop()}. Give any of: {' '.join(parts)}")
    OUT.mkdir(exist_ok=True)
    sys.stdout.reconfigure(line_buffering=True)
    with tempfile.TemporaryDirectory(dir=OUT) as folder:
        os.environ["KILNLM_CACHE"] = str(Path(folder, "cache").resolve())
        for name in sys.argv[1:] or default or parts:
            parts[name](Path(folder).resolve())


def engine_for(keys: dict[str, Any], world: Any = None) -> Any:
    """A model and its optimizer as `kilnlm train` would set them up for these keys."""
    import torch

    from kilnlm import Config
    from kilnlm.planning.data_probe import EstimatedData
    from kilnlm.planning.machine import Machine
    from kilnlm.planning.resolve import resolve
    from kilnlm.runtime import devices
    from kilnlm.runtime.distributed import World
    from kilnlm.training.engine import Engine

    world = world or World(torch.device("cpu"))
    given = Config(**{"train.steps": 1000} | keys)
    config = resolve(given, Machine.of(world), EstimatedData(None, may_download=False), world).config
    devices.configure_torch(world.device, config.train.threads)
    return Engine(config, world)


def stepper(engine: Any) -> Callable[[], None]:
    """One bare training step on random ids."""
    import numpy as np

    from kilnlm.data.sampling.batch import Batch
    from kilnlm.data.sampling.prefetch import MicroBatch
    from kilnlm.training.state import State

    train, state = engine.config.train, State()
    ids = np.random.default_rng(0).integers(
        engine.model.vocab_size, size=(train.batch_size, train.seq_len + 1)
    )
    batch = Batch(ids[:, :-1].copy(), ids[:, 1:].copy(), np.full(len(ids), train.seq_len))
    micro_batches = [MicroBatch(range(len(ids)), batch)]
    engine.prepare_for_training(state)

    def step() -> None:
        result = engine.forward_backward(micro_batches, state.loss_scale)
        engine.optimizer_step(state, result, 0.1, 0)

    return step


def spread(values: Iterable[float], form: str = ".2f") -> str:
    """The median of repeated measurements, and their range."""
    values = list(values)
    return f"{median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def timed(step: Callable[[], Any], count: int, warm_up: int = 1) -> list[float]:
    times = []
    for _ in range(warm_up + count):
        began = time.perf_counter()
        step()
        times.append(time.perf_counter() - began)
    return times[warm_up:]
