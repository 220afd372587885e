"""Ranks and checkpoints: python benchmarks/ranks.py [scaling] [memory] [stall]"""

import time
from pathlib import Path
from statistics import median
from typing import Any

from common import SMALL, engine_for, in_child, main, random_ids, shape, stepper, timed, train

LARGE = {f"model.{key}": value for key, value in shape(8192, 768, 2048, 12, 12, 4).items()}


def scaling(folder: Path) -> None:
    keys = {f"model.{key}": value for key, value in SMALL.items()} | random_ids(
        folder / "ids.bin", 4096, 10**6
    )
    keys |= {
        "train.seq_len": 256,
        "train.steps": 13,
        "train.threads": 1,
        "log.every": 1,
        "train.context_warmup": 0,
    }

    def speed(ranks: int, parallel: str, attempt: int) -> float:
        placed = {"devices": ranks, "train.parallel": parallel, "train.batch_size": 16 * ranks}
        log = train(keys | placed | {"out": folder / f"{parallel}-{ranks}-{attempt}"})["log"]
        return median(row["tokens_per_second"] for row in log[1:])

    rounds = [
        [speed(*layout, attempt) for layout in ((1, "ddp"), (2, "ddp"), (2, "fsdp"))] for attempt in range(2)
    ]
    alone, ddp, fsdp = map(median, zip(*rounds, strict=True))
    print(
        f"\nSmall shape, Muon, 16 x 256 tokens and one thread per rank: one rank does {alone:,.0f} tokens/s"
    )
    print(
        f"  2 ranks: DDP {ddp:,.0f} ({ddp / alone / 2:.0%} efficient), FSDP {fsdp:,.0f} ({fsdp / alone / 2:.0%})"
    )


def memory(folder: Path) -> None:
    keys = LARGE | random_ids(folder / "ids.bin", 8192, 10**5) | {"optim.name": "adamw"}
    keys |= {"train.seq_len": 64, "train.steps": 2, "train.batch_size": 4, "optim.schedule": "constant"}
    print("\nPeak memory of rank 0, for 82M parameters under AdamW")
    for ranks, parallel in ((2, "ddp"), (2, "fsdp"), (4, "fsdp")):
        run = train(
            keys | {"devices": ranks, "train.parallel": parallel, "out": folder / f"large-{parallel}-{ranks}"}
        )
        print(f"  {ranks} x {parallel:<6}{run['metrics']['memory_bytes'] / 1e9:.2f} GB")


def saving(folder: str) -> dict[str, Any]:
    from kilnlm.runs.checkpoint_saver import AsyncCheckpointSaver, CheckpointContents

    engine = engine_for(LARGE | {"optim.name": "adamw", "train.seq_len": 512, "train.batch_size": 2})
    saver, step, update = (
        AsyncCheckpointSaver(Path(folder), engine.world, 600),
        stepper(engine),
        engine.optimizer_step,
    )
    contents = CheckpointContents(
        engine.shards_to_save(), write_small_files=lambda folder: None, on_published=lambda: None
    )
    held: list[float] = []

    def releasing(*arguments: Any) -> None:
        held.extend(timed(saver.release, 1, warm_up=0))
        update(*arguments)

    engine.optimizer_step = releasing
    step()
    found: dict[str, list[float]] = {"blocking": [], "stall": [], "slower": []}
    for attempt in range(3):
        found["blocking"] += timed(
            lambda at=attempt: (saver.save(2 * at, contents), saver.wait()), 1, warm_up=0
        )
        plain, began = timed(step, 1, warm_up=0)[0], time.perf_counter()
        saver.save(2 * attempt + 1, contents)
        starting = time.perf_counter() - began
        step()
        found["slower"].append(time.perf_counter() - began - plain)
        found["stall"].append(starting + held[-1])
        saver.wait()
    return {name: median(times) for name, times in found.items()}


def stall(folder: Path) -> None:
    found = in_child(saving, folder / "checkpoints")
    print(f"\nA checkpoint of 1 GB: a blocking save takes {found['blocking']:.2f} s")
    print(
        f"  in the background, training waits {found['stall']:.3f} s ({found['stall'] / found['blocking']:.1%})"
    )
    print(f"  sharing its cores with the writer, that step takes {found['slower']:.2f} s longer")


if __name__ == "__main__":
    main({part.__name__: part for part in (scaling, memory, stall)})
